use crate::{fixtures::*, harness::*};
use tonic::{Code, Status};
use vivad_proto::*;

pub fn crop(name: &str) -> Crop {
    Crop { image: read(fixture(&format!("images/{name}"))), ..Default::default() }
}

async fn extract(server: &Server, crops: Vec<Crop>) -> Result<ExtractFeaturesResponse, Status> {
    Ok(server.client().extract_features(ExtractFeaturesRequest { crops }).await?.into_inner())
}

#[tokio::test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
async fn real_photos_match_transformers() {
    check_real_photos("", 0.999, 0.01).await;
}

#[tokio::test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
async fn w8a8_keeps_a_cosine_of_0_998_on_real_photos() {
    check_real_photos("vision.precision = 'w8a8'", 0.998, 0.05).await;
}

async fn check_real_photos(setting: &str, least_cosine: f64, probability_tolerance: f32) {
    let server = Server::start(&format!("vision.model = 'google/vit-base-patch16-224'\n{setting}")).await;
    let expected = expected("vit");
    let crops = expected.as_array().unwrap().iter().map(|case| {
        let region = case["box"].is_array().then(|| list(&case["box"])).map(|b| crop::Box {
            x: b[0],
            y: b[1],
            width: b[2],
            height: b[3],
        });
        Crop { image: read(data("images").join(case["file"].as_str().unwrap())), r#box: region, find_face: false }
    });
    let reply = extract(&server, crops.collect()).await.unwrap();
    for (index, features) in reply.features.iter().enumerate() {
        let cosine = cosine(&features.embedding, &list(&expected[index]["vector"]));
        let off = furthest(&features.probabilities, &list(&expected[index]["probabilities"]));
        println!("cosine {cosine}, probabilities within {off}");
        assert!(cosine >= least_cosine && off < probability_tolerance);
    }
    assert_eq!(
        (reply.features.len(), reply.summary.unwrap().labels[2].as_str()),
        (3, "great white shark, white shark, man-eater, man-eating shark, Carcharodon carcharias")
    );
}

#[tokio::test]
async fn a_bad_crop_fails_alone_and_the_others_are_as_they_are_alone() {
    let server = Server::tiny(|_| ()).await;
    let good = [crop("orientation_3.jpg"), crop("grey.jpg")];
    let reply = extract(
        &server,
        vec![good[0].clone(), Crop { image: "no image".into(), ..Default::default() }, good[1].clone()],
    )
    .await
    .unwrap();
    let [first, bad, second] = &reply.features[..] else { panic!() };
    assert!(bad.error.contains("not JPEG") && bad.embedding.is_empty() && bad.probabilities.is_empty());
    for (crop, batched) in good.into_iter().zip([first, second]) {
        assert!(
            furthest(&extract(&server, vec![crop]).await.unwrap().features[0].embedding, &batched.embedding) < 1e-5
        );
    }
    let summary = reply.summary.unwrap();
    let pairs = first.probabilities.iter().zip(&second.probabilities);
    assert!(furthest(&summary.mean, &pairs.clone().map(|(a, b)| (a + b) / 2.0).collect::<Vec<_>>()) < 1e-6);
    assert!(furthest(&summary.std, &pairs.map(|(a, b)| (a - b).abs() / 2.0).collect::<Vec<_>>()) < 1e-6);
    assert_eq!((summary.count, summary.labels.len()), (2, 7));
    assert_eq!(extract(&server, vec![crop("one_pixel.png"); 256]).await.unwrap().features.len(), 256);
    refused(
        extract(&server, vec![Crop::default(); 257]).await,
        Code::InvalidArgument,
        &["257", "`limits.crops` is 256"],
    );
}
