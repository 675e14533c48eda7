//! A buffer on the device with a page-locked copy on the host. Both are allocated once.

use super::{Gpu, graph::refuse_in_capture};
use candle_core::{DType, Result, Tensor};
use std::sync::Arc;

pub(super) struct PinnedBuffer {
    pub on_device: Tensor,
    on_host: *mut u32,
    gpu: Arc<Gpu>,
}

// SAFETY: the buffer owns its host memory, which is reached only through `&mut self`.
unsafe impl Send for PinnedBuffer {}

impl PinnedBuffer {
    pub fn new(words: usize, gpu: &Arc<Gpu>) -> Result<Self> {
        let on_device = gpu.zeros(words, DType::U32)?;
        let on_host = gpu.runtime.allocate_pinned(words * size_of::<u32>())?.cast::<u32>();
        // SAFETY: the memory was just allocated with this size.
        unsafe { on_host.write_bytes(0, words) };
        Ok(Self { on_device, on_host, gpu: gpu.clone() })
    }

    pub fn host(&mut self) -> &mut [u32] {
        // SAFETY: the memory is ours and initialised.
        unsafe { std::slice::from_raw_parts_mut(self.on_host, self.on_device.elem_count()) }
    }

    /// Starts to copy the first words to the device.
    ///
    /// # Safety
    /// The host's copy must not change until the stream has been waited for.
    pub unsafe fn upload(&mut self, words: usize) -> Result<()> {
        refuse_in_capture("a copy")?;
        let gpu = self.gpu.clone();
        let to = gpu.runtime.address(&self.on_device)?;
        // SAFETY: both sides have the same length, and the rest is the caller's promise.
        unsafe { gpu.runtime.upload(to, &self.host()[..words]) }
    }

    /// The first words, once all that was launched has finished.
    pub fn download(&mut self, words: usize) -> Result<&[u32]> {
        refuse_in_capture("a copy")?;
        let gpu = self.gpu.clone();
        let from = gpu.runtime.address(&self.on_device)?;
        let to = &mut self.host()[..words];
        if words > 0 {
            gpu.counts().bytes_to_host += size_of_val(to);
            // SAFETY: both sides have the same length, and the wait follows.
            unsafe { gpu.runtime.download(to, from) }?;
        }
        gpu.synchronize()?;
        Ok(to)
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        // A step that failed may have left a copy under way.
        self.gpu.synchronize().ok();
        // SAFETY: the memory is ours, and no copy uses it any more.
        unsafe { self.gpu.runtime.free_pinned(self.on_host.cast()) }
    }
}
