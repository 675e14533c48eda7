//! Speculative decoding with draft tokens from text that is already there: the prompt, the sources and the reply.
//!
//! A step samples a token after each draft, with the token mask and the noise that this position would have had anyway.
//! A draft is accepted only if its first token is the one sampled before it. So drafting never changes a reply.

mod acceptance;
mod lookup;

use crate::{Choice, Reply, Result, SamplingParams, TextError, sampling::History};
use acceptance::{Acceptance, Candidate};
use lookup::Lookup;

/// A draft that is less likely than this is not worth computing a token mask for, however little its row costs.
const MIN_ACCEPTANCE: f64 = 0.2;

/// What a reply asks of its next step.
pub struct Guidance {
    /// Tokens that are final but not yet in the KV cache: the last one sampled, and any that the grammar forces.
    pub tokens: Vec<u32>,
    /// Runs of draft tokens. Each is one candidate token, followed by the tokens that the grammar would then force.
    pub drafts: Vec<Vec<u32>>,
    /// The token mask and penalties for the position after `tokens`, and for the one after each draft.
    pub choices: Vec<Choice>,
}

/// Advances a reply by the sampled tokens, and computes the token masks and draft tokens for its next step.
pub struct Guide {
    pub reply: Reply,
    history: History,
    /// `None` where drafting is off.
    lookup: Option<Lookup>,
    max_draft_tokens: usize,
    acceptance: Acceptance,
    /// The candidate token at each sampled position of the running step, kept to update the acceptance rates.
    candidates: Vec<Option<Candidate>>,
    drafts: Vec<Vec<u32>>,
}

impl Guide {
    pub fn new(reply: Reply, params: &SamplingParams, prompt: &[u32], max_draft_tokens: usize) -> Result<Self> {
        let vocabulary = reply.vocabulary().clone();
        let mut lookup = (max_draft_tokens > 0).then(|| Lookup::new(vocabulary.clone()));
        if let Some(lookup) = &mut lookup {
            for source in reply.quotable_sources() {
                lookup.extend(source.tokens(&vocabulary)?);
            }
            lookup.extend(prompt);
        }
        Ok(Self {
            history: History::new(params, prompt),
            reply,
            lookup,
            max_draft_tokens,
            acceptance: Acceptance::default(),
            candidates: Vec::new(),
            drafts: Vec::new(),
        })
    }

    /// The guidance for the next step, or `None` once the reply is over. `sampled` is empty at first. After a step it
    /// has the first token of each accepted draft, and then one more. `row_cost` is a row's cost as a share of a step.
    pub fn next(&mut self, sampled: &[u32], row_cost: f64) -> Result<Option<Guidance>> {
        let mut tokens = if sampled.is_empty() { self.take(None)? } else { Vec::new() };
        for (index, &token) in sampled.iter().enumerate() {
            if let Some(&Some(candidate)) = self.candidates.get(index) {
                self.acceptance.observe(candidate, token);
            }
            tokens = self.take(Some(token))?;
            if index + 1 < sampled.len() && self.drafts.get(index) != Some(&tokens) {
                return Err(TextError::Model("the grammar forced other tokens than it did for the draft".into()));
            }
        }
        if self.reply.is_over() {
            return Ok(None);
        }
        let mut choices = vec![self.history.choice(self.reply.mask()?)];
        self.draft(&mut choices, row_cost);
        Ok(Some(Guidance { tokens, drafts: self.drafts.clone(), choices }))
    }

    fn take(&mut self, token: Option<u32>) -> Result<Vec<u32>> {
        let tokens = self.reply.advance(token)?;
        token.into_iter().for_each(|token| self.history.push(token));
        self.lookup.iter_mut().for_each(|lookup| lookup.extend(&tokens));
        Ok(tokens)
    }

    /// Proposes draft tokens by advancing a copy of the reply, while each is likely to save more than its rows cost.
    fn draft(&mut self, choices: &mut Vec<Choice>, row_cost: f64) {
        self.candidates.clear();
        self.drafts.clear();
        let Some(lookup) = &self.lookup else { return };
        let mut copy = None;
        let mut drafted = Vec::new();
        let mut likelihood = 1.0;
        while let Some(Choice { allowed, .. }) = choices.last() {
            let candidate =
                lookup.next(&drafted, |token| allowed.allows(token)).map(|found| Candidate::new(found, allowed));
            self.candidates.push(candidate);
            let Some(candidate) = candidate else { return };
            likelihood *= self.acceptance.of(candidate);
            // Forced tokens after an accepted candidate would have been computed anyway.
            let pays = |rows: usize| {
                let wasted_rows = likelihood + (1.0 - likelihood) * rows as f64;
                drafted.len() + rows <= self.max_draft_tokens && likelihood > MIN_ACCEPTANCE.max(row_cost * wasted_rows)
            };
            if !pays(1) {
                return;
            }
            let (reply, history) = copy.get_or_insert_with(|| (self.reply.clone(), self.history.clone()));
            // An error only ends the draft. If this token is really sampled, the reply meets the same error and reports
            // it.
            let Ok(run) = reply.advance(Some(candidate.token)) else { return };
            if !pays(run.len()) || reply.is_over() {
                return;
            }
            let Ok(allowed) = reply.mask() else { return };
            history.push(candidate.token);
            choices.push(history.choice(allowed));
            drafted.extend(&run);
            self.drafts.push(run);
        }
    }
}
