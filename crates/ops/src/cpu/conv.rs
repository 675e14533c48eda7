//! The two halves of a depthwise separable convolution, on one row of an image and one thread.
//!
//! A row is `[width, channels]`. Rows fit the cache, so a small network that streams them never holds a large image.

use super::simd::{LANES, Lanes, with_lanes};

/// Pixels in a tile. Their sums fill 12 of AVX2's 16 registers.
const TILE: usize = 6;
const TAPS: usize = 9;

type Block = [f32; LANES];

/// A 1 by 1 convolution. Its outputs are padded with zeros to a multiple of 16.
pub struct Pointwise {
    inputs: usize,
    /// `[blocks of outputs, inputs]`
    weights: Vec<Block>,
    bias: Vec<Block>,
}

/// A 3 by 3 convolution of each channel by itself, with a border of zeros. Its channels are padded likewise.
pub struct Depthwise {
    /// `[blocks of channels, taps]`
    weights: Vec<Block>,
    bias: Vec<Block>,
}

/// From `[outputs, depth]` to `[blocks of outputs, depth]`.
fn pack(weights: &[f32], depth: usize) -> Vec<Block> {
    let mut blocks = vec![[0.0; LANES]; (weights.len() / depth).div_ceil(LANES) * depth];
    for (output, row) in weights.chunks(depth).enumerate() {
        for (index, &weight) in row.iter().enumerate() {
            blocks[output / LANES * depth + index][output % LANES] = weight;
        }
    }
    blocks
}

#[inline(always)]
fn load<L: Lanes>(block: &Block) -> L {
    // SAFETY: a block has 16 elements, and `with_lanes` names only an instruction set that is present.
    unsafe { L::load(block.as_ptr()) }
}

impl Pointwise {
    /// `weights` is `[outputs, inputs]`.
    pub fn new(weights: &[f32], bias: &[f32]) -> Self {
        let inputs = weights.len() / bias.len();
        Self { inputs, weights: pack(weights, inputs), bias: pack(bias, 1) }
    }

    pub fn apply(&self, row: &[f32]) -> Vec<f32> {
        let mut output = vec![[0.0; LANES]; row.len() / self.inputs * self.bias.len()];
        for (pixels, output) in row.chunks(TILE * self.inputs).zip(output.chunks_mut(TILE * self.bias.len())) {
            // SAFETY: the macro names only an instruction set that is present.
            unsafe { with_lanes!(L, _ACCUMULATORS => self.tile::<L>(pixels, output)) }
        }
        output.into_flattened()
    }

    #[inline(always)]
    fn tile<L: Lanes>(&self, pixels: &[f32], output: &mut [Block]) {
        // A short tile repeats its first pixel.
        let mut inputs = [&pixels[..self.inputs]; TILE];
        for (slot, pixel) in inputs.iter_mut().zip(pixels.chunks_exact(self.inputs)) {
            *slot = pixel;
        }
        for (block, (weights, bias)) in self.weights.chunks_exact(self.inputs).zip(&self.bias).enumerate() {
            let mut sums = [load::<L>(bias); TILE];
            for (index, weights) in weights.iter().enumerate() {
                let weights = load::<L>(weights);
                for (sum, pixel) in sums.iter_mut().zip(&inputs) {
                    // SAFETY: the instruction set is present.
                    *sum = unsafe { L::splat(pixel[index]).mul_add(weights, *sum) };
                }
            }
            for (sum, pixel) in sums.into_iter().zip(output.chunks_exact_mut(self.bias.len())) {
                // SAFETY: a block has 16 elements.
                unsafe { sum.store(pixel[block].as_mut_ptr()) }
            }
        }
    }
}

impl Depthwise {
    /// `weights` is `[channels, 3, 3]`.
    pub fn new(weights: &[f32], bias: &[f32]) -> Self {
        Self { weights: pack(weights, TAPS), bias: pack(bias, 1) }
    }

    /// The middle row's result, which is at least `floor`. A row outside the image is empty.
    pub fn apply(&self, rows: [&[f32]; 3], floor: f32) -> Vec<f32> {
        let rows = rows.map(|row| row.as_chunks::<LANES>().0);
        let mut output = vec![[0.0; LANES]; rows[1].len()];
        // SAFETY: the macro names only an instruction set that is present.
        unsafe { with_lanes!(L, _ACCUMULATORS => self.fill::<L>(rows, floor, &mut output)) }
        output.into_flattened()
    }

    #[inline(always)]
    fn fill<L: Lanes>(&self, rows: [&[Block]; 3], floor: f32, output: &mut [Block]) {
        let blocks = self.bias.len();
        for (block, (weights, bias)) in self.weights.as_chunks::<TAPS>().0.iter().zip(&self.bias).enumerate() {
            for at in (block..output.len()).step_by(blocks) {
                let mut sum = load::<L>(bias);
                for (row, weights) in rows.iter().zip(weights.as_chunks::<3>().0) {
                    for (column, weights) in [at.wrapping_sub(blocks), at, at + blocks].into_iter().zip(weights) {
                        if let Some(input) = row.get(column) {
                            // SAFETY: the instruction set is present.
                            sum = unsafe { load::<L>(input).mul_add(load(weights), sum) };
                        }
                    }
                }
                // SAFETY: a block has 16 elements.
                unsafe { sum.store(output[at].as_mut_ptr()) }
            }
        }
        for value in output.as_flattened_mut() {
            *value = if *value < floor { floor } else { *value };
        }
    }
}
