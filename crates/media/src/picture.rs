//! An image file to a model's normalised pixels.

use fast_image_resize::{
    FilterType, ResizeAlg, ResizeOptions, Resizer,
    images::{TypedImage, TypedImageRef},
    pixels::U8x3,
};
use image::{DynamicImage, ImageDecoder, ImageError, ImageReader, Limits, RgbImage, imageops::crop_imm};
use std::io::Cursor;

/// Resizing takes memory for each pixel of a side, however thin the image is.
const MAX_SIDE: u32 = 32_768;

/// In pixels of the upright image.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub x: u32,
    pub y: u32,
    pub width: u32,
    pub height: u32,
}

#[derive(Clone, Copy)]
pub enum Filter {
    Bilinear,
    Bicubic,
}

#[derive(Debug, thiserror::Error)]
pub enum PictureError {
    #[error("the image is not JPEG, PNG or WebP")]
    UnknownFormat,
    #[error("the image is damaged or cut off")]
    Damaged,
    #[error("the image has {got:.1} megapixels, and `limits.image_megapixels` is {limit}")]
    TooLarge { got: f64, limit: f64 },
    #[error("the image is {width} by {height}, and a side may have {MAX_SIDE} pixels")]
    TooLong { width: u32, height: u32 },
    #[error("the box holds no pixel of the image, which is {width} by {height}")]
    EmptyBox { width: u32, height: u32 },
}

impl From<ImageError> for PictureError {
    fn from(error: ImageError) -> Self {
        if matches!(error, ImageError::Unsupported(_)) { Self::UnknownFormat } else { Self::Damaged }
    }
}

#[derive(Clone)]
pub struct Preprocessor {
    pub size: u32,
    pub filter: Filter,
    /// For each channel, a byte's value becomes `value * scale + shift`.
    pub scale: [f32; 3],
    pub shift: [f32; 3],
    pub max_megapixels: f64,
}

pub struct Picture {
    /// [3, size, size]
    pub pixels: Vec<f32>,
    /// Whether the image shows nothing, as from a covered camera.
    pub is_blank: bool,
}

/// A decoded image, upright and without transparency.
pub struct Image(RgbImage);

impl Image {
    pub fn size(&self) -> [u32; 2] {
        self.0.dimensions().into()
    }

    /// The part within the region, which is clipped at the edges.
    pub fn crop(self, region: Option<Region>) -> Result<Self, PictureError> {
        let [width, height] = self.size();
        let part = match region {
            Some(region) => crop_imm(&self.0, region.x, region.y, region.width, region.height).to_image(),
            None => self.0,
        };
        if part.is_empty() { Err(PictureError::EmptyBox { width, height }) } else { Ok(Self(part)) }
    }

    /// Its RGB bytes at another size.
    pub fn resized(&self, [width, height]: [u32; 2], filter: Filter) -> Result<Vec<u8>, PictureError> {
        let mut resized = vec![0; 3 * width as usize * height as usize];
        let source = TypedImageRef::<U8x3>::from_buffer(self.0.width(), self.0.height(), &self.0);
        let target = TypedImage::from_buffer(width, height, &mut resized);
        let (Ok(source), Ok(mut target)) = (source, target) else { return Err(PictureError::Damaged) };
        let filter = match filter {
            Filter::Bilinear => FilterType::Bilinear,
            Filter::Bicubic => FilterType::CatmullRom,
        };
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
        Resizer::new().resize_typed(&source, &mut target, &options).map_err(|_| PictureError::Damaged)?;
        Ok(resized)
    }
}

impl Preprocessor {
    /// Resizes and normalises the image.
    pub fn picture(&self, image: &Image) -> Result<Picture, PictureError> {
        let rgb = image.resized([self.size; 2], self.filter)?;
        let channel = |c: usize| rgb[c..].iter().step_by(3).map(move |&v| f32::from(v) * self.scale[c] + self.shift[c]);
        Ok(Picture { pixels: (0..3).flat_map(channel).collect(), is_blank: is_blank(&rgb, self.size as usize) })
    }

    /// The image's size in megapixels, read from its header alone. 0 for an image that will be refused.
    pub fn megapixels(&self, file: &[u8]) -> f64 {
        self.open(file).map_or(0.0, |(_, megapixels)| megapixels)
    }

    fn open<'a>(&self, file: &'a [u8]) -> Result<(impl ImageDecoder + use<'a>, f64), PictureError> {
        let mut reader = ImageReader::with_format(Cursor::new(file), image::guess_format(file)?);
        // The decoder may allocate enough for any image within the megapixel limit, and for its metadata.
        let mut limits = Limits::default();
        limits.max_alloc = Some((64 << 20) + (self.max_megapixels * 8e6) as u64);
        reader.limits(limits);
        let decoder = reader.into_decoder()?;
        let (width, height) = decoder.dimensions();
        let megapixels = f64::from(width) * f64::from(height) / 1e6;
        if megapixels > self.max_megapixels {
            return Err(PictureError::TooLarge { got: megapixels, limit: self.max_megapixels });
        }
        if width.max(height) > MAX_SIDE {
            return Err(PictureError::TooLong { width, height });
        }
        Ok((decoder, megapixels))
    }

    pub fn decode(&self, file: &[u8]) -> Result<Image, PictureError> {
        let (mut decoder, _) = self.open(file)?;
        // A truncated JPEG is refused here, because the decoder would paint the missing part grey.
        if file.starts_with(b"\xff\xd8") && !jpeg_is_whole(file) {
            return Err(PictureError::Damaged);
        }
        let orientation = decoder.orientation()?;
        let mut image = DynamicImage::from_decoder(decoder)?;
        image.apply_orientation(orientation);
        Ok(Image(on_white(image)))
    }
}

/// Whether every patch of a square image is about as bright as its neighbours. Averaging over patches removes a dark
/// sensor's noise, and comparing neighbours ignores the slow glow of light through a finger.
fn is_blank(rgb: &[u8], size: usize) -> bool {
    const PATCHES: usize = 16;
    /// The least difference between patches that counts as an edge, in levels of 255. A face in a dim room has edges
    /// several times this.
    const FAINTEST_EDGE: f32 = 5.0;
    let side = (size / PATCHES).max(1);
    let brightness = |row: usize, column: usize| {
        let lines = rgb.chunks(3 * size).skip(row * side).take(side);
        let sum: u32 =
            lines.flat_map(|line| &line[3 * column * side..][..3 * side]).map(|&value| u32::from(value)).sum();
        sum as f32 / (3 * side * side) as f32
    };
    let count = size / side;
    let patches: Vec<_> = (0..count * count).map(|index| brightness(index / count, index % count)).collect();
    let across = patches.chunks(count).flat_map(|row| row.iter().zip(&row[1..]));
    across.chain(patches.iter().zip(&patches[count..])).all(|(a, b)| (a - b).abs() < FAINTEST_EDGE)
}

fn on_white(image: DynamicImage) -> RgbImage {
    if !image.color().has_alpha() {
        return image.into_rgb8();
    }
    let blend = |value: u8, alpha: u8| 255 - ((u32::from(255 - value) * u32::from(alpha) + 127) / 255) as u8;
    let image = image.into_rgba8();
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let pixel = image[(x, y)];
        [0, 1, 2].map(|c| blend(pixel[c], pixel[3])).into()
    })
}

/// Whether an end marker follows the first scan. The segments before it are skipped, because a thumbnail has one too.
fn jpeg_is_whole(file: &[u8]) -> bool {
    let mut rest = &file[2..];
    loop {
        rest = match rest {
            [0xff, 0xda, scans @ ..] => return scans.windows(2).any(|marker| marker == b"\xff\xd9"),
            [0xff, marker, high, low, ..] if *marker != 0xff => {
                rest.get(2 + usize::from(u16::from_be_bytes([*high, *low]))..).unwrap_or_default()
            }
            [_, later @ ..] => later,
            [] => return false,
        }
    }
}
