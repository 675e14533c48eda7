//! LoRA updates, a token at a time.

use super::{Values, math, pool, simd::vectorised};
use crate::Lora;
use candle_core::{Result, Tensor};
use rayon::prelude::*;

pub fn lora(tokens: &[Option<&Lora>], projection: usize, x: &Tensor, base: &Tensor) -> Result<Tensor> {
    let input = Values::of(x)?;
    let inputs = x.dim(1)?;
    let outputs = base.dim(1)?;
    let mut output = Values::of(base)?[..base.elem_count()].to_vec();
    pool().install(|| {
        output.par_chunks_mut(outputs).zip(tokens).enumerate().try_for_each(|(row, (output, adapter))| -> Result<()> {
            let Some(adapter) = adapter else { return Ok(()) };
            let entry = adapter.entries[projection];
            let values = Values::of(&adapter.values)?;
            let (down, up) = values[entry.offset..].split_at(entry.rank * inputs);
            vectorised(
                #[inline(always)]
                || {
                    for (down, up) in down.chunks_exact(inputs).zip(up.chunks_exact(outputs)) {
                        let middle = math::dot(down, &input[row * inputs..][..inputs]);
                        for (output, up) in output.iter_mut().zip(up) {
                            *output += middle * up;
                        }
                    }
                },
            );
            Ok(())
        })
    })?;
    Tensor::from_vec(output, base.shape(), base.device())
}
