//! Launches the kernel of `kernels/bandwidth.cuh`.

use super::{Argument::Pointer, Gpu};
use candle_core::{DType::U8, Result};
use std::time::Instant;

const THREADS: u32 = 256;
/// A thread reads 8 vectors of 16 bytes.
const BLOCK_BYTES: usize = THREADS as usize * 8 * 16;
/// Far more than any card's L2 cache.
const BYTES: usize = 512 << 20;
const RUNS: usize = 5;

impl Gpu {
    /// The bytes a second that a kernel reads from the card's memory, in the fastest of a few runs.
    pub fn read_bandwidth(&self) -> Result<f64> {
        let buffer = self.zeros(BYTES, U8)?;
        let mut fastest_s = f64::INFINITY;
        for _ in 0..RUNS {
            self.synchronize()?;
            let start = Instant::now();
            // SAFETY: the blocks divide the buffer among them.
            unsafe { self.launch("read_buffer", [BYTES / BLOCK_BYTES, 1, 1], THREADS, &[Pointer(&buffer, U8)]) }?;
            self.synchronize()?;
            fastest_s = fastest_s.min(start.elapsed().as_secs_f64());
        }
        Ok(BYTES as f64 / fastest_s)
    }
}
