//! A ViT with seeded weights.

use serde_json::{Map, json};
use vivad_config::Shapes;
use vivad_ops::WeightType;
use vivad_store::{Seeded, seeded::encoder_config};

pub fn files(shapes: Shapes) -> Seeded {
    let labels: Map<_, _> =
        (0..shapes.pick(7, 1000, 7)).map(|i| (i.to_string(), format!("label {i}").into())).collect();
    let mut config = encoder_config(shapes, "vit", shapes.pick(768, 768, 128));
    config["image_size"] = shapes.pick(224, 224, 64).into();
    config["patch_size"] = 16.into();
    config["num_channels"] = 3.into();
    config["qkv_bias"] = true.into();
    config["id2label"] = labels.into();
    Seeded {
        config,
        matrices: WeightType::F32,
        others: |name, _| (name == "preprocessor_config.json").then(|| json!({})),
    }
}
