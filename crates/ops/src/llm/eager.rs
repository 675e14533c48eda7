//! An LLM's step as one tensor operation after another: the CPU's path, and a GPU's plain one. Activations are f32.

use super::{LlmBatch, LlmOps, Matrices, Projection, QkNorm};
use crate::{Device, KvCache, Linear, LoraBatch, Norm, Rope, Spans, swiglu};
use candle_core::{Result, Tensor, bail};

pub struct EagerStep<'a> {
    residual: Tensor,
    spans: Spans,
    rope: Rope,
    lora: LoraBatch<'a>,
    logit_rows: Vec<usize>,
    logits: Vec<Vec<f32>>,
    device: &'a Device,
}

impl<'a> EagerStep<'a> {
    pub fn new(batch: LlmBatch<'a>, device: &'a Device) -> Result<Self> {
        let spans = batch.spans(device)?;
        let adapters = batch.sequences.iter().map(|sequence| (sequence.tokens.len(), sequence.adapter));
        Ok(Self {
            lora: LoraBatch::new(adapters, device)?,
            rope: Rope::new(batch.rope_frequencies, &spans)?,
            residual: Tensor::from_vec(batch.embeddings, (spans.tokens(), ()), device.candle())?,
            spans,
            logit_rows: batch.logit_rows,
            logits: Vec::new(),
            device,
        })
    }

    pub fn into_logits(self) -> Vec<Vec<f32>> {
        self.logits
    }

    fn add_lora(&self, projection: &Projection, part: usize, x: &Tensor, base: Tensor) -> Result<Tensor> {
        match projection.first_lora {
            Some(first) => self.lora.add(first + part, x, base),
            None => Ok(base),
        }
    }
}

fn linears(projection: &Projection) -> Result<&[Linear]> {
    match &projection.matrices {
        Matrices::Plain(linears) => Ok(linears),
        Matrices::Packed(_) => bail!("the weights are packed for the fused kernels"),
    }
}

impl LlmOps for EagerStep<'_> {
    type Activations = Tensor;
    type Projected = Vec<Tensor>;

    fn rms_norm(&mut self, norm: &Norm) -> Result<Tensor> {
        norm.forward(&self.residual)
    }

    fn project(&mut self, x: Tensor, projection: &Projection) -> Result<Vec<Tensor>> {
        let parts = linears(projection)?.iter().enumerate();
        parts.map(|(part, linear)| self.add_lora(projection, part, &x, linear.forward(&x)?)).collect()
    }

    fn project_onto_residual(&mut self, x: Tensor, projection: &Projection) -> Result<()> {
        let [linear] = linears(projection)? else { bail!("only one matrix can feed the residual stream") };
        self.residual = self.add_lora(projection, 0, &x, linear.forward_add(&x, &self.residual)?)?;
        Ok(())
    }

    fn attention(&mut self, qkv: Vec<Tensor>, norm: Option<&QkNorm>, cache: &mut KvCache) -> Result<Tensor> {
        let [queries, keys, values] = &qkv[..] else { bail!("attention takes three projections") };
        let queries = self.rope.apply(queries, norm.map(|norm| &norm.query))?;
        let keys = self.rope.apply(keys, norm.map(|norm| &norm.key))?;
        cache.append(&keys, values, &self.spans)?;
        cache.attend(&queries, &self.spans)
    }

    fn silu_and_mul(&mut self, gate_up: Vec<Tensor>) -> Result<Tensor> {
        let [gate, up] = &gate_up[..] else { bail!("SwiGLU takes two projections") };
        swiglu(gate, up, self.device)
    }

    fn lm_head(&mut self, norm: &Norm, head: &Projection) -> Result<()> {
        if self.logit_rows.is_empty() {
            // The step must be over when this returns, or its cost would be charged to the next one.
            return self.device.synchronize();
        }
        let rows = Tensor::from_iter(self.logit_rows.iter().map(|&row| row as u32), self.device.candle())?;
        let x = norm.forward(&self.residual.index_select(&rows, 0)?)?;
        self.logits = self.project(x, head)?[0].to_vec2()?;
        Ok(())
    }
}
