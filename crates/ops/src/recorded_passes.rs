//! The ViT's pass and Whisper's decode step as CUDA graphs.

use crate::{
    Device, Keys, Sample, SamplerRow, Spans,
    gpu::graph_workspace::{GraphSet, Recording},
    gpu::sampler,
};
use bytemuck::cast_slice;
use candle_core::{Context, DType, Error, Result, Tensor, bail};
use half::{f16, slice::HalfFloatSliceExt, vec::HalfFloatVecExt};
use std::ops::Range;

/// An encoder's forward pass, from one input matrix to several outputs, as a CUDA graph for each batch size.
pub struct EncoderGraphs {
    graphs: GraphSet,
    outputs: Vec<Vec<usize>>,
}

impl EncoderGraphs {
    /// Records batches of 1 to `most` items, each of which is `rows` rows of `width` values.
    pub fn capture<E: From<Error>>(
        most: usize,
        rows: usize,
        width: usize,
        device: &Device,
        forward: impl Fn(&Tensor) -> std::result::Result<Vec<Tensor>, E>,
    ) -> std::result::Result<Self, E> {
        let gpu = device.gpu.as_ref().context("graphs need a GPU")?;
        let mut recordings = Vec::new();
        let mut outputs = Vec::new();
        for count in 1..=most {
            let x = Tensor::zeros((count * rows, width), DType::F16, device.candle())?;
            let recorded = || forward(&x).inspect(|all| outputs.push(all.iter().map(Tensor::elem_count).collect()));
            recordings.push(Recording::new(gpu, vec![x.clone()], recorded)?);
        }
        Ok(Self { graphs: GraphSet::new(recordings, gpu)?, outputs })
    }

    /// Replays the graph for a batch of `count` items, and returns the values of each output.
    pub fn run(&mut self, count: usize, x: &[f32]) -> Result<Vec<Vec<f32>>> {
        let pass = count.wrapping_sub(1);
        // SAFETY: the input holds no index.
        let first = unsafe { self.graphs.run(pass, &[cast_slice(&Vec::<f16>::from_f32_slice(x))]) }?;
        let mut outputs = vec![to_floats(first)];
        for (index, values) in self.outputs[pass].iter().enumerate().skip(1) {
            outputs.push(to_floats(self.graphs.read(pass, index, 0..values * size_of::<f16>())?));
        }
        Ok(outputs)
    }
}

fn to_floats(bytes: &[u8]) -> Vec<f32> {
    cast_slice::<_, f16>(bytes).to_f32_vec()
}

#[derive(Clone, Copy)]
pub struct DecoderShape {
    /// The slots in the self-attention and cross-attention KV caches, and so the most sequences in a step.
    pub slots: usize,
    pub text_positions: usize,
    pub audio_positions: usize,
    pub width: usize,
    pub vocabulary: usize,
}

/// CUDA graphs of a decode step, from embeddings to sampled tokens. Within a step, every sequence has the same number
/// of new tokens, which is one of [`Self::LENGTHS`].
pub struct DecoderGraphs {
    graphs: GraphSet,
    shape: DecoderShape,
    last_pass: usize,
}

impl DecoderGraphs {
    /// A sequence decodes one token, or one token and seven draft tokens.
    pub const LENGTHS: [usize; 2] = [1, 8];

    /// `forward` takes the embeddings, the spans of self-attention and those of cross-attention, and gives every
    /// token's logits.
    pub fn capture<E: From<Error>>(
        shape: DecoderShape,
        device: &Device,
        mut forward: impl FnMut(&Tensor, &Spans, &Spans) -> std::result::Result<Tensor, E>,
    ) -> std::result::Result<Self, E> {
        let gpu = device.gpu.as_ref().context("graphs need a GPU")?;
        let mut recordings = Vec::new();
        for sequences in 1..=shape.slots {
            for length in Self::LENGTHS {
                // Capturing at the longest context fixes the split-KV factor for the worst case. Using the last slots
                // makes attention's bounds check prove that the caches have `shape.slots` slots.
                let slots = shape.slots - sequences..shape.slots;
                let whole = |count| slots.clone().map(move |slot| (length, Keys::Rows { first: slot * count, count }));
                let text = Spans::causal(whole(shape.text_positions), device)?;
                let audio = Spans::full(whole(shape.audio_positions), device)?;
                let x = Tensor::zeros((text.tokens(), shape.width), DType::F16, device.candle())?;
                let requests = sampler::greedy_requests(&vec![SamplerRow::GREEDY; text.tokens()], shape.vocabulary)?;
                let requests = Tensor::new(requests, device.candle())?;
                let inputs = [x.clone(), requests.clone()]
                    .into_iter()
                    .chain(text.uploaded.clone())
                    .chain(audio.uploaded.clone());
                recordings.push(Recording::new(gpu, inputs.collect(), || {
                    let logits = forward(&x, &text, &audio)?;
                    Ok::<_, E>(vec![gpu.sample(&logits, &requests)?, logits])
                })?);
            }
        }
        Ok(Self { graphs: GraphSet::new(recordings, gpu)?, shape, last_pass: 0 })
    }

    /// Replays one decode step. The spans need not have been uploaded. `rows` has one entry for each token.
    pub fn run(&mut self, x: &[f32], text: &Spans, audio: &Spans, rows: &[SamplerRow]) -> Result<Vec<Option<Sample>>> {
        let DecoderShape { slots, text_positions, audio_positions, vocabulary, .. } = self.shape;
        let length = text.spans[0].queries;
        let fits = |spans: &Spans, positions: usize| {
            spans.key_rows <= slots * positions && spans.spans.iter().all(|span| span.queries == length && !span.paged)
        };
        let bucket = Self::LENGTHS.iter().position(|&own| own == length);
        let Some(bucket) = bucket.filter(|_| text.causal && fits(text, text_positions) && fits(audio, audio_positions))
        else {
            bail!("the step does not fit the decoder's graphs");
        };
        self.last_pass = (text.spans.len() - 1) * Self::LENGTHS.len() + bucket;
        let x = Vec::<f16>::from_f32_slice(x);
        let requests = sampler::greedy_requests(rows, vocabulary)?;
        let [text, audio] = [text, audio].map(Spans::words);
        let inputs = [cast_slice(&x), cast_slice(&requests), cast_slice(&text), cast_slice(&audio)];
        // SAFETY: the spans lie within the caches, and have the recorded counts of queries. The sampler's requests
        // were checked as they were written.
        Ok(sampler::results(cast_slice(unsafe { self.graphs.run(self.last_pass, &inputs) }?), rows.len()))
    }

    /// Downloads the given rows of the last step's logits, which otherwise stay on the device.
    pub fn logits(&mut self, rows: Range<usize>) -> Result<Vec<Vec<f32>>> {
        let row_bytes = self.shape.vocabulary * size_of::<f16>();
        let bytes = self.graphs.read(self.last_pass, 1, rows.start * row_bytes..rows.end * row_bytes)?;
        Ok(bytes.chunks(row_bytes).map(to_floats).collect())
    }
}
