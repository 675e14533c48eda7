//! Work on a request that is kept for the request's next form.
//!
//! A live reply is checked when it arrives, prefilled as its answer grows, and generated when the answer ends. Most of
//! its sources, schemas and prompt are the same each time.

use crate::{Result, source::Source};
use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
};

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
        Self { sources: Kept(Some(Arc::default())), tokens: Kept(Some(Arc::default())) }
    }
}

/// Values by the text that they were made from.
#[derive(Clone)]
pub(crate) struct Kept<T>(Option<Arc<Mutex<HashMap<String, T>>>>);

impl<T> Default for Kept<T> {
    fn default() -> Self {
        Self(None)
    }
}

/// One pass over a request. When it ends, only what it used is kept, so earlier forms of a text do not pile up.
pub(crate) struct Pass<'a, T> {
    kept: &'a Kept<T>,
    used: HashMap<String, T>,
}

impl<T: Clone> Kept<T> {
    pub fn pass(&self) -> Pass<'_, T> {
        Pass { kept: self, used: HashMap::new() }
    }
}

impl<T: Clone> Pass<'_, T> {
    pub fn get_or_make(&mut self, text: &str, make: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(kept) = &self.kept.0 else { return make() };
        // The lock is not held while a value is made, so a pass that was abandoned delays no other.
        let found = kept.lock().unwrap_or_else(PoisonError::into_inner).get(text).cloned();
        let value = match found {
            Some(value) => value,
            None => make()?,
        };
        self.used.insert(text.into(), value.clone());
        Ok(value)
    }

    pub fn finish(self) {
        if let Some(kept) = &self.kept.0 {
            *kept.lock().unwrap_or_else(PoisonError::into_inner) = self.used;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_is_worked_on_once_and_forgotten_when_a_pass_has_no_use_for_it() {
        let memo = Memo::new();
        let mut made = Vec::new();
        for texts in [["résumé", "I"], ["résumé", "I led"], ["résumé", "I"]] {
            let mut pass = memo.tokens.pass();
            for text in texts {
                let make = || {
                    made.push(text);
                    Ok([text.len() as u32].into())
                };
                assert_eq!(pass.get_or_make(text, make).unwrap()[..], [text.len() as u32]);
            }
            pass.finish();
        }
        assert_eq!(made, ["résumé", "I", "I led", "I"]);
    }
}
