//! One reply as it is written: what may come next, and what the tokens so far amount to.

mod calls;
mod numerals;
mod text;

use crate::{
    Citation, Compiler, Grammar, Mask, Result, ToolCall, Vocabulary,
    chat::{CALL_OPEN, THINK_CLOSE},
    matcher::Matcher,
    refuse,
    schema::Schema,
    source::Source,
};
use numerals::Numerals;
use std::{collections::BTreeMap, sync::Arc};
use text::{Found, Text};

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finish {
    Stop,
    Length,
    ToolCalls,
}

#[derive(Debug)]
pub enum Piece {
    Reasoning(String),
    Text(String),
}

#[derive(Default)]
pub struct ReplyOptions {
    pub max_tokens: usize,
    pub stop: Vec<String>,
    /// Whether the prompt ends with an open `<think>` block.
    pub think: bool,
    pub max_reasoning_tokens: Option<usize>,
    pub logprobs: bool,
}

#[derive(Clone, Copy)]
pub struct Sampled {
    pub token: u32,
    pub logprob: f32,
}

/// One token after the reasoning. A token that the grammar forced has a log-probability of 0.
#[derive(Debug)]
pub struct TokenLogprob {
    /// It may be a part of a character.
    pub bytes: Vec<u8>,
    pub logprob: f32,
}

#[derive(Debug)]
pub struct Outcome {
    pub text: String,
    pub reasoning: String,
    pub tool_calls: Vec<ToolCall>,
    pub citations: Vec<Citation>,
    pub finish: Finish,
    /// The string of `stop` that ended it, if one did.
    pub stop: Option<String>,
    pub tokens: usize,
    /// How many of `tokens` are reasoning.
    pub reasoning_tokens: usize,
    /// `None` unless they were asked for.
    pub logprobs: Option<Vec<TokenLogprob>>,
}

#[derive(Clone)]
enum Phase {
    Reasoning {
        close: u32,
        mask: Mask,
        budget: usize,
    },
    /// The blank line that follows the reasoning is due.
    Reasoned,
    Answer,
    /// Tool calls are being written. It holds every byte since the first call opened.
    Calls(Vec<u8>),
}

/// The state of a reply. A clone advances independently, which is how draft tokens are tried.
#[derive(Clone)]
pub struct Reply {
    compiler: Arc<Compiler>,
    grammar: Arc<Grammar>,
    matcher: Option<Matcher>,
    phase: Phase,
    reasoning: Text,
    text: Text,
    /// Whether streaming is held back, because `uniqueItems` may still remove repeated items from the text.
    held: bool,
    numerals: Numerals,
    tokens: usize,
    reasoning_tokens: usize,
    max_tokens: usize,
    finish: Option<Finish>,
    stop: Option<String>,
    /// The tokens after the reasoning, if log-probabilities were asked for.
    written: Option<Vec<Sampled>>,
}

impl Reply {
    pub fn new(compiler: Arc<Compiler>, mut grammar: Grammar, options: ReplyOptions) -> Result<Self> {
        let ReplyOptions { max_tokens, mut stop, think, max_reasoning_tokens, logprobs } = options;
        // Clients list special tokens, such as the one that ends a turn. Those cut no constrained output short.
        let is_special = |stop: &str| compiler.vocabulary.markup(stop).is_some();
        stop.retain(|stop| !(stop.is_empty() || (grammar.constrained && is_special(stop))));
        if grammar.constrained && !stop.is_empty() {
            refuse!("`stop` could cut a constrained output short; leave out one or the other");
        }
        if stop.len() > MAX_STOPS || stop.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            refuse!("`stop` takes at most {MAX_STOPS} strings of at most {MAX_STOP_BYTES} bytes");
        }
        let phase = match compiler.vocabulary.markup(THINK_CLOSE).filter(|_| think) {
            None => Phase::Answer,
            Some(close) => {
                let mut mask = (*compiler.free.0).clone();
                compiler.ends.iter().for_each(|&end| mask.disallow_token(end));
                mask.allow_token(close);
                let budget = max_reasoning_tokens.filter(|&budget| budget < max_tokens).unwrap_or(max_tokens / 2);
                Phase::Reasoning { close, mask: Mask(Arc::new(mask)), budget }
            }
        };
        let has_tools = !grammar.tools.is_empty();
        let marker = (has_tools && compiler.call_tokens().is_none()).then_some((CALL_OPEN, grammar.constrained));
        let text = Text::new(stop, marker, has_tools && !grammar.constrained);
        let reasoning = Text::new(Vec::new(), None, true);
        let numerals = Numerals::default();
        let held = grammar.answer.as_ref().is_some_and(Schema::has_sets);
        let matcher = grammar.matcher.take();
        Ok(Self {
            compiler,
            grammar: Arc::new(grammar),
            matcher,
            phase,
            reasoning,
            text,
            held,
            numerals,
            tokens: 0,
            reasoning_tokens: 0,
            max_tokens,
            finish: None,
            stop: None,
            written: logprobs.then(Vec::new),
        })
    }

    /// Accepts the sampled token, if there is one, and then all the tokens that are forced. Returns them in order.
    pub(crate) fn advance(&mut self, chosen: Option<Sampled>) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        if let Some(chosen) = chosen {
            self.accept(chosen)?;
            tokens.push(chosen.token);
        }
        while !self.is_over() {
            let mut forced = self.forced()?;
            forced.truncate(self.max_tokens - self.tokens);
            if matches!(self.phase, Phase::Reasoned) {
                self.tokens += forced.len();
                self.phase = Phase::Answer;
            } else if forced.is_empty() {
                break;
            } else {
                forced.iter().try_for_each(|&token| self.accept(Sampled { token, logprob: 0.0 }))?;
            }
            tokens.extend(forced);
        }
        Ok(tokens)
    }

    fn forced(&mut self) -> Result<Vec<u32>> {
        let vocabulary = &self.compiler.vocabulary;
        Ok(match (&self.phase, &mut self.matcher) {
            (Phase::Reasoning { budget, .. }, _) if self.tokens < *budget => Vec::new(),
            (Phase::Reasoning { close, .. }, _) => [vocabulary.encode("\n")?, vec![*close]].concat(),
            (Phase::Reasoned, _) => vocabulary.encode("\n\n")?,
            (_, None) => Vec::new(),
            (_, Some(matcher)) => matcher.forced(),
        })
    }

    /// The token mask for the next position. Call [`Self::advance`] first.
    pub(crate) fn mask(&mut self) -> Result<Mask> {
        let numeral_is_full = self.in_json() && self.numerals.is_full();
        let mut mask = match (&self.phase, &mut self.matcher) {
            (Phase::Reasoning { mask, .. }, _) => return Ok(mask.clone()),
            (_, None) => return Ok(self.compiler.free.clone()),
            (_, Some(matcher)) => matcher.mask()?,
        };
        if numeral_is_full {
            let whole = mask.clone();
            mask.sub(&self.compiler.digits);
            mask = if mask.is_zero() { whole } else { mask };
        }
        Ok(Mask(Arc::new(mask)))
    }

    fn accept(&mut self, sampled @ Sampled { token, .. }: Sampled) -> Result<()> {
        if self.finish.is_some() {
            return Ok(());
        }
        self.tokens += 1;
        let compiler = self.compiler.clone();
        let bytes = compiler.vocabulary.bytes(token);
        self.reasoning_tokens += usize::from(matches!(self.phase, Phase::Reasoning { .. }));
        match &mut self.phase {
            Phase::Reasoning { close, .. } if token == *close => self.phase = Phase::Reasoned,
            Phase::Reasoning { .. } | Phase::Reasoned => drop(self.reasoning.push(bytes)),
            _ if compiler.ends.contains(&token) => self.finish = Some(Finish::Stop),
            _ => {
                if let Some(written) = &mut self.written {
                    written.push(sampled);
                }
                self.write(token, bytes)?;
            }
        }
        Ok(())
    }

    fn write(&mut self, token: u32, bytes: &[u8]) -> Result<()> {
        let opens_call =
            !self.grammar.tools.is_empty() && self.compiler.call_tokens().is_some_and(|(open, _)| token == open);
        if self.in_json() {
            self.numerals.push(bytes);
        }
        match &mut self.phase {
            Phase::Calls(calls) => calls.extend(bytes),
            _ if opens_call || self.grammar.must_call => self.phase = Phase::Calls(bytes.to_vec()),
            _ => match self.text.push(bytes) {
                Some(Found::Stop(stop)) => {
                    self.finish = Some(Finish::Stop);
                    self.stop = Some(stop);
                }
                Some(Found::Marker(calls)) => self.phase = Phase::Calls(calls),
                None => {}
            },
        }
        if let Some(matcher) = &mut self.matcher {
            matcher.consume(token)?;
            if matcher.is_finished() {
                self.finish = Some(Finish::Stop);
            }
        }
        Ok(())
    }

    /// Whether a grammar constrains the reply. If so, a token mask can take long enough to hold up the device.
    pub fn has_grammar(&self) -> bool {
        self.matcher.is_some()
    }

    /// Whether it may have no token at all, so that the call only caches its prompt.
    pub fn has_no_room(&self) -> bool {
        self.max_tokens == 0
    }

    pub(crate) fn is_in_a_quote(&self) -> bool {
        self.matcher.as_ref().is_some_and(Matcher::is_in_a_quote)
    }

    pub(crate) fn vocabulary(&self) -> &Arc<Vocabulary> {
        &self.compiler.vocabulary
    }

    /// Each source as a JSON string would quote it, in a fixed order.
    pub(crate) fn quotable_sources(&self) -> impl Iterator<Item = &Source> {
        let sources: BTreeMap<_, _> = self.grammar.sources.iter().collect();
        sources.into_values().map(Arc::as_ref)
    }

    fn in_json(&self) -> bool {
        self.grammar.answer.is_some() || matches!(self.phase, Phase::Calls(_))
    }

    pub(crate) fn is_over(&mut self) -> bool {
        if self.finish.is_none() && self.tokens >= self.max_tokens {
            self.finish = Some(Finish::Length);
        }
        self.finish.is_some()
    }

    /// The reasoning or text that has become final since the last call, merged into one piece.
    pub fn take_piece(&mut self) -> Option<Piece> {
        let text = || (!self.held).then(|| self.text.take()).flatten().map(Piece::Text);
        self.reasoning.take().map(Piece::Reasoning).or_else(text)
    }

    /// Ends the reply. [`Self::take_piece`] then gives the last of its text.
    pub fn finish(&mut self) -> Outcome {
        let mut finish = self.finish.unwrap_or(Finish::Length);
        let mut tool_calls = Vec::new();
        let mut citations = Vec::new();
        if let Phase::Calls(written) = &self.phase {
            let written = String::from_utf8_lossy(written);
            tool_calls = calls::parse(&written, &self.grammar, &mut citations).unwrap_or_else(|checked| {
                finish = Finish::Length;
                checked
            });
            match finish {
                // A regex or grammar allowed text that only began like a call.
                Finish::Stop if tool_calls.is_empty() => self.text.append(&written),
                Finish::Stop => finish = Finish::ToolCalls,
                _ => {}
            }
        }
        self.text.flush(!matches!(self.phase, Phase::Calls(_)));
        self.reasoning.flush(false);
        let held = std::mem::take(&mut self.held);
        if let (Some(schema), Finish::Stop) = (&self.grammar.answer, finish) {
            match held.then(|| schema.settle(self.text.whole())) {
                Some(Ok(settled)) => self.text.replace(settled),
                // The output nests too deep to check `uniqueItems`, so it is not reported as complete.
                Some(Err(_)) => finish = Finish::Length,
                None => {}
            }
            citations = schema.cite(self.text.whole(), "", &self.grammar.sources);
        }
        let text = self.text.whole().into();
        let reasoning = self.reasoning.whole().into();
        let spelt =
            |Sampled { token, logprob }| TokenLogprob { bytes: self.compiler.vocabulary.bytes(token).into(), logprob };
        Outcome {
            logprobs: self.written.take().map(|written| written.into_iter().map(spelt).collect()),
            text,
            reasoning,
            tool_calls,
            citations,
            finish,
            stop: self.stop.take(),
            tokens: self.tokens,
            reasoning_tokens: self.reasoning_tokens,
        }
    }
}
