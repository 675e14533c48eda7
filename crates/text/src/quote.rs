//! The token mask inside a bound quote, found by walking the vocabulary's trie and the source's suffix array together.

use crate::source::{Bounds, Index, Prefix};
use llguidance::toktrie::{SimpleVob, TokTrie, TrieNode};
use std::sync::{Arc, OnceLock};

/// What `x-quote-from` and the length bounds beside it allow.
pub struct Quote {
    sources: Vec<Arc<Index>>,
    bounds: Bounds,
    /// The tokens allowed before the quote's first byte. They take longest to find, so they are cached.
    opening: OnceLock<Offer>,
}

/// What has been written of a quote, in each of its sources.
#[derive(Clone)]
pub struct Cursor {
    prefixes: Vec<Prefix>,
    is_empty: bool,
}

#[derive(Clone)]
pub struct Offer {
    /// Tokens that stay inside the quote.
    pub inside: SimpleVob,
    /// Tokens that end the quote, each with the offset of its closing `"`. The grammar must allow the bytes from there
    /// on.
    pub closing: Vec<(u32, usize)>,
}

impl Quote {
    pub fn new(sources: Vec<Arc<Index>>, bounds: Bounds) -> Self {
        Self { sources, bounds, opening: OnceLock::new() }
    }

    pub fn start(&self) -> Cursor {
        Cursor { prefixes: self.sources.iter().map(|source| source.empty_prefix()).collect(), is_empty: true }
    }

    pub fn push(&self, cursor: &mut Cursor, byte: u8) {
        for (source, prefix) in self.sources.iter().zip(&mut cursor.prefixes) {
            *prefix = source.extend(prefix, byte);
        }
        cursor.is_empty = false;
    }

    pub fn can_finish(&self, cursor: &Cursor) -> bool {
        self.sources.iter().zip(&cursor.prefixes).any(|(source, prefix)| source.can_finish(prefix, self.bounds))
    }

    pub fn is_complete(&self, cursor: &Cursor) -> bool {
        self.sources.iter().zip(&cursor.prefixes).any(|(source, prefix)| source.is_quote(prefix, self.bounds))
    }

    /// The tokens that may come next. After any of them, the quote can still be finished within its bounds.
    pub fn offer(&self, cursor: &Cursor, trie: &TokTrie) -> Offer {
        let find = || {
            let mut offer = Offer { inside: trie.alloc_token_set(), closing: Vec::new() };
            for (source, prefix) in self.sources.iter().zip(&cursor.prefixes) {
                Walk { source, bounds: self.bounds, trie, offer: &mut offer }.visit(trie.root(), prefix, 0);
            }
            offer
        };
        if cursor.is_empty { self.opening.get_or_init(find).clone() } else { find() }
    }
}

struct Walk<'a> {
    source: &'a Index,
    bounds: Bounds,
    trie: &'a TokTrie,
    offer: &'a mut Offer,
}

impl Walk<'_> {
    /// `node` is `depth` bytes into a token, and `prefix` is the quote with those bytes.
    fn visit(&mut self, node: &TrieNode, prefix: &Prefix, depth: usize) {
        let source = self.source;
        let trie = self.trie;
        let mut extensions = source.extensions(prefix).peekable();
        // The children and the extensions are both sorted by byte. Two tokens with the same bytes are two children.
        for child in trie.node_children(node) {
            let byte = child.byte();
            if byte == b'"' && source.is_quote(prefix, self.bounds) {
                self.add_closing(child, depth);
            }
            while extensions.next_if(|(next, _)| *next < byte).is_some() {}
            match extensions.peek() {
                Some((next, longer)) if *next == byte && source.can_finish(longer, self.bounds) => {
                    child.token_id().into_iter().for_each(|token| self.offer.inside.allow_token(token));
                    self.visit(child, longer, depth + 1);
                }
                None if byte > b'"' => return,
                _ => {}
            }
        }
    }

    fn add_closing(&mut self, node: &TrieNode, offset: usize) {
        self.offer.closing.extend(node.token_id().map(|token| (token, offset)));
        self.trie.node_children(node).for_each(|child| self.add_closing(child, offset));
    }
}
