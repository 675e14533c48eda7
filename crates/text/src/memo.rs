//! Work on a request that is kept for the request's next form.
//!
//! A live reply is checked when it arrives, prefilled as its answer grows, and generated when the answer ends. Most of
//! its sources, schemas and prompt are the same each time.

use crate::{kept::Kept, source::Source};
use std::sync::Arc;

/// Clones share what is kept. The default keeps nothing.
#[derive(Clone, Default)]
pub struct Memo {
    pub(crate) sources: Kept<Arc<Source>>,
    /// The tokens of each stretch of a prompt between two special tokens.
    pub(crate) tokens: Kept<Arc<[u32]>>,
}

impl Memo {
    /// The most host memory that a memo takes for a request of `text_bytes`, of which `source_bytes` are sources. A
    /// text is kept with up to a token for each byte, and a source with its suffix array too.
    pub fn most_bytes(text_bytes: usize, source_bytes: usize) -> usize {
        5 * text_bytes + 32 * source_bytes
    }

    pub fn new() -> Self {
        Self { sources: Kept::new(), tokens: Kept::new() }
    }
}
