//! The host's threads.

/// Gives the calling thread the lowest priority, which cannot be undone. A milder one is not enough: the CPU's matmul
/// workers yield between operations, and threads at nice 10 then take most of the cores from them.
pub fn lower_thread_priority() {
    // SAFETY: `nice` takes no pointer. On Linux it changes the calling thread alone.
    unsafe { libc::nice(19) };
}
