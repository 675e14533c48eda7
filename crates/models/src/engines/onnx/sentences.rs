use super::{find, names, open};
use crate::{
    engines::{Placement, Source, TextEncoder},
    sentence::Pooling,
};
use anyhow::{Context, Result, ensure};
use ort::{session::Session, value::Tensor};

/// Texts are padded to the longest in their batch, so they are batched by length, in buckets of this many tokens.
const BUCKET: usize = 8;

pub struct Sentences {
    session: Session,
    ids: String,
    mask: String,
    types: Option<String>,
    output: String,
    pooling: Pooling,
}

impl Sentences {
    pub fn load(source: Source, pooling: Pooling, placement: Placement) -> Result<Self> {
        let session = open(source, placement)?;
        let inputs = session.inputs();
        let outputs = session.outputs();
        let mask = find(inputs, 2, |name| name.contains("mask"));
        let types = find(inputs, 2, |name| name.contains("type") || name.contains("segment"));
        let ids = find(inputs, 2, |name| ![mask.as_deref(), types.as_deref()].contains(&Some(name)));
        let (ids, mask) =
            ids.zip(mask).filter(|_| inputs.len() == 2 + usize::from(types.is_some())).with_context(|| {
                format!("its graph takes {:?}, and not token ids with their attention mask", names(inputs))
            })?;
        let output = find(outputs, 2, |name| name.contains("embedding")).or_else(|| find(outputs, 3, |_| true));
        let output = output
            .with_context(|| format!("its graph gives {:?}, and no hidden state or embedding", names(outputs)))?;
        Ok(Self { session, ids, mask, types, output, pooling })
    }

    fn batch(&mut self, texts: &[&[u32]]) -> Result<Vec<Vec<f32>>> {
        let length = texts.iter().map(|text| text.len()).max().unwrap_or(0);
        let tensor = |value: fn(Option<&u32>) -> i64| {
            let values = texts.iter().flat_map(|text| (0..length).map(|at| value(text.get(at))));
            Tensor::from_array(([texts.len(), length], values.collect::<Vec<_>>()))
        };
        let mut inputs = vec![
            (self.ids.as_str(), tensor(|token| token.map_or(0, |&id| id.into()))?),
            (self.mask.as_str(), tensor(|token| token.is_some().into())?),
        ];
        if let Some(types) = &self.types {
            inputs.push((types, tensor(|_| 0)?));
        }
        let outputs = self.session.run(inputs)?;
        let (shape, values) = outputs[self.output.as_str()].try_extract_tensor::<f32>()?;
        ensure!(shape[0] == texts.len() as i64 && !values.is_empty(), "`{}` has the shape {shape}", self.output);
        // A vector that the graph has pooled already is one row.
        let width = shape[shape.len() - 1] as usize;
        let pooling = self.pooling;
        let states = values.chunks(values.len() / texts.len()).zip(texts);
        Ok(states.map(|(rows, text)| pool(&rows[..rows.len().min(text.len() * width)], width, pooling)).collect())
    }
}

fn pool(rows: &[f32], width: usize, pooling: Pooling) -> Vec<f32> {
    let value = |at: usize| {
        let column = rows[at..].iter().step_by(width).copied();
        match pooling {
            Pooling::First => rows[at],
            Pooling::Mean => column.sum::<f32>() / (rows.len() / width) as f32,
            // `f32::max` would hide a NaN.
            Pooling::Max => {
                column.fold(rows[at], |most, value| if value > most || value.is_nan() { value } else { most })
            }
        }
    };
    (0..width).map(value).collect()
}

impl TextEncoder for Sentences {
    fn encode(&mut self, texts: &[&[u32]]) -> Result<Vec<Vec<f32>>> {
        let mut order: Vec<_> = (0..texts.len()).collect();
        let mut vectors = vec![Vec::new(); texts.len()];
        let bucket = |index: &usize| texts[*index].len().div_ceil(BUCKET);
        order.sort_by_key(bucket);
        for group in order.chunk_by(|a, b| bucket(a) == bucket(b)) {
            let batch = self.batch(&group.iter().map(|&index| texts[index]).collect::<Vec<_>>())?;
            group.iter().zip(batch).for_each(|(&index, vector)| vectors[index] = vector);
        }
        Ok(vectors)
    }
}
