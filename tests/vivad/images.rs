use crate::fixtures::*;
use vivad_media::{Filter, PictureError, Preprocessor, Region};

const BYTES: Preprocessor =
    Preprocessor { size: 12, filter: Filter::Bilinear, scale: [1.0; 3], shift: [0.0; 3], max_megapixels: 40.0 };

fn pixels_of(file: &[u8], region: Option<Region>) -> Result<Vec<f32>, PictureError> {
    Ok(BYTES.picture(&BYTES.decode(file)?.crop(region)?)?.pixels)
}

#[test]
fn every_kind_of_image_gives_the_picture_that_pillow_shows() {
    for (name, pixels) in expected("images").as_object().unwrap() {
        let got = pixels_of(&read(fixture(&format!("images/{name}"))), None).unwrap();
        let off = furthest(&got, &list(pixels));
        assert!(off <= if name.ends_with("png") { 1.0 } else { 3.0 }, "{name}: {off}");
    }
}

#[test]
fn a_box_is_in_the_upright_image_and_is_clipped_to_it() {
    let crop = |x, y, width, height| {
        pixels_of(&read(fixture("images/orientation_6.jpg")), Some(Region { x, y, width, height }))
    };
    assert_eq!(crop(10, 70, u32::MAX, 1000).unwrap(), crop(10, 70, 54, 26).unwrap());
    for outside in [crop(64, 0, 10, 10), crop(u32::MAX, u32::MAX, 5, 5), crop(1, 1, 0, 5)] {
        assert!(outside.unwrap_err().to_string().contains("64 by 96"));
    }
}

#[test]
fn a_cut_off_or_huge_image_is_an_error() {
    for name in ["orientation_1.jpg", "progressive.jpg", "transparent.png", "lossy.webp"] {
        let file = read(fixture(&format!("images/{name}")));
        assert!(pixels_of(&file[..file.len() * 3 / 4], None).unwrap_err().to_string().contains("cut off"), "{name}");
    }
    let mut huge = read(fixture("images/grey.jpg")).to_vec();
    let frame = huge.windows(2).position(|marker| marker == b"\xff\xc0").unwrap();
    huge[frame + 5..frame + 9].fill(0xf0);
    assert!(pixels_of(&huge, None).unwrap_err().to_string().contains("3804.4 megapixels"));
    assert!(pixels_of(b"", None).is_err());
}
