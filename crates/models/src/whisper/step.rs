//! One decode step, from input tokens to sampled tokens. It replays a CUDA graph if one fits, and otherwise runs
//! eagerly.

use super::{Cache, LayerCache, Sequence, decoder::Decoder};
use crate::{packed, to_rows};
use anyhow::{Result, ensure};
use vivad_ops::{DecoderGraphs, DecoderShape, Device, Sample, SamplerRow};

pub struct Output {
    /// `None` if the logits were not finite.
    pub sample: Option<Sample>,
    /// The raw logits, with no token suppressed. They are empty unless `wants_logits` was set.
    pub logits: Vec<f32>,
}

impl Decoder {
    pub(super) fn capture(&self, caches: &mut [LayerCache], slots: usize) -> Result<DecoderGraphs> {
        let shape = DecoderShape {
            slots,
            text_positions: self.config.max_target_positions,
            audio_positions: self.config.max_source_positions,
            width: self.config.d_model,
            vocabulary: self.config.vocab_size,
        };
        DecoderGraphs::capture(shape, &self.device, |x, text, audio| {
            Ok(self.head.forward(&self.forward(caches, x.clone(), text, audio, |_, _, _| Ok(()))?)?)
        })
    }

    pub(super) fn step(&self, cache: &mut Cache, sequences: &[Sequence]) -> Result<Vec<Output>> {
        ensure!(
            sequences.iter().all(|s| (1..=s.tokens.len()).contains(&s.outputs.len())),
            "outputs do not fit their tokens"
        );
        let fits = |&length: &usize| {
            sequences.iter().all(|s| s.tokens.len() <= length && s.past + length <= self.config.max_target_positions)
        };
        match cache.graphs.as_mut().zip(DecoderGraphs::LENGTHS.into_iter().find(fits)) {
            Some((graphs, length)) => self.replay(graphs, sequences, length),
            None => self.launch(&mut cache.layers, sequences),
        }
    }

    /// Pads each sequence to `length` tokens and replays the graph. The padding is harmless: attention is causal, and
    /// the KV rows that it writes are overwritten before a real token reads them.
    fn replay(&self, graphs: &mut DecoderGraphs, sequences: &[Sequence], length: usize) -> Result<Vec<Output>> {
        let mut tokens = vec![0; sequences.len() * length];
        let mut rows = vec![SamplerRow::GREEDY; tokens.len()];
        let output_rows = |index: usize| {
            index * length + sequences[index].first_output()..index * length + sequences[index].tokens.len()
        };
        for (index, sequence) in sequences.iter().enumerate() {
            tokens[index * length..][..sequence.tokens.len()].copy_from_slice(sequence.tokens);
            rows[output_rows(index)].copy_from_slice(sequence.outputs);
        }
        let padded =
            sequences.iter().zip(tokens.chunks(length)).map(|(sequence, tokens)| Sequence { tokens, ..*sequence });
        let inputs = self.inputs(&padded.collect::<Vec<_>>(), &Device::cpu())?;
        let sampled = graphs.run(&inputs.embeddings, &inputs.text, &inputs.audio, &rows)?;

        let mut outputs = Vec::new();
        for (index, sequence) in sequences.iter().enumerate() {
            let logits = if sequence.wants_logits { graphs.logits(output_rows(index))? } else { Vec::new() };
            outputs.extend(pair_up(&sampled[output_rows(index)], logits));
        }
        Ok(outputs)
    }

    fn launch(&self, caches: &mut [LayerCache], sequences: &[Sequence]) -> Result<Vec<Output>> {
        let inputs = self.inputs(sequences, &self.device)?;
        let x = self.device.matrix(inputs.embeddings, self.config.d_model)?;
        let x = self.forward(caches, x, &inputs.text, &inputs.audio, |_, _, _| Ok(()))?;
        let places = packed(sequences.iter().map(|s| s.tokens.len())).zip(sequences);
        let output_rows = places.flat_map(|((start, length), s)| start + s.first_output()..start + length);
        let logits = self.head.forward(&self.device.gather_rows(&x, output_rows)?)?;
        let rows: Vec<_> = sequences.iter().flat_map(|s| s.outputs).copied().collect();
        let sampled = self.device.sample(&logits, &rows)?;

        let mut outputs = Vec::new();
        for ((start, count), sequence) in packed(sequences.iter().map(|s| s.outputs.len())).zip(sequences) {
            let logits = if sequence.wants_logits { to_rows(&logits.narrow(0, start, count)?)? } else { Vec::new() };
            outputs.extend(pair_up(&sampled[start..start + count], logits));
        }
        Ok(outputs)
    }
}

fn pair_up(sampled: &[Option<Sample>], logits: Vec<Vec<f32>>) -> impl Iterator<Item = Output> {
    let mut logits = logits.into_iter();
    sampled.iter().map(move |&sample| Output { sample, logits: logits.next().unwrap_or_default() })
}
