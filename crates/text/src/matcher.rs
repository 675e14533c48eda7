//! Follows a grammar token by token: llguidance outside bound quotes, and [`Quote`] inside them.
//!
//! In the grammar, a quote's text is one marker: a token past the end of the vocabulary, which no model ever sees.
//! Where the grammar allows a marker, a branch opens that follows the quote, and it rejoins the grammar at the closing
//! `"`.

use crate::{
    Result, TextError,
    quote::{Cursor, Quote},
};
use llguidance::toktrie::{SimpleVob, TokEnv, TokTrie};
use std::sync::Arc;

/// The most distinct quotes that one grammar can have.
pub const MAX_QUOTES: u32 = 1024;
/// One marker token for each quote, and a spare that keeps llguidance from forcing a marker.
pub const MARKERS: u32 = MAX_QUOTES + 1;
/// Branches multiply where a union lets the same text be a quote and something else. Each can be finished by itself, so
/// dropping some never leads to a dead end.
const MAX_BRANCHES: usize = 8;

/// The vocabulary as the matcher needs it.
pub struct Tokens {
    pub env: TokEnv,
    pub first_marker: u32,
    markers: SimpleVob,
    /// For each byte, the token that consists of only that byte.
    bytes: Vec<Option<u32>>,
}

impl Tokens {
    /// The last [`MARKERS`] tokens of `env` are the markers.
    pub fn new(env: TokEnv) -> Self {
        let trie = env.tok_trie();
        let first_marker = trie.vocab_size() as u32 - MARKERS;
        let mut markers = trie.alloc_token_set();
        markers.allow_range(first_marker..=first_marker + MARKERS - 1);
        let bytes = (0..=u8::MAX).map(|byte| trie.token_id_at_bytes(&[byte])).collect();
        Self { env, first_marker, markers, bytes }
    }

    pub fn trie(&self) -> &TokTrie {
        self.env.tok_trie()
    }

    pub fn unspellable_bytes(&self) -> Vec<u8> {
        (0..=u8::MAX).filter(|&byte| self.bytes[usize::from(byte)].is_none()).collect()
    }

    /// Spells the bytes with single-byte tokens, and stops at the first byte that has none.
    fn spell(&self, bytes: &[u8]) -> Vec<u32> {
        bytes.iter().map_while(|&byte| self.bytes[usize::from(byte)]).collect()
    }
}

#[derive(Clone)]
pub struct Matcher {
    tokens: Arc<Tokens>,
    /// The grammar's quotes, in the order of their markers.
    quotes: Arc<[Quote]>,
    branches: Vec<Branch>,
}

#[derive(Clone)]
struct Branch {
    /// Inside a quote, the parser has consumed the quote's marker and waits for the closing `"`.
    parser: llguidance::Matcher,
    quote: Option<(usize, Cursor)>,
}

impl Matcher {
    pub fn new(parser: llguidance::Matcher, quotes: Vec<Quote>, tokens: Arc<Tokens>) -> Self {
        /// The first token mask of this many quotes is computed now, so that no step waits for it.
        const PREPARED: usize = 8;
        quotes.iter().take(PREPARED).for_each(|quote| drop(quote.offer(&quote.start(), tokens.trie())));
        Self { tokens, quotes: quotes.into(), branches: vec![Branch { parser, quote: None }] }
    }

    /// The tokens that must come next.
    pub fn forced(&mut self) -> Vec<u32> {
        let [Branch { parser, quote: None }] = &mut self.branches[..] else { return Vec::new() };
        parser.compute_ff_tokens().into_iter().take_while(|&token| token < self.tokens.first_marker).collect()
    }

    pub fn mask(&mut self) -> Result<SimpleVob> {
        let trie = self.tokens.trie();
        let mut mask = trie.alloc_token_set();
        for Branch { parser, quote } in &mut self.branches {
            let Some((index, cursor)) = quote else {
                mask.or_minus(&parser.compute_mask_or_eos().map_err(lost)?, &self.tokens.markers);
                continue;
            };
            let offer = self.quotes[*index].offer(cursor, trie);
            mask.or(&offer.inside);
            // Closing tokens are sorted, so one refused prefix rules out all the tokens that share it.
            let mut refused: &[u8] = b"\xff";
            for (token, offset) in offer.closing {
                let closing = &trie.token(token)[offset..];
                if closing.starts_with(refused) {
                    continue;
                }
                match parser.validate_tokens(&self.tokens.spell(closing)).map_err(lost)? {
                    valid if valid == closing.len() => mask.allow_token(token),
                    valid => refused = &closing[..=valid],
                }
            }
        }
        if mask.is_zero() { Err(lost(())) } else { Ok(mask) }
    }

    pub fn consume(&mut self, token: u32) -> Result<()> {
        let mut branches = std::mem::take(&mut self.branches);
        if let [Branch { parser, quote: None }] = &mut branches[..] {
            parser.consume_token(token).map_err(lost)?;
        } else {
            branches.retain_mut(|branch| self.advance(branch, token));
            branches.truncate(MAX_BRANCHES);
        }
        if self.tokens.trie().token(token).ends_with(b"\"") {
            self.open_quotes(&mut branches)?;
        }
        self.branches = branches;
        let has_failed = |branch: &Branch| branch.parser.is_stopped() && !branch.parser.stop_reason().is_ok();
        if self.branches.iter().all(has_failed) { Err(lost(())) } else { Ok(()) }
    }

    /// Advances the branch by the token, and returns whether the branch allows it.
    fn advance(&self, branch: &mut Branch, token: u32) -> bool {
        let Some((index, cursor)) = &mut branch.quote else { return take(&mut branch.parser, &[token]) };
        let quote = &self.quotes[*index];
        let bytes = self.tokens.trie().token(token);
        for (offset, &byte) in bytes.iter().enumerate() {
            if byte == b'"' && quote.is_complete(cursor) {
                branch.quote = None;
                let closing = self.tokens.spell(&bytes[offset..]);
                return closing.len() == bytes.len() - offset && take(&mut branch.parser, &closing);
            }
            quote.push(cursor, byte);
        }
        quote.can_finish(cursor)
    }

    fn open_quotes(&self, branches: &mut Vec<Branch>) -> Result<()> {
        let mut opened = Vec::new();
        for Branch { parser, .. } in branches.iter_mut().filter(|branch| branch.quote.is_none()) {
            for (index, quote) in self.quotes.iter().enumerate() {
                let marker = self.tokens.first_marker + index as u32;
                if parser.validate_tokens(&[marker]).map_err(lost)? == 1 {
                    let mut parser = parser.clone();
                    parser.consume_token(marker).map_err(lost)?;
                    opened.push(Branch { parser, quote: Some((index, quote.start())) });
                }
            }
        }
        branches.extend(opened);
        Ok(())
    }

    pub fn is_in_a_quote(&self) -> bool {
        self.branches.iter().any(|branch| branch.quote.is_some())
    }

    /// Whether nothing more can be written.
    pub fn is_finished(&self) -> bool {
        self.branches.iter().all(|branch| branch.parser.is_stopped())
    }
}

fn take(parser: &mut llguidance::Matcher, tokens: &[u32]) -> bool {
    parser.validate_tokens(tokens).is_ok_and(|valid| valid == tokens.len()) && parser.consume_tokens(tokens).is_ok()
}

/// Discards llguidance's own message, which could quote the output.
fn lost<E>(_: E) -> TextError {
    TextError::Invalid("the constraint became too complex to follow, or reached a dead end; simplify it".into())
}
