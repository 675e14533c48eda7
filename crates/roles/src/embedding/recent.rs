//! The vectors of recently ranked passages, since each answer of an interview searches the same résumé.

use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use std::{collections::HashMap, sync::Arc};

/// The memory plan counts it in the runtime's overhead.
const MAX_BYTES: usize = 32 << 20;

pub type Key = [u8; 32];

/// The newer half comes first. When it is full, the older one is dropped.
#[derive(Default)]
pub struct RecentVectors(Mutex<[HashMap<Key, Arc<[f32]>>; 2]>);

/// Owners share nothing, so that a call's time does not tell what another API key has sent.
pub fn key(owner: u64, tokens: &[u32]) -> Key {
    let start = Sha256::new().chain_update(owner.to_le_bytes());
    tokens.iter().fold(start, |digest, token| digest.chain_update(token.to_le_bytes())).finalize().into()
}

impl RecentVectors {
    pub fn get(&self, key: &Key) -> Option<Arc<[f32]>> {
        let vector = self.0.lock().iter().find_map(|half| half.get(key))?.clone();
        self.insert(*key, vector.clone());
        Some(vector)
    }

    pub fn insert(&self, key: Key, vector: Arc<[f32]>) {
        let [newer, older] = &mut *self.0.lock();
        if newer.len() * size_of_val(&*vector) >= MAX_BYTES / 2 {
            *older = std::mem::take(newer);
        }
        newer.insert(key, vector);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_used_stays_and_what_is_not_makes_room() {
        let recent = RecentVectors::default();
        let vector: Arc<[f32]> = vec![0.0; MAX_BYTES / 4 / 8].into();
        for token in 0..20 {
            recent.insert(key(1, &[token]), vector.clone());
            assert!(recent.get(&key(1, &[0])).is_some());
        }
        assert!(recent.get(&key(1, &[1])).is_none() && recent.get(&key(2, &[0])).is_none());
    }
}
