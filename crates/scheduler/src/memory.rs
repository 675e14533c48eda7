//! Gives the KV cache what is left of the memory budget once everything else is counted.

use crate::BLOCK_TOKENS;

/// Where no context is configured, a model's own is shortened to fit, but not below this.
const MIN_CONTEXT: usize = 2048;

#[derive(Clone, Copy)]
pub struct KvDemand {
    pub token_bytes: u64,
    pub model_context: usize,
    pub configured_context: Option<usize>,
    /// The KV pool is capped at this many full contexts, because more blocks are not worth their memory.
    pub most_contexts: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct KvPlan {
    pub blocks: usize,
    pub context: usize,
    pub bytes: u64,
}

#[derive(Debug, PartialEq)]
pub struct Shortfall {
    pub needed: u64,
    /// The longest context that would fit the memory budget, if any would.
    pub fitting_context: Option<usize>,
}

pub fn plan_kv(budget: u64, fixed: u64, demand: Option<KvDemand>) -> Result<KvPlan, Shortfall> {
    let Some(demand) = demand else {
        return if fixed <= budget {
            Ok(KvPlan::default())
        } else {
            Err(Shortfall { needed: fixed, fitting_context: None })
        };
    };
    let block_bytes = demand.token_bytes * BLOCK_TOKENS as u64;
    let room = (budget.saturating_sub(fixed) / block_bytes) as usize;
    let shortened = (room * BLOCK_TOKENS).max(MIN_CONTEXT).min(demand.model_context);
    let context = demand.configured_context.unwrap_or(shortened);
    let least = context.div_ceil(BLOCK_TOKENS);
    if room < least {
        let fitting_context = (room > 0).then_some(room * BLOCK_TOKENS);
        return Err(Shortfall { needed: fixed + least as u64 * block_bytes, fitting_context });
    }
    let blocks = room.min(least.saturating_mul(demand.most_contexts));
    Ok(KvPlan { blocks, context, bytes: blocks as u64 * block_bytes })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_takes_what_is_left_and_a_refusal_says_what_would_fit() {
        let demand = |context| {
            Some(KvDemand { token_bytes: 10, model_context: 8192, configured_context: context, most_contexts: 2 })
        };
        assert_eq!(plan_kv(41_000, 1000, demand(None)), Ok(KvPlan { blocks: 250, context: 4000, bytes: 40_000 }));
        assert_eq!(plan_kv(1 << 30, 1000, demand(Some(160))), Ok(KvPlan { blocks: 20, context: 160, bytes: 3200 }));
        assert_eq!(
            plan_kv(41_000, 1000, demand(Some(8192))),
            Err(Shortfall { needed: 82_920, fitting_context: Some(4000) })
        );
        assert_eq!(plan_kv(999, 1000, None), Err(Shortfall { needed: 1000, fitting_context: None }));
    }
}
