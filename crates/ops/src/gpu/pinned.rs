//! Page-locked host memory, and a device buffer with a page-locked mirror on the host. Both are allocated once.

use super::{Gpu, graph::refuse_in_capture};
use candle_core::{DType, Result, Tensor};
use std::sync::Arc;

pub(super) struct PinnedMemory {
    start: *mut u32,
    words: usize,
    gpu: Arc<Gpu>,
}

// SAFETY: it owns its memory, which is reached only through `&mut self`.
unsafe impl Send for PinnedMemory {}

impl PinnedMemory {
    pub fn new(words: usize, gpu: &Arc<Gpu>) -> Result<Self> {
        let start = gpu.runtime.allocate_pinned(words * size_of::<u32>())?.cast::<u32>();
        // SAFETY: the memory was just allocated with this size.
        unsafe { start.write_bytes(0, words) };
        Ok(Self { start, words, gpu: gpu.clone() })
    }

    pub fn words(&mut self) -> &mut [u32] {
        // SAFETY: the memory is ours and initialised.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.words) }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(self.words())
    }

    /// Downloads `count` bytes from the device, after all work on the stream has finished.
    ///
    /// # Safety
    /// `from` must point to at least `count` bytes of device memory.
    pub unsafe fn download(&mut self, from: u64, count: usize) -> Result<&[u8]> {
        refuse_in_capture("a copy")?;
        let gpu = self.gpu.clone();
        let to = &mut self.bytes()[..count];
        gpu.counts().bytes_to_host += count;
        // SAFETY: the caller's promise, and the wait follows.
        let copied = if count > 0 { unsafe { gpu.runtime.download(to, from) } } else { Ok(()) };
        gpu.synchronize().and(copied)?;
        Ok(to)
    }
}

impl Drop for PinnedMemory {
    fn drop(&mut self) {
        // A step that failed may have left a copy under way.
        self.gpu.synchronize().ok();
        // SAFETY: the memory is ours, and no copy uses it any more.
        unsafe { self.gpu.runtime.free_pinned(self.start.cast()) }
    }
}

pub(super) struct PinnedBuffer {
    // This field is dropped first, and its drop waits for any copy in flight.
    on_host: PinnedMemory,
    pub on_device: Tensor,
}

impl PinnedBuffer {
    pub fn new(words: usize, gpu: &Arc<Gpu>) -> Result<Self> {
        Ok(Self { on_device: gpu.zeros(words, DType::U32)?, on_host: PinnedMemory::new(words, gpu)? })
    }

    pub fn host(&mut self) -> &mut [u32] {
        self.on_host.words()
    }

    /// Starts an asynchronous copy of the first `words` words to the device.
    ///
    /// # Safety
    /// The host's copy must not change until the stream has been synchronised.
    pub unsafe fn upload(&mut self, words: usize) -> Result<()> {
        refuse_in_capture("a copy")?;
        let gpu = self.on_host.gpu.clone();
        let to = gpu.runtime.address(&self.on_device)?;
        // SAFETY: both sides have the same length, and the rest is the caller's promise.
        unsafe { gpu.runtime.upload(to, bytemuck::cast_slice(&self.host()[..words])) }
    }

    /// Downloads the first `words` words, after all work on the stream has finished.
    pub fn download(&mut self, words: usize) -> Result<&[u32]> {
        let from = self.on_host.gpu.runtime.address(&self.on_device)?;
        // SAFETY: both sides have the same length.
        unsafe { self.on_host.download(from, words * size_of::<u32>()) }.map(bytemuck::cast_slice)
    }
}
