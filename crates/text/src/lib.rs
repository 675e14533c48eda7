//! Tokens, chat templates, grammars, tool calls, citations and passages. No tensors.
//!
//! It depends on no other vivad crate. No error here quotes a message, a source or an output.

mod bm25;
mod chat;
mod draft;
mod grammar;
mod json;
mod kept;
mod matcher;
mod memo;
mod outline;
mod passages;
mod posting;
mod quote;
mod reply;
mod sampling;
mod schema;
mod source;
mod span;
mod text_file;
mod vocabulary;

pub use bm25::{Matches, Query};
pub use chat::{Chat, ChatTemplate, Message, Tool, ToolCall, ToolError, lift_function};
pub use draft::{Guide, NextTokens};
pub use grammar::{Compiler, Constraint, Grammar, GrammarLimits, Rules, ToolChoice};
pub use json::{JsonShape, parse_json};
pub use memo::Memo;
pub use passages::{Passage, SentenceTokenizer};
pub use posting::without_boilerplate;
pub use reply::{Finish, Outcome, Piece, Reply, ReplyOptions, Sampled, TokenLogprob};
pub use sampling::{Choice, MAX_PENALTIES, Mask, Penalty, Sampling, SamplingParams};
pub use schema::{Citation, Said};
pub use span::{Span, SurrogatePairs};
pub use text_file::read_text;
pub use vocabulary::{GgufVocabulary, Vocabulary};

#[derive(Debug, thiserror::Error)]
pub enum TextError {
    /// The request is at fault.
    #[error("{0}")]
    Invalid(String),
    /// The prompt does not fit the context. Frameworks look for these words, and then shorten it.
    #[error("the prompt is too long: {0}")]
    TooLong(String),
    /// The model's files are at fault.
    #[error("{0}")]
    Model(String),
}

type Result<T, E = TextError> = std::result::Result<T, E>;

macro_rules! refuse {
    ($($message:tt)*) => { return Err($crate::TextError::Invalid(format!($($message)*))) };
}
pub(crate) use refuse;

fn bad_tokenizer(error: impl std::fmt::Display) -> TextError {
    TextError::Model(format!("the tokenizer cannot be read: {error}"))
}

/// Discards the tokenizer's own message, which could quote the text.
fn cannot_tokenize<E>(_: E) -> TextError {
    TextError::Invalid("the model's tokenizer cannot read the text".into())
}
