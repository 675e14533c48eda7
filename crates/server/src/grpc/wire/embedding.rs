use super::{known, offsets, priority, unless_zero};
use crate::access::Caller;
use vivad_engine::{Embedding, Overflow, RankRequest, Ranked, Result};
use vivad_proto::{self as proto, embed_request, embed_response, rank_response};

pub fn overflow(value: i32) -> Result<Overflow> {
    Ok(match known(value, "overflow")? {
        embed_request::Overflow::Truncate => Overflow::Truncate,
        embed_request::Overflow::Reject => Overflow::Reject,
        embed_request::Overflow::Unspecified | embed_request::Overflow::Average => Overflow::Average,
        embed_request::Overflow::Split => Overflow::Split,
    })
}

pub fn embedding(Embedding { values, tokens, truncated, passages }: Embedding) -> embed_response::Embedding {
    let passages = passages.into_iter().map(|(span, values)| {
        let [start, end, start_utf16, end_utf16] = offsets(&span);
        embed_response::Passage { values, start, end, start_utf16, end_utf16 }
    });
    embed_response::Embedding { values, tokens: tokens as u32, truncated, passages: passages.collect() }
}

pub fn rank_request(request: proto::RankRequest, caller: Caller) -> Result<RankRequest> {
    Ok(RankRequest {
        query: request.query,
        documents: request.documents,
        by_passage: request.passages,
        top_n: unless_zero(request.top_n),
        priority: priority(request.priority)?,
        cache_owner: caller.0,
    })
}

pub fn ranked(Ranked { index, score, text, span }: Ranked) -> rank_response::Result {
    let [start, end, start_utf16, end_utf16] = offsets(&span);
    rank_response::Result { index: index as u32, score, text, start, end, start_utf16, end_utf16 }
}
