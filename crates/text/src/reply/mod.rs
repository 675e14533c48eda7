//! One reply as it is written: what may come next, and what the tokens so far amount to.

mod calls;
mod numerals;
mod text;

use crate::{
    Citation, Compiler, Grammar, Mask, Result, TextError, ToolCall,
    chat::{CALL_OPEN, THINK_CLOSE},
    refuse,
    schema::Schema,
};
use numerals::Numerals;
use std::sync::Arc;
use text::{Found, Text};

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

pub enum Guidance {
    Sample(Mask),
    /// These tokens are certain. The reply has taken them already.
    Force(Vec<u32>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finish {
    Stop,
    Length,
    ToolCalls,
}

pub enum Piece {
    Reasoning(String),
    Text(String),
}

#[derive(Default)]
pub struct ReplyOptions {
    pub max_tokens: usize,
    pub stop: Vec<String>,
    /// The prompt has opened the reasoning.
    pub think: bool,
    pub max_reasoning_tokens: Option<usize>,
}

#[derive(Debug)]
pub struct Outcome {
    pub text: String,
    pub reasoning: String,
    pub tool_calls: Vec<ToolCall>,
    pub citations: Vec<Citation>,
    pub finish: Finish,
    pub tokens: usize,
}

enum Phase {
    Reasoning {
        close: u32,
        mask: Mask,
        budget: usize,
    },
    /// The blank line that follows the reasoning is due.
    Reasoned,
    Answer,
    /// With everything written since the first call opened.
    Calls(Vec<u8>),
}

pub struct Reply {
    compiler: Arc<Compiler>,
    grammar: Grammar,
    phase: Phase,
    reasoning: Text,
    text: Text,
    /// The text may yet lose repeated items, so none of it is final.
    held: bool,
    numerals: Numerals,
    tokens: usize,
    max_tokens: usize,
    finish: Option<Finish>,
}

impl Reply {
    pub fn new(compiler: Arc<Compiler>, grammar: Grammar, options: ReplyOptions) -> Result<Self> {
        let ReplyOptions { max_tokens, mut stop, think, max_reasoning_tokens } = options;
        stop.retain(|stop| !stop.is_empty());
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
        let (reasoning, numerals) = (Text::new(Vec::new(), None, true), Numerals::default());
        let held = grammar.answer.as_ref().is_some_and(Schema::has_sets);
        Ok(Self { compiler, grammar, phase, reasoning, text, held, numerals, tokens: 0, max_tokens, finish: None })
    }

    /// `None` once the reply is over. After [`Guidance::Sample`], pass the token to [`Self::accept`].
    pub fn guidance(&mut self) -> Result<Option<Guidance>> {
        if self.is_over() {
            return Ok(None);
        }
        let in_json = self.in_json();
        let mut forced = match (&self.phase, &mut self.grammar.matcher) {
            (Phase::Reasoning { mask, budget, .. }, _) if self.tokens < *budget => {
                return Ok(Some(Guidance::Sample(mask.clone())));
            }
            (Phase::Reasoning { close, .. }, _) => [self.compiler.vocabulary.encode("\n")?, vec![*close]].concat(),
            (Phase::Reasoned, _) => self.compiler.vocabulary.encode("\n\n")?,
            (_, None) => return Ok(Some(Guidance::Sample(self.compiler.free.clone()))),
            (_, Some(matcher)) => match matcher.compute_ff_tokens() {
                forced if !forced.is_empty() => forced,
                _ => {
                    let mut mask = matcher.compute_mask_or_eos().map_err(lost)?;
                    if in_json && self.numerals.is_full() {
                        let whole = mask.clone();
                        mask.sub(&self.compiler.digits);
                        mask = if mask.is_zero() { whole } else { mask };
                    }
                    return Ok(Some(Guidance::Sample(Mask(Arc::new(mask)))));
                }
            },
        };
        forced.truncate(self.max_tokens - self.tokens);
        if matches!(self.phase, Phase::Reasoned) {
            (self.tokens, self.phase) = (self.tokens + forced.len(), Phase::Answer);
        } else {
            forced.iter().try_for_each(|&token| self.accept(token))?;
        }
        Ok((!self.is_over()).then_some(Guidance::Force(forced)))
    }

    pub fn accept(&mut self, token: u32) -> Result<()> {
        if self.finish.is_some() {
            return Ok(());
        }
        self.tokens += 1;
        let compiler = self.compiler.clone();
        let bytes = compiler.vocabulary.bytes(token);
        match &mut self.phase {
            Phase::Reasoning { close, .. } if token == *close => self.phase = Phase::Reasoned,
            Phase::Reasoning { .. } | Phase::Reasoned => drop(self.reasoning.push(bytes)),
            _ if compiler.ends.contains(&token) => self.finish = Some(Finish::Stop),
            _ => self.write(token, bytes)?,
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
                Some(Found::Stop) => self.finish = Some(Finish::Stop),
                Some(Found::Marker(calls)) => self.phase = Phase::Calls(calls),
                None => {}
            },
        }
        if let Some(matcher) = &mut self.grammar.matcher {
            matcher.consume_token(token).map_err(lost)?;
            if matcher.is_stopped() {
                if !matcher.stop_reason().is_ok() {
                    return Err(lost(()));
                }
                self.finish = Some(Finish::Stop);
            }
        }
        Ok(())
    }

    /// With one, guidance can take long enough to block.
    pub fn has_grammar(&self) -> bool {
        self.grammar.matcher.is_some()
    }

    fn in_json(&self) -> bool {
        self.grammar.answer.is_some() || matches!(self.phase, Phase::Calls(_))
    }

    fn is_over(&mut self) -> bool {
        if self.finish.is_none() && self.tokens >= self.max_tokens {
            self.finish = Some(Finish::Length);
        }
        self.finish.is_some()
    }

    /// What has become final since the last call. Taken late, pieces come merged.
    pub fn take_piece(&mut self) -> Option<Piece> {
        let text = || (!self.held).then(|| self.text.take()).flatten().map(Piece::Text);
        self.reasoning.take().map(Piece::Reasoning).or_else(text)
    }

    /// Ends the reply. [`Self::take_piece`] then gives the last of its text.
    pub fn finish(&mut self) -> Outcome {
        let mut finish = self.finish.unwrap_or(Finish::Length);
        let (mut tool_calls, mut citations) = (Vec::new(), Vec::new());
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
                // It nests too deep to be checked, so it is not called complete.
                Some(Err(_)) => finish = Finish::Length,
                None => {}
            }
            citations = schema.cite(self.text.whole(), "", &self.grammar.sources);
        }
        let (text, reasoning) = (self.text.whole().into(), self.reasoning.whole().into());
        Outcome { text, reasoning, tool_calls, citations, finish, tokens: self.tokens }
    }
}

/// The matcher's own message could quote the output.
fn lost<E>(_: E) -> TextError {
    TextError::Invalid("the constraint became too complex to follow, or reached a dead end; simplify it".into())
}
