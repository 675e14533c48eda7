use super::{find, names, open};
use crate::{
    engines::{ImageEncoder, Placement, Source},
    softmax,
    vit::{Config, Features},
};
use anyhow::{Context, Result, ensure};
use ort::{session::Session, value::Tensor};

pub struct Vit {
    session: Session,
    config: Config,
    input: String,
    logits: Option<String>,
    states: Option<String>,
}

impl Vit {
    pub fn load(source: Source, config: &Config, placement: Placement) -> Result<Self> {
        let session = open(source, placement)?;
        let inputs = session.inputs();
        let outputs = session.outputs();
        let input = find(inputs, 4, |_| inputs.len() == 1);
        let input = input.with_context(|| format!("its graph takes {:?}, and not a batch of images", names(inputs)))?;
        let logits = find(outputs, 2, |name| !name.contains("pool"));
        let states = find(outputs, 3, |_| true);
        ensure!(
            logits.is_some() || states.is_some(),
            "its graph gives {:?}, and no logits or hidden state",
            names(outputs)
        );
        Ok(Self { session, config: config.clone(), input, logits, states })
    }
}

impl ImageEncoder for Vit {
    fn config(&self) -> &Config {
        &self.config
    }

    fn gives_vectors(&self) -> bool {
        self.states.is_some()
    }

    fn encode(&mut self, images: &[&[f32]]) -> Result<Vec<Features>> {
        let count = images.len();
        let size = self.config.image_size;
        let labels = self.config.label_count();
        let pixels = Tensor::from_array(([count, 3, size, size], images.concat()))?;
        let outputs = self.session.run(ort::inputs![self.input.as_str() => pixels])?;
        // Takes each image's first row of an output. In the hidden states, that row is the class token's.
        let rows = |name: &Option<String>, width: usize| -> Result<Vec<Vec<f32>>> {
            let Some(name) = name else { return Ok(vec![Vec::new(); count]) };
            let (shape, values) = outputs[name.as_str()].try_extract_tensor::<f32>()?;
            let fits =
                shape.first() == Some(&(count as i64)) && shape.last() == Some(&(width as i64)) && !values.is_empty();
            ensure!(fits, "`{name}` has the shape {shape}, and config.json implies rows of {width}");
            Ok(values.chunks(values.len() / count).map(|image| image[..width].to_vec()).collect())
        };
        let both = rows(&self.states, self.config.stack.hidden_size)?.into_iter().zip(rows(&self.logits, labels)?);
        Ok(both.map(|(embedding, logits)| Features { embedding, probabilities: softmax(logits) }).collect())
    }
}
