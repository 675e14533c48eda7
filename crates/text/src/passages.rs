//! Cuts a text into the windows that a sentence encoder can take.

use crate::{Result, bad_tokenizer, cannot_tokenize};
use serde_json::{Value, json};
use std::{collections::VecDeque, ops::Range};
use tokenizers::Tokenizer;

/// Text is tokenised this many bytes at a time, so that a long one costs only what is kept of it.
const SLICE: usize = 16 << 10;

pub struct SentenceTokenizer {
    tokenizer: Tokenizer,
    before: Vec<u32>,
    after: Vec<u32>,
    /// The tokens of text that a window holds.
    room: usize,
}

pub struct Passage {
    /// The window's tokens, including the model's opening and closing tokens.
    pub tokens: Vec<u32>,
    /// The window's range in the text, in code points.
    pub range: Range<usize>,
}

struct Token {
    id: u32,
    /// The token's byte offset in the text.
    start: usize,
}

impl SentenceTokenizer {
    /// `json` is a `tokenizer.json`, and `max_tokens` includes the opening and closing tokens.
    pub fn new(mut json: Value, max_tokens: usize, lower_case: bool) -> Result<Self> {
        let fields = json.as_object_mut().ok_or_else(|| bad_tokenizer("it is not an object"))?;
        let own = fields.remove("normalizer").filter(|own| !own.is_null());
        let steps: Vec<_> = [Some(json!({"type": "NFC"})), lower_case.then(|| json!({"type": "Lowercase"})), own]
            .into_iter()
            .flatten()
            .collect();
        fields.insert("normalizer".into(), json!({"type": "Sequence", "normalizers": steps}));
        fields.extend(["truncation", "padding"].map(|key| (key.to_owned(), Value::Null)));
        let mut tokenizer = Tokenizer::from_bytes(json.to_string()).map_err(bad_tokenizer)?;
        tokenizer.set_encode_special_tokens(true);

        let sample = tokenizer.encode("a", true).map_err(bad_tokenizer)?;
        let ids = sample.get_ids();
        let sequences = sample.get_special_tokens_mask();
        let before = ids[..sequences.iter().take_while(|&&special| special == 1).count()].to_vec();
        let after = ids[ids.len() - sequences.iter().rev().take_while(|&&special| special == 1).count()..].to_vec();
        match max_tokens.checked_sub(before.len() + after.len()) {
            Some(room @ 1..) if !before.is_empty() => Ok(Self { tokenizer, before, after, room }),
            _ => Err(bad_tokenizer("it adds no opening token, or leaves no room for text")),
        }
    }

    pub fn max_tokens(&self) -> usize {
        self.room + self.added_tokens()
    }

    /// The opening and closing tokens of a window.
    pub(crate) fn added_tokens(&self) -> usize {
        self.before.len() + self.after.len()
    }

    /// The first window's tokens, and a lower bound on the whole text's token count.
    pub fn first(&self, text: &str) -> Result<(Vec<u32>, usize)> {
        let mut reader = Reader::new(self, text);
        reader.fill()?;
        let tokens = self.wrap(reader.tokens.iter().take(self.room));
        Ok((tokens, reader.tokens.len() + self.added_tokens()))
    }

    /// Every window, cut at a sentence's end where there is one, else between words. Even an empty text has one.
    pub fn passages<'a>(&'a self, text: &'a str) -> impl Iterator<Item = Result<Passage>> {
        let mut reader = Some(Reader::new(self, text));
        let mut byte = 0;
        let mut point = 0;
        std::iter::from_fn(move || {
            let mut open = reader.take()?;
            Some(open.fill().map(|()| {
                let count = open.cut();
                let tokens = self.wrap(open.tokens.iter().take(count));
                open.tokens.drain(..count);
                let end = open.tokens.front().map_or(text.len(), |next| text.floor_char_boundary(next.start).max(byte));
                let covered = &text[byte..end];
                let start = point + covered.chars().take_while(|c| c.is_whitespace()).count();
                byte = end;
                point += covered.chars().count();
                reader = (!open.tokens.is_empty()).then_some(open);
                Passage { tokens, range: start..start + covered.trim().chars().count() }
            }))
        })
    }

    fn wrap<'a>(&self, tokens: impl Iterator<Item = &'a Token>) -> Vec<u32> {
        self.before.iter().copied().chain(tokens.map(|token| token.id)).chain(self.after.iter().copied()).collect()
    }
}

struct Reader<'a> {
    owner: &'a SentenceTokenizer,
    text: &'a str,
    read: usize,
    tokens: VecDeque<Token>,
}

impl<'a> Reader<'a> {
    fn new(owner: &'a SentenceTokenizer, text: &'a str) -> Self {
        let text = text.trim_end();
        Self { owner, text, read: text.len() - text.trim_start().len(), tokens: VecDeque::new() }
    }

    /// Reads until there is more than a window, or no more text.
    fn fill(&mut self) -> Result<()> {
        while self.tokens.len() <= self.owner.room && self.read < self.text.len() {
            let (slice, _) = split_before_space(&self.text[self.read..], SLICE);
            let encoding = self.owner.tokenizer.encode(slice, false).map_err(cannot_tokenize)?;
            let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
            self.tokens.extend(tokens.map(|(&id, offsets)| Token { id, start: self.read + offsets.0 }));
            self.read += slice.len();
        }
        Ok(())
    }

    /// How many tokens the next window takes.
    fn cut(&self) -> usize {
        if self.tokens.len() <= self.owner.room {
            return self.tokens.len();
        }
        let strength = |&index: &usize| {
            let [previous, start] =
                [index - 1, index].map(|index| self.text.floor_char_boundary(self.tokens[index].start));
            let before = self.text.get(previous..start).unwrap_or_default();
            let after = &self.text[start..];
            let word = before.trim_end();
            let spaced = word.len() < before.len() || after.starts_with(char::is_whitespace);
            let ended =
                word.ends_with(['.', '!', '?', '…']) || before[word.len()..].contains('\n') || after.starts_with('\n');
            ((spaced && ended) || word.ends_with(['。', '！', '？']), spaced && !word.is_empty())
        };
        (1..=self.owner.room).max_by_key(strength).unwrap_or(self.owner.room)
    }
}

/// Splits off at most `most` bytes, before a space that follows a word if there is one: tokenizers cut there anyway.
pub(crate) fn split_before_space(text: &str, most: usize) -> (&str, &str) {
    let head = &text[..text.floor_char_boundary(most)];
    let words = head.rsplit_once(' ').map(|(words, _)| words.trim_end().len());
    text.split_at(words.filter(|&length| length > 0 && head.len() < text.len()).unwrap_or(head.len()))
}
