//! The CPU back end: f32 activations, packed weights, and an instruction set chosen at run time.

mod attention;
pub(crate) mod conv;
pub(crate) mod fixed;
mod kv;
mod linear;
mod lora;
mod math;
mod memory;
mod microkernel;
mod packing;
mod rows;
mod simd;

pub(crate) use attention::attention;
pub(crate) use kv::{Kv, append, quantize};
pub(crate) use linear::Linear;
pub(crate) use lora::lora;
pub(crate) use packing::packed_bytes;
pub(crate) use rows::{hadamard, norm, rope, round_to_int8, swiglu};
pub(crate) use simd::has_only_avx2;

use candle_core::{Result, Storage, Tensor, bail};
use rayon::{ThreadPool, ThreadPoolBuilder};
use std::{ops::Deref, sync::LazyLock};

/// The kernels have their own thread pool, so that tokenising and other preparation never queue ahead of a step.
pub(crate) fn pool() -> &'static ThreadPool {
    static POOL: LazyLock<ThreadPool> = LazyLock::new(|| {
        ThreadPoolBuilder::new().thread_name(|i| format!("vivad-cpu-{i}")).build().expect("threads can be started")
    });
    &POOL
}

pub(crate) fn name() -> String {
    format!("cpu ({}, {} threads)", simd::isa().name(), pool().current_num_threads())
}

/// A tensor's f32 storage from its first element on, borrowed in place.
pub(crate) struct Values<'a> {
    values: *const [f32],
    _lock: Box<dyn Deref<Target = Storage> + 'a>,
}

// SAFETY: shared access reads only `values`, never the lock's guard.
unsafe impl Sync for Values<'_> {}

impl<'a> Values<'a> {
    pub fn of(tensor: &'a Tensor) -> Result<Self> {
        let (lock, layout) = tensor.storage_and_layout();
        let Storage::Cpu(storage) = &*lock else { bail!("a CPU operation was given a tensor on another device") };
        Ok(Self { values: &storage.as_slice::<f32>()?[layout.start_offset()..], _lock: Box::new(lock) })
    }
}

impl Deref for Values<'_> {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        // SAFETY: the read lock keeps the storage alive and unchanged.
        unsafe { &*self.values }
    }
}

/// A matrix that several threads fill, each its own part.
struct Output {
    values: Vec<f32>,
    start: *mut f32,
    rows: usize,
    width: usize,
}

// SAFETY: the only shared access is `part`, whose callers keep their parts apart.
unsafe impl Sync for Output {}

impl Output {
    fn new(rows: usize, width: usize) -> Self {
        let mut values = Vec::with_capacity(rows * width);
        Self { start: values.as_mut_ptr(), values, rows, width }
    }

    /// # Safety
    /// No other thread may write the same elements.
    #[inline(always)]
    unsafe fn part(&self, row: usize, column: usize, values: &[f32]) {
        assert!(row < self.rows && column + values.len() <= self.width);
        // SAFETY: inside the allocation, as just checked.
        unsafe { self.start.add(row * self.width + column).copy_from_nonoverlapping(values.as_ptr(), values.len()) }
    }

    /// # Safety
    /// Every element must have been written.
    unsafe fn finish(mut self) -> Result<Tensor> {
        // SAFETY: the caller's promise.
        unsafe { self.values.set_len(self.rows * self.width) };
        Tensor::from_vec(self.values, (self.rows, self.width), &candle_core::Device::Cpu)
    }
}
