//! Products in 16-bit fixed point, of which AVX2 does twice as many a cycle as in f32.
//!
//! Each run of a row is scaled by its length rather than its peak. A dot product is at most the product of the two
//! lengths, so no sum can overflow 32 bits, and a value keeps about 12 bits whatever outliers the row has.

use super::{
    math, pool,
    product::{Line, PANEL},
    simd::{Isa, LANES, isa, vectorised},
};
use crate::Weight;
use candle_core::Result;
use rayon::prelude::*;
use std::ops::Range;

/// Values that share a scale.
const RUN: usize = 512;
/// Its square, with the rounding of a whole run, stays under 2³¹.
const LENGTH: f32 = 46_000.0;
const TILE_ROWS: usize = 6;

/// AVX-512 is as fast in f32.
pub fn is_faster() -> bool {
    match isa() {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 => true,
        _ => false,
    }
}

pub fn footprint(outputs: usize, inputs: usize) -> usize {
    outputs.next_multiple_of(PANEL) * (2 * inputs.next_multiple_of(2) + 4 * inputs.div_ceil(RUN))
}

/// Writes the run as integers, and gives what one of them is worth. NaN makes that NaN.
#[inline(always)]
fn round(values: &[f32], into: &mut [i16]) -> f32 {
    // Adding this leaves a small number's nearest integer in the low bits.
    const ROUND: f32 = 12_582_912.0;
    let (length, peak) = (math::dot(values, values).sqrt(), math::peak(values));
    let scale = if peak / 32_767.0 > length / LENGTH { peak / 32_767.0 } else { length / LENGTH };
    let factor = if scale > 1e-18 { scale.recip() } else { 0.0 };
    for (into, value) in into.iter_mut().zip(values) {
        *into = (value * factor + ROUND).to_bits() as i16;
    }
    scale
}

/// Activations, as [rows, inputs].
pub struct Rounded {
    values: Vec<i16>,
    scales: Vec<f32>,
    stride: usize,
}

impl Rounded {
    pub fn new(x: &[f32], inputs: usize) -> Self {
        let (rows, stride, runs) = (x.len() / inputs, inputs.next_multiple_of(2), inputs.div_ceil(RUN));
        let (mut values, mut scales) = (vec![0; rows * stride], vec![0.0; rows * runs]);
        pool().install(|| {
            let rows = x.par_chunks(inputs).zip(values.par_chunks_mut(stride)).zip(scales.par_chunks_mut(runs));
            rows.with_min_len(16).for_each(|((row, values), scales)| {
                vectorised(
                    #[inline(always)]
                    || {
                        for ((run, into), scale) in row.chunks(RUN).zip(values.chunks_mut(RUN)).zip(scales) {
                            *scale = round(run, into);
                        }
                    },
                )
            })
        });
        Self { values, scales, stride }
    }
}

/// Weights, as [panel, group of 16 columns, pair of depths]. A line holds such a pair for each of its columns.
pub struct Panels {
    lines: Vec<Line>,
    /// [panel, run, column]
    scales: Vec<f32>,
    pairs: usize,
}

impl Panels {
    pub fn new(weight: &Weight) -> Result<Self> {
        let (panels, inputs) = (weight.rows().div_ceil(PANEL), weight.columns());
        let (pairs, runs) = (inputs.div_ceil(2), inputs.div_ceil(RUN));
        let (mut lines, mut scales) =
            (bytemuck::zeroed_vec::<Line>(panels * PANEL / LANES * pairs), vec![0.0; panels * runs * PANEL]);
        let parts = lines.par_chunks_mut(PANEL / LANES * pairs).zip(scales.par_chunks_mut(runs * PANEL));
        parts.enumerate().try_for_each(|(panel, (lines, scales))| -> Result<()> {
            let rows = weight.gather(panel * PANEL..weight.rows().min((panel + 1) * PANEL))?;
            let (lines, mut rounded): (&mut [[[i16; 2]; LANES]], _) =
                (bytemuck::cast_slice_mut(lines), vec![0; 2 * pairs]);
            for (column, row) in rows.chunks(inputs).enumerate() {
                for (run, (values, into)) in row.chunks(RUN).zip(rounded.chunks_mut(RUN)).enumerate() {
                    scales[run * PANEL + column] = vectorised(
                        #[inline(always)]
                        || round(values, into),
                    );
                }
                for (line, pair) in lines[column / LANES * pairs..].iter_mut().zip(rounded.as_chunks().0) {
                    line[column % LANES] = *pair;
                }
            }
            Ok(())
        })?;
        Ok(Self { lines, scales, pairs })
    }

    /// `sums`, as [rows, PANEL], becomes these rows of `x` times one panel.
    pub fn multiply(&self, x: &Rounded, rows: Range<usize>, panel: usize, sums: &mut [f32]) {
        assert!(x.stride == 2 * self.pairs && is_faster());
        let (runs, sums) = (x.stride.div_ceil(RUN), &mut sums[..rows.len() * PANEL]);
        sums.fill(0.0);
        for (run, group) in (0..PANEL / LANES).flat_map(|group| (0..runs).map(move |run| (run, group))) {
            let pairs = run * RUN / 2..self.pairs.min((run + 1) * RUN / 2);
            let lines = &self.lines[(panel * PANEL / LANES + group) * self.pairs..][pairs];
            let scales = &self.scales[(panel * runs + run) * PANEL + group * LANES..][..LANES];
            let mut row = rows.start;
            for tiles_left in (1..=rows.len().div_ceil(TILE_ROWS)).rev() {
                let height = (rows.end - row).div_ceil(tiles_left);
                let tile = Tile {
                    inputs: &x.values[row * x.stride + run * RUN..][..(height - 1) * x.stride + 2 * lines.len()],
                    stride: x.stride,
                    input_scales: std::array::from_fn(|r| x.scales[(row + r.min(height - 1)) * runs + run]),
                    lines,
                    scales,
                };
                tile.add_to(&mut sums[(row - rows.start) * PANEL + group * LANES..], height);
                row += height;
            }
        }
    }
}

#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
struct Tile<'a> {
    inputs: &'a [i16],
    stride: usize,
    input_scales: [f32; TILE_ROWS],
    lines: &'a [Line],
    scales: &'a [f32],
}

impl Tile<'_> {
    #[cfg(not(target_arch = "x86_64"))]
    fn add_to(&self, _: &mut [f32], _: usize) {
        unreachable!("fixed point is chosen only with AVX2")
    }

    #[cfg(target_arch = "x86_64")]
    fn add_to(&self, sums: &mut [f32], height: usize) {
        // SAFETY: `multiply` has checked for AVX2, and has cut `inputs` to this height and these lines.
        unsafe {
            match height {
                1 => self.run::<1>(sums),
                2 => self.run::<2>(sums),
                3 => self.run::<3>(sums),
                4 => self.run::<4>(sums),
                5 => self.run::<5>(sums),
                _ => self.run::<TILE_ROWS>(sums),
            }
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma")]
    unsafe fn run<const HIGH: usize>(&self, sums: &mut [f32]) {
        use std::arch::x86_64::*;
        let mut totals = [[_mm256_setzero_si256(); 2]; HIGH];
        for (pair, line) in self.lines.iter().enumerate() {
            let weights: [__m256i; 2] = bytemuck::cast(*line);
            for (row, totals) in totals.iter_mut().enumerate() {
                // SAFETY: the caller's promise.
                let input =
                    unsafe { self.inputs.as_ptr().add(row * self.stride + 2 * pair).cast::<i32>().read_unaligned() };
                for (total, weights) in totals.iter_mut().zip(weights) {
                    *total = _mm256_add_epi32(*total, _mm256_madd_epi16(_mm256_set1_epi32(input), weights));
                }
            }
        }
        for (row, totals) in totals.into_iter().enumerate() {
            let totals: [i32; LANES] = bytemuck::cast(totals);
            for ((sum, total), scale) in sums[row * PANEL..][..LANES].iter_mut().zip(totals).zip(&self.scales[..LANES])
            {
                *sum += total as f32 * (scale * self.input_scales[row]);
            }
        }
    }
}
