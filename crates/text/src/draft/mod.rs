//! Speculative decoding with draft tokens from text that is already there: the prompt, the sources and the reply.
//!
//! A step samples a token after each draft, with the token mask and the noise that this position would have had anyway.
//! A draft is accepted only if its first token is the one sampled before it. So drafting never changes a reply.

mod acceptance;
mod lookup;

use crate::{Choice, Reply, Result, Sampled, SamplingParams, TextError, sampling::History};
use acceptance::{Acceptance, Candidate, is_narrow};
use lookup::Lookup;

/// A draft that is less likely than this is not worth computing a token mask for, however little its row costs.
const MIN_ACCEPTANCE: f64 = 0.2;

/// The tokens that a reply's next step computes.
pub struct NextTokens {
    /// Tokens that are final but not yet in the KV cache: the last one sampled, and any that the grammar forces.
    pub tokens: Vec<u32>,
    /// Runs of draft tokens. Each is one candidate token, followed by the tokens that the grammar would then force.
    pub drafts: Vec<Vec<u32>>,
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
    /// Those of the next step, if its drafts have needed them already.
    choices: Vec<Choice>,
    had_narrow_mask: bool,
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
            choices: Vec::new(),
            had_narrow_mask: false,
        })
    }

    /// The tokens of the next step, or `None` once the reply is over. `sampled` is empty at first. After a step it
    /// has the first token of each accepted draft, and then one more. `row_cost` is a row's cost as a share of a step.
    pub fn advance(&mut self, sampled: &[Sampled], row_cost: f64) -> Result<Option<NextTokens>> {
        let mut tokens = if sampled.is_empty() { self.take(None)? } else { Vec::new() };
        for (index, &chosen) in sampled.iter().enumerate() {
            if let Some(&Some(candidate)) = self.candidates.get(index) {
                self.acceptance.observe(candidate, chosen.token);
            }
            tokens = self.take(Some(chosen))?;
            if index + 1 < sampled.len() && self.drafts.get(index) != Some(&tokens) {
                return Err(TextError::Model("the grammar forced other tokens than it did for the draft".into()));
            }
        }
        if self.reply.is_over() {
            return Ok(None);
        }
        self.candidates.clear();
        self.drafts.clear();
        if self.may_draft(row_cost) {
            self.choices = self.draft(row_cost)?;
        }
        Ok(Some(NextTokens { tokens, drafts: self.drafts.clone() }))
    }

    /// The token mask and penalties for the position after the next tokens, and for the one after each draft. Only the
    /// sampler needs them, so this can run beside the forward pass.
    pub fn choices(&mut self) -> Result<Vec<Choice>> {
        if self.choices.is_empty() {
            // No draft pays at this cost, but its candidate still teaches the acceptance rates.
            return self.draft(f64::INFINITY);
        }
        Ok(std::mem::take(&mut self.choices))
    }

    fn take(&mut self, chosen: Option<Sampled>) -> Result<Vec<u32>> {
        let tokens = self.reply.advance(chosen)?;
        if let Some(chosen) = chosen {
            self.history.push(chosen.token);
        }
        if let Some(lookup) = &mut self.lookup {
            lookup.extend(&tokens);
        }
        Ok(tokens)
    }

    /// Whether a draft is likely to pay, judged without the token mask.
    fn may_draft(&self, row_cost: f64) -> bool {
        let Some(found) = self.lookup.as_ref().and_then(|lookup| lookup.next(&[], |_| true)) else { return false };
        let candidate = Candidate::new(found, self.had_narrow_mask || self.reply.is_in_a_quote());
        self.acceptance.of(candidate) > MIN_ACCEPTANCE.max(row_cost)
    }

    /// Proposes draft tokens by advancing a copy of the reply, while each is likely to save more than its rows cost.
    fn draft(&mut self, row_cost: f64) -> Result<Vec<Choice>> {
        let mut choices = vec![self.history.choice(self.reply.mask()?)];
        let Some(lookup) = &self.lookup else { return Ok(choices) };
        self.had_narrow_mask = is_narrow(&choices[0].allowed);
        let mut copy = None;
        let mut drafted = Vec::new();
        let mut likelihood = 1.0;
        while let Some(Choice { allowed, .. }) = choices.last() {
            let candidate = lookup
                .next(&drafted, |token| allowed.allows(token))
                .map(|found| Candidate::new(found, is_narrow(allowed)));
            self.candidates.push(candidate);
            let Some(candidate) = candidate else { break };
            likelihood *= self.acceptance.of(candidate);
            // Forced tokens after an accepted candidate would have been computed anyway.
            let pays = |rows: usize| {
                let wasted_rows = likelihood + (1.0 - likelihood) * rows as f64;
                drafted.len() + rows <= self.max_draft_tokens && likelihood > MIN_ACCEPTANCE.max(row_cost * wasted_rows)
            };
            if !pays(1) {
                break;
            }
            let (reply, history) = copy.get_or_insert_with(|| (self.reply.clone(), self.history.clone()));
            // An error only ends the draft. If this token is really sampled, the reply meets the same error and reports
            // it.
            let Ok(run) = reply.advance(Some(Sampled { token: candidate.token, logprob: 0.0 })) else { break };
            if !pays(run.len()) || reply.is_over() {
                break;
            }
            let Ok(allowed) = reply.mask() else { break };
            history.push(candidate.token);
            choices.push(history.choice(allowed));
            drafted.extend(&run);
            self.drafts.push(run);
        }
        Ok(choices)
    }
}
