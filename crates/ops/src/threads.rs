//! The host's threads.

/// The calling thread then gets about a tenth of a core that an ordinary thread wants too. This cannot be undone.
pub fn lower_thread_priority() {
    // SAFETY: `nice` takes no pointer. On Linux it changes the calling thread alone.
    unsafe { libc::nice(10) };
}
