use vivad_engine::{Crop, CropFeatures, CropResult, Features, LeftOut, Region, Summary};
use vivad_proto as proto;

pub fn crop(crop: proto::Crop) -> Crop {
    Crop {
        image: crop.image,
        region: crop.r#box.map(|proto::crop::Box { x, y, width, height }| Region { x, y, width, height }),
        find_face: crop.find_face,
    }
}

pub fn features(reading: CropResult) -> proto::Features {
    match reading {
        Ok(CropFeatures { features: Features { embedding, probabilities }, is_blank, faces }) => {
            let largest = faces.and_then(|faces| faces.largest);
            proto::Features {
                embedding,
                probabilities,
                error: String::new(),
                blank: is_blank,
                face_count: faces.map(|faces| faces.count),
                r#box: largest.map(|Region { x, y, width, height }| proto::crop::Box { x, y, width, height }),
                ambiguous: faces.is_some_and(|faces| faces.is_ambiguous),
            }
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
        blank_count: summary.left_out.blank,
        no_face_count: summary.left_out.no_face,
        ambiguous_count: summary.left_out.ambiguous,
    }
}

pub fn read_summary(wire: proto::FeatureSummary) -> Summary {
    let left_out = LeftOut { blank: wire.blank_count, no_face: wire.no_face_count, ambiguous: wire.ambiguous_count };
    Summary::restored(wire.count, left_out, &wire.mean, &wire.std)
}
