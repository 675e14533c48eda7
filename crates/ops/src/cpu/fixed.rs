//! Matmuls in fixed point. A word of 32 bits holds two values of 16 bits or four of 8, and each quantisation group (a
//! "run" of a row) has one scale.

use super::{
    math,
    memory::zeroed,
    microkernel::{Line, PANEL, tiles},
    pool,
    simd::{LANES, Lanes, vectorised, with_lanes},
};
use crate::Weight;
use candle_core::Result;
use rayon::prelude::*;
use std::ops::Range;

const GROUPS: usize = PANEL / LANES;
/// Each run of a panel starts with a header of this many cache lines: each column's scale, then each column's sum.
const HEAD_LINES: usize = 2 * GROUPS;
/// Adding 1.5 × 2²³ to a small float leaves its nearest integer in the low bits of the mantissa.
const ROUND: f32 = 12_582_912.0;

#[derive(Clone, Copy, PartialEq)]
pub enum Bits {
    Sixteen,
    Eight,
}

impl Bits {
    const fn in_word(self) -> usize {
        if matches!(self, Self::Sixteen) { 2 } else { 4 }
    }

    /// The values in a quantisation group. Small groups limit how many values lose precision to one outlier.
    const fn run(self) -> usize {
        if matches!(self, Self::Sixteen) { 512 } else { 128 }
    }

    fn panel_lines(self, inputs: usize) -> usize {
        HEAD_LINES * inputs.div_ceil(self.run()) + GROUPS * inputs.div_ceil(self.in_word())
    }

    pub fn footprint(self, outputs: usize, inputs: usize) -> usize {
        outputs.div_ceil(PANEL) * self.panel_lines(inputs) * size_of::<Line>()
    }
}

/// Quantises `values` into `into` and returns `scale`, or NaN if any value is NaN.
#[inline(always)]
fn round<T>(values: &[f32], scale: f32, offset: f32, into: &mut [T], narrow: impl Fn(u32) -> T) -> f32 {
    let factor = if scale > 1e-18 { scale.recip() } else { 0.0 };
    for (into, value) in into.iter_mut().zip(values) {
        *into = narrow(((value - offset) * factor + ROUND).to_bits());
    }
    scale + 0.0 * math::sum(values)
}

/// The run is scaled by its L2 norm rather than its absmax. A dot product is at most the product of the two norms, so
/// no sum can overflow 32 bits, and a value keeps about 12 bits whatever outliers the row has.
#[inline(always)]
fn round_to_16(values: &[f32], words: &mut [u32]) -> f32 {
    // The L2 norm after scaling. Its square stays under 2³¹, even with the rounding errors of a whole run.
    const LENGTH: f32 = 46_000.0;
    let scale = (math::dot(values, values).sqrt() / LENGTH).max(math::absmax(values) / 32_767.0);
    round(values, scale, 0.0, bytemuck::cast_slice_mut(words), |bits| bits as u16)
}

/// x86's `maddubs` adds two adjacent products in 16 bits, so two adjacent weights must not sum to more than 128.
#[inline(always)]
fn round_weights_to_8(values: &[f32], words: &mut [u32]) -> f32 {
    let pairs = values.as_chunks().0.iter().map(|[a, b]| (a + b).abs());
    round(values, pairs.fold(math::absmax(values), f32::max) / 127.0, 0.0, bytemuck::cast_slice_mut(words), |bits| {
        bits as u8
    })
}

/// Quantised activations, as [run, row].
pub struct QuantizedActivations {
    words: Vec<u32>,
    /// A value is `scale * integer + offset`.
    scales: Vec<[f32; 2]>,
    rows: usize,
}

impl QuantizedActivations {
    /// Quantises each block of rows of `x`, in parallel.
    pub fn blocks(x: &[f32], inputs: usize, blocks: &[Range<usize>], bits: Bits) -> Vec<Self> {
        let block = |rows: &Range<usize>| Self::new(&x[rows.start * inputs..rows.end * inputs], inputs, bits);
        pool().install(|| blocks.par_iter().map(block).collect())
    }

    fn new(x: &[f32], inputs: usize, bits: Bits) -> Self {
        let rows = x.len() / inputs;
        let runs = inputs.div_ceil(bits.run());
        let length = bits.run() / bits.in_word();
        let mut words = vec![0; runs * rows * length];
        let mut scales = vec![[0.0; 2]; runs * rows];
        vectorised(
            #[inline(always)]
            || {
                for (row, values) in x.chunks(inputs).enumerate() {
                    for (run, values) in values.chunks(bits.run()).enumerate() {
                        let words = &mut words[(run * rows + row) * length..][..length];
                        scales[run * rows + row] = if bits == Bits::Sixteen {
                            [round_to_16(values, words), 0.0]
                        } else {
                            let least = math::min(values);
                            let into = bytemuck::cast_slice_mut(words);
                            [round(values, (math::max(values) - least) / 255.0, least, into, |bits| bits as u8), least]
                        };
                    }
                }
            },
        );
        Self { words, scales, rows }
    }
}

/// Weights, as [panel, run, group of 16 columns, word].
pub struct Panels {
    lines: Vec<Line>,
    inputs: usize,
    pub bits: Bits,
}

impl Panels {
    pub fn new(weight: &Weight, bits: Bits) -> Result<Self> {
        let inputs = weight.columns();
        let mut lines = zeroed(weight.rows().div_ceil(PANEL) * bits.panel_lines(inputs));
        lines.par_chunks_mut(bits.panel_lines(inputs)).enumerate().try_for_each(|(panel, lines)| -> Result<()> {
            let rows = weight.gather(panel * PANEL..weight.rows().min((panel + 1) * PANEL))?;
            for (column, row) in rows.chunks(inputs).enumerate() {
                for (values, run) in row.chunks(bits.run()).zip(lines.chunks_mut(bits.panel_lines(bits.run()))) {
                    vectorised(
                        #[inline(always)]
                        || pack_run(values, column, run, bits),
                    );
                }
            }
            Ok(())
        })?;
        Ok(Self { lines, inputs, bits })
    }

    /// Overwrites `sums`, which is [rows, PANEL], with `x` times one panel of the weights.
    pub fn multiply(&self, x: &QuantizedActivations, panel: usize, sums: &mut [f32]) {
        let count = self.bits.panel_lines(self.inputs);
        let length = self.bits.run() / self.bits.in_word();
        let runs = self.lines[panel * count..][..count].chunks(self.bits.panel_lines(self.bits.run()));
        assert_eq!(x.words.len(), runs.len() * x.rows * length);
        sums[..x.rows * PANEL].fill(0.0);
        for ((lines, words), scales) in runs.zip(x.words.chunks(x.rows * length)).zip(x.scales.chunks(x.rows)) {
            let run = Run { lines, words, scales, sums: sums.as_mut_ptr() };
            // SAFETY: `words`, `scales` and `sums` each have all the rows, and `lines` is one whole run.
            unsafe {
                match self.bits {
                    Bits::Sixteen => with_lanes!(L, WIDE => run.add::<L, WIDE, false>()),
                    Bits::Eight => with_lanes!(L, WIDE => run.add::<L, WIDE, true>()),
                }
            }
        }
    }
}

#[inline(always)]
fn pack_run(values: &[f32], column: usize, run: &mut [Line], bits: Bits) {
    let words = &mut [0; Bits::Sixteen.run() / 2][..values.len().div_ceil(bits.in_word())];
    let scale = if bits == Bits::Sixteen { round_to_16(values, words) } else { round_weights_to_8(values, words) };
    let (head, body) = run.split_at_mut(HEAD_LINES);
    let head: &mut [f32] = bytemuck::cast_slice_mut(head);
    head[column] = scale;
    if bits == Bits::Eight {
        let integers: &[i8] = bytemuck::cast_slice(words);
        head[PANEL + column] = scale * integers.iter().map(|&integer| i32::from(integer)).sum::<i32>() as f32;
    }
    let body: &mut [[u32; LANES]] = bytemuck::cast_slice_mut(body);
    for (line, word) in body[column / LANES * words.len()..].iter_mut().zip(&*words) {
        line[column % LANES] = *word;
    }
}

struct Run<'a> {
    lines: &'a [Line],
    words: &'a [u32],
    scales: &'a [[f32; 2]],
    sums: *mut f32,
}

impl Run<'_> {
    #[inline(always)]
    unsafe fn add<L: Lanes, const WIDE: usize, const EIGHT: bool>(&self) {
        for group in (0..GROUPS).step_by(WIDE) {
            // AVX2 has too few registers for six rows and the constant that 8 bits need.
            for (row, height) in tiles(self.scales.len(), if EIGHT && WIDE == 1 { 5 } else { 6 }) {
                // SAFETY: the tile lies inside what `multiply` checked.
                unsafe {
                    match height {
                        1 => self.tile::<L, 1, WIDE, EIGHT>(row, group),
                        2 => self.tile::<L, 2, WIDE, EIGHT>(row, group),
                        3 => self.tile::<L, 3, WIDE, EIGHT>(row, group),
                        4 => self.tile::<L, 4, WIDE, EIGHT>(row, group),
                        5 => self.tile::<L, 5, WIDE, EIGHT>(row, group),
                        _ => self.tile::<L, 6, WIDE, EIGHT>(row, group),
                    }
                }
            }
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn tile<L: Lanes, const HIGH: usize, const WIDE: usize, const EIGHT: bool>(&self, row: usize, group: usize) {
        let bits = if EIGHT { Bits::Eight } else { Bits::Sixteen };
        let stride = bits.run() / bits.in_word();
        let depth = (self.lines.len() - HEAD_LINES) / GROUPS;
        // SAFETY: the tile lies inside what `multiply` checked. Integers are held in the same vector type as floats.
        unsafe {
            let lines = self.lines.as_ptr();
            let input = self.words.as_ptr().add(row * stride).cast::<f32>();
            let mut totals = [[L::splat(0.0); WIDE]; HIGH];
            for word in 0..depth {
                let mut weights = [L::splat(0.0); WIDE];
                for v in 0..WIDE {
                    let line = lines.add(HEAD_LINES + (group + v) * depth + word);
                    weights[v] = L::load(line.cast());
                    if HIGH < 5 {
                        L::prefetch(line.wrapping_add(self.lines.len()).cast());
                    }
                }
                for r in 0..HIGH {
                    let value = L::splat(*input.add(r * stride + word));
                    for v in 0..WIDE {
                        let total = totals[r][v];
                        totals[r][v] =
                            if EIGHT { total.dot_u8_i8(value, weights[v]) } else { total.dot_i16(value, weights[v]) };
                    }
                }
            }
            for v in 0..WIDE {
                let scale = L::load(lines.add(group + v).cast());
                let weight_sum = L::load(lines.add(GROUPS + group + v).cast());
                for r in 0..HIGH {
                    let sum = self.sums.add((row + r) * PANEL + (group + v) * LANES);
                    let own = self.scales.get_unchecked(row + r);
                    let before = if EIGHT { weight_sum.mul_add(L::splat(own[1]), L::load(sum)) } else { L::load(sum) };
                    totals[r][v].to_floats().mul(scale).mul_add(L::splat(own[0]), before).store(sum);
                }
            }
        }
    }
}
