use vivad_engine::{Crop, CropFeatures, CropResult, Features, Region, Summary};
use vivad_proto as proto;

pub fn crop(crop: proto::Crop) -> Crop {
    Crop {
        image: crop.image,
        region: crop.r#box.map(|proto::crop::Box { x, y, width, height }| Region { x, y, width, height }),
    }
}

pub fn features(reading: CropResult) -> proto::Features {
    match reading {
        Ok(CropFeatures { features: Features { embedding, probabilities }, is_blank }) => {
            proto::Features { embedding, probabilities, error: String::new(), blank: is_blank }
        }
        Err(error) => proto::Features { error, ..Default::default() },
    }
}

pub fn summary(summary: &Summary) -> proto::FeatureSummary {
    proto::FeatureSummary {
        labels: summary.labels.to_vec(),
        mean: summary.mean(),
        std: summary.deviation(),
        count: summary.count,
        blank_count: summary.blank_count,
    }
}
