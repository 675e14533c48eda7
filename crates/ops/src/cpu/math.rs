//! Scalar functions without branches or library calls, so that loops over them vectorise.

use super::simd::{LANES, Lanes, fma};
use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

/// Within 2e-7 of eˣ, relatively. It gives exactly 0 far below zero, so that no denormal slows the matmul that follows.
/// NaN stays NaN.
#[inline(always)]
pub fn exp<L: Lanes>(x: f32) -> f32 {
    // Adding 1.5 × 2²³ to a small float leaves its nearest integer in the low bits of the mantissa.
    const ROUND: f32 = 12_582_912.0;
    let bounded = x.clamp(-60.0, 88.0);
    let shifted = fma::<L>(bounded, LOG2_E, ROUND);
    let power = shifted - ROUND;
    // ln 2 in two parts; the first multiplies exactly.
    let rest = fma::<L>(power, 2.121_944_4e-4, fma::<L>(power, -0.693_359_4, bounded));
    let mut series = 1.0 / 720.0;
    for term in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = fma::<L>(series, rest, term);
    }
    let value = series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -60.0 { 0.0 } else { value }
}

/// The exact GELU, with erf from Abramowitz and Stegun 7.1.26 (error under 1.5e-7).
#[inline(always)]
pub fn gelu<L: Lanes>(x: f32) -> f32 {
    let z = x.abs() * FRAC_1_SQRT_2;
    let t = 1.0 / fma::<L>(z, 0.327_591_1, 1.0);
    let mut series = 1.061_405_4;
    for term in [-1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
        series = fma::<L>(series, t, term);
    }
    let tail = 0.5 * series * t * exp::<L>(-z * z);
    x * if x < 0.0 { tail } else { 1.0 - tail }
}

/// Combines `term(a[i], b[i])` over all `i`, in independent lanes.
#[inline(always)]
fn reduce(a: &[f32], b: &[f32], start: f32, term: impl Fn(f32, f32) -> f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let (a, a_rest) = a.as_chunks::<LANES>();
    let (b, b_rest) = b.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for (a, b) in a.iter().zip(b) {
        for i in 0..LANES {
            lanes[i] = join(lanes[i], term(a[i], b[i]));
        }
    }
    // `black_box` stops the optimiser from narrowing the vectors of the loop above to suit this final reduction.
    let lanes = std::hint::black_box(lanes);
    let quarter: [f32; 4] =
        std::array::from_fn(|i| join(join(lanes[i], lanes[i + 4]), join(lanes[i + 8], lanes[i + 12])));
    let mut total = join(join(quarter[0], quarter[2]), join(quarter[1], quarter[3]));
    for (a, b) in a_rest.iter().zip(b_rest) {
        total = join(total, term(*a, *b));
    }
    total
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    reduce(a, b, 0.0, |a, b| a * b, |a, b| a + b)
}

#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    reduce(values, values, 0.0, |a, _| a, |a, b| a + b)
}

#[inline(always)]
pub fn max(values: &[f32]) -> f32 {
    reduce(values, values, f32::NEG_INFINITY, |a, _| a, |a, b| if a > b { a } else { b })
}

#[inline(always)]
pub fn min(values: &[f32]) -> f32 {
    reduce(values, values, f32::INFINITY, |a, _| a, |a, b| if a < b { a } else { b })
}

/// The largest magnitude.
#[inline(always)]
pub fn absmax(values: &[f32]) -> f32 {
    reduce(values, values, 0.0, |a, _| a.abs(), |a, b| if a > b { a } else { b })
}
