//! Gives the KV cache only the GPU memory that is really left.

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use vivad_ops::BLOCK_TOKENS;

/// How large the KV cache may be.
#[derive(Clone, Copy)]
pub struct KvBudget {
    pub planned_blocks: usize,
    /// The KV blocks that one full context needs. With fewer, start-up fails.
    pub least_blocks: usize,
    /// The GPU memory that must stay free: what lies outside the budget, and adapter slots that are still empty.
    pub keep_free_bytes: u64,
}

impl KvBudget {
    pub fn blocks(self, free_bytes: u64, block_bytes: u64) -> Result<usize> {
        let room = free_bytes.saturating_sub(self.keep_free_bytes);
        let fitting = (room / block_bytes) as usize;
        let shorter =
            if fitting > 0 { format!(", or set `llm.context = {}`", fitting * BLOCK_TOKENS) } else { String::new() };
        ensure!(
            fitting >= self.least_blocks,
            "the models' largest steps leave {} for the KV cache; raise `device.memory_budget`{shorter}",
            ByteSize(room)
        );
        Ok(fitting.min(self.planned_blocks))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_shrinks_to_what_is_left_and_a_refusal_says_what_would_fit() {
        let budget = KvBudget { planned_blocks: 50, least_blocks: 10, keep_free_bytes: 1000 };
        assert_eq!([9000, 4000].map(|free| budget.blocks(free, 100).unwrap()), [50, 30]);
        assert!(budget.blocks(1500, 100).unwrap_err().to_string().contains("`llm.context = 80`"));
    }
}
