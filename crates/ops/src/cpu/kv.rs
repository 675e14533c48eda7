//! Writing keys and values to a cache, and reading them back a tile at a time.

use super::Values;
use crate::{Spans, attention::KvLayout, kv_cache::SCALE_GROUP};
use candle_core::{Result, Tensor};
use half::f16;

#[derive(Clone, Copy)]
pub enum Kv<'a> {
    F32(&'a [f32]),
    Int8 { values: &'a [i8], scales: &'a [f16] },
}

/// Keys and values in f32. A row's offset is the same in both.
#[derive(Clone, Copy)]
pub struct KvTile<'a> {
    pub keys: &'a [f32],
    pub values: &'a [f32],
    pub offsets: &'a [usize],
}

impl<'a> Kv<'a> {
    /// The rows at `offsets`. Int8 rows are expanded into `scratch`, and `offsets` are changed to match.
    #[inline(always)]
    pub fn tile<const WIDTH: usize>(
        self,
        layout: KvLayout,
        offsets: &'a mut [usize],
        scratch: &'a mut [f32],
    ) -> KvTile<'a> {
        let (values, scales) = match self {
            Self::F32(kv) => {
                return KvTile { keys: &kv[layout.first_key..], values: &kv[layout.first_value..], offsets };
            }
            Self::Int8 { values, scales } => (values, scales),
        };
        let half = offsets.len() * WIDTH;
        for (first, expanded) in [layout.first_key, layout.first_value].into_iter().zip(scratch.chunks_exact_mut(half))
        {
            for (offset, head) in offsets.iter().zip(expanded.as_chunks_mut::<WIDTH>().0) {
                let groups = values[first + offset..].as_chunks::<SCALE_GROUP>().0;
                let groups = groups.iter().zip(&scales[(first + offset) / SCALE_GROUP..]);
                for (output, (group, scale)) in head.as_chunks_mut::<SCALE_GROUP>().0.iter_mut().zip(groups) {
                    let scale = scale.to_f32_const();
                    for i in 0..SCALE_GROUP {
                        output[i] = f32::from(group[i]) * scale;
                    }
                }
            }
        }
        for (row, offset) in offsets.iter_mut().enumerate() {
            *offset = row * WIDTH;
        }
        KvTile { keys: scratch, values: &scratch[half..], offsets }
    }
}

/// Calls `store` with each new head of keys and of values, and the index at which the cache holds it.
pub fn append(
    layout: KvLayout,
    keys: &Tensor,
    values: &Tensor,
    spans: &Spans,
    mut store: impl FnMut(usize, &[f32]),
) -> Result<()> {
    let width = layout.head_dim;
    for (source, first) in [(keys, layout.first_key), (values, layout.first_value)] {
        let stride = source.stride()[0];
        let source = Values::of(source)?;
        for (token, row) in spans.new_rows().enumerate() {
            for head in 0..layout.heads {
                store(first + layout.offset(head, row), &source[token * stride + head * width..][..width]);
            }
        }
    }
    Ok(())
}

pub fn quantize(head: &[f32], values: &mut [i8], scales: &mut [f16]) {
    for ((group, values), scale) in head.chunks(SCALE_GROUP).zip(values.chunks_mut(SCALE_GROUP)).zip(scales) {
        // A NaN goes into the scale, so that it shows in the logits.
        let max_abs = group.iter().map(|value| value.abs()).max_by(f32::total_cmp).unwrap_or(0.0);
        *scale = f16::from_f32(max_abs / 127.0);
        let step = scale.to_f32();
        for (stored, value) in values.iter_mut().zip(group) {
            *stored = (value / step).round_ties_even().clamp(-127.0, 127.0) as i8;
        }
    }
}
