//! Memory for weights.

use super::microkernel::Line;

/// Allocates zeroed memory, on huge pages where the system grants them, because each decode step reads all the weights.
pub fn zeroed(count: usize) -> Vec<Line> {
    let mut lines = Vec::<Line>::with_capacity(count);
    #[cfg(target_os = "linux")]
    {
        let start = lines.as_ptr() as usize;
        let page = 4096;
        // SAFETY: this advice changes no content, and is only ignored if the range is wrong.
        unsafe { libc::madvise((start / page * page) as *mut _, count * size_of::<Line>(), libc::MADV_HUGEPAGE) };
    }
    lines.resize(count, bytemuck::Zeroable::zeroed());
    lines
}
