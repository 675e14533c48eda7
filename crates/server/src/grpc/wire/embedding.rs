use super::known;
use vivad_engine::{Embedding, Overflow, Result};
use vivad_proto::{embed_request, embed_response};

pub fn overflow(value: i32) -> Result<Overflow> {
    Ok(match known(value, "overflow")? {
        embed_request::Overflow::Truncate => Overflow::Truncate,
        embed_request::Overflow::Reject => Overflow::Reject,
        embed_request::Overflow::Unspecified | embed_request::Overflow::Average => Overflow::Average,
        embed_request::Overflow::Split => Overflow::Split,
    })
}

pub fn embedding(Embedding { values, tokens, truncated, passages }: Embedding) -> embed_response::Embedding {
    let passages = passages.into_iter().map(|(range, values)| embed_response::Passage {
        values,
        start: range.start as u32,
        end: range.end as u32,
    });
    embed_response::Embedding { values, tokens: tokens as u32, truncated, passages: passages.collect() }
}
