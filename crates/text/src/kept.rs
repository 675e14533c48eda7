//! A cache that keeps only what its latest pass used.

use crate::Result;
use parking_lot::Mutex;
use std::{collections::HashMap, sync::Arc};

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
    pub fn new() -> Self {
        Self(Some(Arc::default()))
    }

    pub fn pass(&self) -> Pass<'_, T> {
        Pass { kept: self, used: HashMap::new() }
    }
}

impl<T: Clone> Pass<'_, T> {
    pub fn get_or_make(&mut self, text: &str, make: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(kept) = &self.kept.0 else { return make() };
        // The lock is not held while a value is made, so a pass that was abandoned delays no other.
        let found = kept.lock().get(text).cloned();
        let value = match found {
            Some(value) => value,
            None => make()?,
        };
        self.used.insert(text.into(), value.clone());
        Ok(value)
    }

    pub fn finish(self) {
        if let Some(kept) = &self.kept.0 {
            *kept.lock() = self.used;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_is_worked_on_once_and_forgotten_when_a_pass_has_no_use_for_it() {
        let memo = Kept::<Arc<[u32]>>::new();
        let mut made = Vec::new();
        for texts in [["résumé", "I"], ["résumé", "I led"], ["résumé", "I"]] {
            let mut pass = memo.pass();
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
