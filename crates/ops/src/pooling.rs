//! From the rows of packed sequences to one vector for each.

use crate::Spans;
use candle_core::{Result, Tensor, bail};

/// `kernels/rows.cuh` has the variants in this order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pooling {
    Mean,
    First,
    Max,
}

impl Pooling {
    /// `x`: [tokens, width], in the type of encoder activations. Returns [sequences, width] in f32.
    pub fn apply(self, x: &Tensor, spans: &Spans) -> Result<Tensor> {
        if x.dims2()?.0 != spans.tokens() {
            bail!("{:?} does not fit a batch of {} tokens", x.shape(), spans.tokens());
        }
        if let Some(gpu) = &spans.device.gpu {
            return gpu.pool_rows(&x.contiguous()?, spans, self);
        }
        let mut vectors = Vec::new();
        for span in &spans.spans {
            let rows = x.narrow(0, span.first_query, span.queries)?;
            vectors.push(match self {
                Self::Mean => rows.mean(0)?,
                Self::First => rows.get(0)?,
                Self::Max => rows.max(0)?,
            });
        }
        Tensor::stack(&vectors, 0)
    }
}
