//! The microkernel of the CPU's floating-point matmuls: a few rows times a panel of 64 columns.

use super::simd::{LANES, Lanes, with_lanes};

/// Columns in a panel. Its values are stored depth first: 64 for depth 0, 64 for depth 1, and so on.
pub const PANEL: usize = 64;
const TILE_ROWS: usize = 6;
const AHEAD_BYTES: usize = 4096;

/// A cache line, so that panels are aligned for the widest loads.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Line([f32; LANES]);

// SAFETY: sixteen floats with no padding; every bit pattern is valid.
unsafe impl bytemuck::Zeroable for Line {}
// SAFETY: a `Line` is sixteen floats with no padding, and every bit pattern is valid.
unsafe impl bytemuck::Pod for Line {}

/// How a panel stores its values: in groups of depths that share their scales.
pub trait Format {
    const DEPTH: usize;
    const BYTES: usize;
    /// Sixteen columns from `column` on, at `depth` within the group at `group`.
    unsafe fn load<L: Lanes>(group: *const u8, depth: usize, column: usize) -> L;
}

pub struct F32;
pub struct F16;
pub struct Bf16;
/// 64 f32 scales, then a signed byte a value.
pub struct Int8<const DEPTH: usize>;
/// 64 f32 scales, 64 f32 offsets, then one byte for each two depths.
pub struct Int4;

macro_rules! format {
    ($type:ty, $depth:expr, $column_bytes:expr, |$group:ident, $at:pat_param, $column:ident| $load:expr) => {
        impl Format for $type {
            const DEPTH: usize = $depth;
            const BYTES: usize = $column_bytes * PANEL;

            #[inline(always)]
            unsafe fn load<L: Lanes>($group: *const u8, $at: usize, $column: usize) -> L {
                // SAFETY: callers pass a whole group, and a depth and a column inside it.
                unsafe { $load }
            }
        }
    };
}

format!(F32, 1, 4, |group, _, column| L::load(group.cast::<f32>().add(column)));
format!(F16, 1, 2, |group, _, column| L::load_f16(group.cast::<u16>().add(column)));
format!(Bf16, 1, 2, |group, _, column| L::load_bf16(group.cast::<u16>().add(column)));
format!(Int8<16>, 16, 4 + 16, |group, depth, column| Int8::<32>::load(group, depth, column));
format!(Int8<32>, 32, 4 + 32, |group, depth, column| {
    L::load_i8(group.add((4 + depth) * PANEL + column).cast()).mul(F32::load(group, 0, column))
});
format!(Int4, 32, 8 + 16, |group, depth, column| {
    L::load_nibbles(group.add((8 + depth / 2) * PANEL + column), depth % 2 == 1)
        .mul_add(F32::load(group, 0, column), F32::load(group, 0, PANEL + column))
});

/// A matrix whose rows are `stride` apart.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub values: &'a [f32],
    pub stride: usize,
    pub count: usize,
}

/// `sums[row * stride..][..PANEL] += rows[row] · panel`, or `=` if `fresh`. Each sum is taken in order of
/// depth, so that a row's result does not depend on the rows that it is batched with.
pub fn multiply<F: Format>(rows: Rows, panel: &[u8], sums: &mut [f32], stride: usize, fresh: bool) {
    let groups = panel.len() / F::BYTES;
    assert!(rows.values.len() >= (rows.count - 1) * rows.stride + groups * F::DEPTH);
    assert!(sums.len() >= (rows.count - 1) * stride + PANEL && panel.as_ptr().cast::<f32>().is_aligned());
    let job = Job { rows, panel: panel.as_ptr(), groups, sums: sums.as_mut_ptr(), stride, fresh };
    // SAFETY: the bounds are checked above, and `with_lanes!` selects only an instruction set that the processor has.
    unsafe { with_lanes!(L, WIDE => job.run::<L, F, WIDE>()) }
}

/// The first row and the height of each tile. Their heights are as even as they can be.
#[inline(always)]
pub fn tiles(rows: usize, most: usize) -> impl Iterator<Item = (usize, usize)> {
    let count = rows.div_ceil(most);
    let height = rows / count;
    let taller = rows % count;
    (0..count).map(move |tile| (tile * height + tile.min(taller), height + usize::from(tile < taller)))
}

/// Dequantises a panel to [`F32`], which is worth the cost when many rows will read it.
pub fn expand<F: Format>(panel: &[u8], into: &mut [f32]) {
    #[inline(always)]
    unsafe fn run<L: Lanes, F: Format>(panel: &[u8], into: &mut [f32]) {
        for (group, into) in panel.chunks_exact(F::BYTES).zip(into.chunks_exact_mut(F::DEPTH * PANEL)) {
            for (i, into) in into.chunks_exact_mut(LANES).enumerate() {
                L::prefetch(group.as_ptr().wrapping_add(AHEAD_BYTES + i * LANES * F::BYTES / (F::DEPTH * PANEL)));
                // SAFETY: both chunks are whole.
                unsafe { F::load::<L>(group.as_ptr(), i * LANES / PANEL, i * LANES % PANEL).store(into.as_mut_ptr()) }
            }
        }
    }
    // SAFETY: `with_lanes!` selects only an instruction set that the processor has.
    unsafe { with_lanes!(L, WIDE => run::<L, F>(panel, into)) }
}

struct Job<'a> {
    rows: Rows<'a>,
    panel: *const u8,
    groups: usize,
    sums: *mut f32,
    stride: usize,
    fresh: bool,
}

impl Job<'_> {
    /// Computes `WIDE` vectors of columns at a time, which is as many accumulators as the registers hold.
    #[inline(always)]
    unsafe fn run<L: Lanes, F: Format, const WIDE: usize>(&self) {
        for (row, height) in tiles(self.rows.count, TILE_ROWS) {
            for column in (0..PANEL).step_by(WIDE * LANES) {
                // SAFETY: the tile lies inside what `multiply` checked.
                unsafe {
                    match height {
                        1 => self.tile::<L, F, 1, WIDE>(row, column),
                        2 => self.tile::<L, F, 2, WIDE>(row, column),
                        3 => self.tile::<L, F, 3, WIDE>(row, column),
                        4 => self.tile::<L, F, 4, WIDE>(row, column),
                        5 => self.tile::<L, F, 5, WIDE>(row, column),
                        _ => self.tile::<L, F, TILE_ROWS, WIDE>(row, column),
                    }
                }
            }
        }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn tile<L: Lanes, F: Format, const HIGH: usize, const WIDE: usize>(&self, row: usize, column: usize) {
        // SAFETY: the tile lies inside what `multiply` checked.
        unsafe {
            let input = self.rows.values.as_ptr().add(row * self.rows.stride);
            let output = self.sums.add(row * self.stride + column);
            let mut sums = [[L::splat(0.0); WIDE]; HIGH];
            if !self.fresh {
                for r in 0..HIGH {
                    for v in 0..WIDE {
                        sums[r][v] = L::load(output.add(r * self.stride + v * LANES));
                    }
                }
            }
            for group in 0..self.groups {
                let stored = self.panel.add(group * F::BYTES);
                for depth in 0..F::DEPTH {
                    // With few rows the loop is memory-bound, so it prefetches the weights.
                    for line in 0..if HIGH < 5 { (F::BYTES / F::DEPTH).div_ceil(size_of::<Line>()) } else { 0 } {
                        L::prefetch(
                            stored.wrapping_add(AHEAD_BYTES + depth * F::BYTES / F::DEPTH + line * size_of::<Line>()),
                        );
                    }
                    let mut weights = [L::splat(0.0); WIDE];
                    for v in 0..WIDE {
                        weights[v] = F::load(stored, depth, column + v * LANES);
                    }
                    for r in 0..HIGH {
                        let value = L::splat(*input.add(r * self.rows.stride + group * F::DEPTH + depth));
                        for v in 0..WIDE {
                            sums[r][v] = value.mul_add(weights[v], sums[r][v]);
                        }
                    }
                }
            }
            for r in 0..HIGH {
                for v in 0..WIDE {
                    sums[r][v].store(output.add(r * self.stride + v * LANES));
                }
            }
        }
    }
}
