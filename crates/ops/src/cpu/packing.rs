//! Rearranges a checkpoint's matrix into panels, without changing any value.

use super::microkernel::{Bf16, F16, F32, Format, Int4, Int8, Line, PANEL};
use crate::{Weight, WeightType};
use candle_core::Result;
use half::f16;
use rayon::prelude::*;

/// Evaluates `$body` with `$format` naming the panel format that holds `$dtype`.
/// Rarer quantised types are expanded to f32.
macro_rules! with_format {
    ($dtype:expr, $format:ident => $body:expr) => {
        match $dtype {
            WeightType::F16 => {
                type $format = F16;
                $body
            }
            WeightType::BF16 => {
                type $format = Bf16;
                $body
            }
            WeightType::Q8_0 | WeightType::Q5_0 => {
                type $format = Int8<32>;
                $body
            }
            WeightType::Q6K => {
                type $format = Int8<16>;
                $body
            }
            WeightType::Q4K => {
                type $format = Int4;
                $body
            }
            _ => {
                type $format = F32;
                $body
            }
        }
    };
}
pub(super) use with_format;

pub fn packed_bytes(dtype: WeightType, outputs: usize, inputs: usize) -> usize {
    outputs.div_ceil(PANEL) * with_format!(dtype, F => inputs / F::DEPTH * F::BYTES)
}

pub fn pack(weight: &Weight) -> Result<Vec<Line>> {
    let dtype = weight.dtype();
    let mut lines = super::memory::zeroed(packed_bytes(dtype, weight.rows(), weight.columns()) / size_of::<Line>());
    let panels = bytemuck::cast_slice_mut(&mut lines).par_chunks_mut(packed_bytes(dtype, PANEL, weight.columns()));
    panels.enumerate().try_for_each(|(index, panel)| -> Result<()> {
        for (column, row) in (index * PANEL..weight.rows()).take(PANEL).enumerate() {
            let stored = weight.row_bytes(row);
            match dtype {
                WeightType::F32 => spread::<4>(stored, panel, column),
                WeightType::F16 | WeightType::BF16 => spread::<2>(stored, panel, column),
                WeightType::Q8_0 | WeightType::Q5_0 | WeightType::Q6K | WeightType::Q4K => {
                    let group_bytes = with_format!(dtype, F => F::BYTES);
                    let mut column = Column { groups: panel.chunks_exact_mut(group_bytes), column };
                    stored.chunks_exact(dtype.type_size()).for_each(|block| column.push_block(dtype, block));
                }
                _ => spread::<4>(bytemuck::cast_slice(&weight.gather([row])?), panel, column),
            }
        }
        Ok(())
    })?;
    Ok(lines)
}

/// Writes values of `SIZE` bytes down one column.
fn spread<const SIZE: usize>(values: &[u8], panel: &mut [u8], column: usize) {
    for (value, depth) in values.as_chunks::<SIZE>().0.iter().zip(panel.chunks_exact_mut(SIZE * PANEL)) {
        depth.as_chunks_mut::<SIZE>().0[column] = *value;
    }
}

/// One column of a quantised panel, written group by group.
struct Column<'a> {
    groups: std::slice::ChunksExactMut<'a, u8>,
    column: usize,
}

impl Column<'_> {
    fn push<const DEPTH: usize>(&mut self, factors: &[f32], bytes: [u8; DEPTH]) {
        let group = self.groups.next().expect("a panel has a group for each part of a row");
        let (head, body) = group.split_at_mut(4 * PANEL * factors.len());
        spread::<4>(bytemuck::cast_slice(factors), head, self.column);
        spread::<1>(&bytes, body, self.column);
    }

    /// Reads one block as the GGUF format lays it out.
    fn push_block(&mut self, dtype: WeightType, block: &[u8]) {
        use std::array::from_fn;
        let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32();
        match dtype {
            WeightType::Q8_0 => self.push::<32>(&[half(0)], from_fn(|i| block[2 + i])),
            WeightType::Q5_0 => {
                let low = |i: usize| (block[6 + i % 16] >> (i / 16 * 4)) & 15;
                let high = |i: usize| (block[2 + i / 8] >> (i % 8)) & 1;
                self.push::<32>(&[half(0)], from_fn(|i| (low(i) | high(i) << 4).wrapping_sub(16)));
            }
            WeightType::Q6K => {
                let low = |i: usize| (block[i / 128 * 64 + i % 64] >> (i % 128 / 64 * 4)) & 15;
                let high = |i: usize| (block[128 + i / 128 * 32 + i % 32] >> (i % 128 / 32 * 2)) & 3;
                for group in 0..16 {
                    let scale = half(208) * f32::from(block[192 + group].cast_signed());
                    let value = |i: usize| (low(i) | high(i) << 4).wrapping_sub(32);
                    self.push::<16>(&[scale], from_fn(|i| value(group * 16 + i)));
                }
            }
            _ => {
                // Q4_K: twelve bytes hold a 6-bit scale and a 6-bit minimum for each of eight groups.
                let six = &block[4..16];
                for group in 0..8 {
                    let (scale, minimum) = match group {
                        0..4 => (six[group] & 63, six[group + 4] & 63),
                        _ => {
                            (six[group + 4] & 15 | six[group - 4] >> 6 << 4, six[group + 4] >> 4 | six[group] >> 6 << 4)
                        }
                    };
                    let value = |i: usize| (block[16 + group / 2 * 32 + i] >> (group % 2 * 4)) & 15;
                    let factors = [half(0) * f32::from(scale), -half(2) * f32::from(minimum)];
                    self.push::<16>(&factors, from_fn(|i| value(2 * i) | value(2 * i + 1) << 4));
                }
            }
        }
    }
}
