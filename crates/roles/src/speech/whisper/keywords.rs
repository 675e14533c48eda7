//! Keyword boosting on a token trie. Keywords never pass through the prompt, so they cannot be echoed.
//!
//! The decoder follows a keyword's tokens even where it prefers others, and adds up the log-probability that this gives
//! away. A keyword may cost a little, and more for each further token. If it costs more than that before it is
//! complete, decoding goes back to where it first left its own choice. So a match that is abandoned leaves no trace.

use super::Tokens;
use std::collections::BTreeMap;
use vivad_runtime::{Error, Result};

const MAX_KEYWORDS: usize = 200;
const MAX_CHARACTERS: usize = 100;
/// The log-probability that a keyword may cost for its first token, for each later one, and in all.
const FIRST_BOOST: f32 = 1.0;
const LATER_BOOST: f32 = 1.5;
const MAX_BOOST: f32 = 8.0;

#[derive(Default, PartialEq)]
pub struct Keywords {
    /// The trie's nodes, with the root first. Empty if there are no keywords.
    nodes: Vec<Node>,
}

#[derive(Default, PartialEq)]
struct Node {
    children: BTreeMap<u32, usize>,
    /// The largest boost of the keywords that pass through here.
    boost: f32,
    /// The boost of the keyword that ends here.
    own_boost: Option<f32>,
}

/// How much of a keyword the end of the text has matched, and the log-probability that this has cost.
#[derive(Clone, Copy, Default)]
pub struct Match {
    node: usize,
    cost: f32,
    /// Where the match first departed from the model's choice. `None` if it has not, or has completed a keyword since.
    pub fork: Option<Fork>,
}

#[derive(Clone, Copy)]
pub struct Fork {
    /// The length of the text before the fork.
    pub length: usize,
    pub token: u32,
    pub logprob: f32,
}

impl Keywords {
    pub fn new(keywords: &[String], tokens: &Tokens) -> Result<Self> {
        if keywords.len() > MAX_KEYWORDS {
            return Err(Error::Invalid(format!(
                "`keywords` has {} entries, and takes at most {MAX_KEYWORDS}",
                keywords.len()
            )));
        }
        let mut this = Self::default();
        for (index, keyword) in keywords.iter().enumerate() {
            if keyword.chars().nth(MAX_CHARACTERS).is_some() {
                return Err(Error::Invalid(format!(
                    "entry {index} of `keywords` has more than {MAX_CHARACTERS} characters"
                )));
            }
            let words: String = keyword.split_whitespace().flat_map(|word| [" ", word]).collect();
            this.insert(&tokens.encode(&words)?);
        }
        Ok(this)
    }

    fn insert(&mut self, tokens: &[u32]) {
        let Some(later) = tokens.len().checked_sub(1) else { return };
        let boost = (FIRST_BOOST + LATER_BOOST * later as f32).min(MAX_BOOST);
        self.nodes.resize_with(self.nodes.len().max(1), Node::default);
        let mut node = 0;
        for &token in tokens {
            let new = self.nodes.len();
            node = *self.nodes[node].children.entry(token).or_insert(new);
            self.nodes.resize_with(new.max(node + 1), Node::default);
            self.nodes[node].boost = self.nodes[node].boost.max(boost);
        }
        self.nodes[node].own_boost = Some(boost);
    }

    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    /// The next token, given the model's own choice. `Err` abandons a keyword, and says where to go back to.
    pub fn choose(&self, state: &mut Match, logits: &[f32], own: Fork) -> Result<u32, Fork> {
        let mut from = std::mem::take(state);
        loop {
            let children = self.nodes.get(from.node).into_iter().flat_map(|node| &node.children);
            let costs = children.filter_map(|(&token, &node)| {
                let cost = from.cost + logits[own.token as usize] - logits.get(token as usize)?;
                (cost <= self.nodes[node].boost).then_some((token, node, cost))
            });
            if let Some((token, node, cost)) = costs.min_by(|a, b| a.2.total_cmp(&b.2)) {
                let is_complete = self.nodes[node].own_boost.is_some_and(|boost| cost <= boost);
                let fork = from.fork.or((token != own.token).then_some(own)).filter(|_| !is_complete);
                *state = Match { node, cost, fork };
                return Ok(token);
            }
            match (from.fork, from.node) {
                (Some(fork), _) => return Err(fork),
                (None, 0) => return Ok(own.token),
                // Another keyword may start here.
                (None, _) => from = Match::default(),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Decodes with a model that always prefers token 0. `costs` has the cost of the keyword's token at each step.
    fn decode(keyword: &[u32], costs: &[f32]) -> Result<Vec<u32>, usize> {
        let mut keywords = Keywords::default();
        keywords.insert(keyword);
        let mut state = Match::default();
        let steps = keyword.iter().zip(costs).enumerate().map(|(length, (&token, cost))| {
            let mut logits = [0.0, -99.0, -99.0, -99.0];
            logits[token as usize] = -cost;
            keywords.choose(&mut state, &logits, Fork { length, token: 0, logprob: 0.0 }).map_err(|fork| fork.length)
        });
        steps.collect()
    }

    #[test]
    fn a_keyword_is_taken_within_its_boost_and_abandoned_past_it() {
        assert_eq!(decode(&[1], &[0.9 * FIRST_BOOST]), Ok(vec![1]));
        assert_eq!(decode(&[1], &[1.1 * FIRST_BOOST]), Ok(vec![0]));
        assert_eq!(decode(&[1, 2, 3], &[FIRST_BOOST + LATER_BOOST, 0.1, 0.1]), Ok(vec![1, 2, 3]));
        assert_eq!(decode(&[0, 2, 3], &[0.0, 0.5, MAX_BOOST]), Err(1));
    }
}
