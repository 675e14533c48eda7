//! Whole generations, through the engine and its scheduler.

use super::Figure;
use anyhow::Result;
use futures::future::try_join_all;
use std::time::Instant;
use vivad_engine::{Constraint, Engine, GenerateRequest, Generated, Llm, Message, Role, Sampling};

/// A model cannot complete this schema within `max_tokens`, and nearly every token needs a new token mask.
const SCHEMA: &str =
    r#"{"type": "object", "required": ["summary"], "properties": {"summary": {"type": "string", "minLength": 4000}}}"#;

/// `digits` sets the prompt's length: each digit is one token in the vocabulary of every profile's model.
fn request(digits: &str, question: usize, max_tokens: usize) -> GenerateRequest {
    let content = format!("{digits}\n{question}. Write a long story about the sea.");
    GenerateRequest {
        messages: vec![Message { role: "user".into(), content, ..Message::default() }],
        sampling: Sampling { temperature: Some(0.0), ..Sampling::default() },
        max_tokens: Some(max_tokens),
        // These figures are for one token a step. `drafting.rs` measures speculative decoding.
        max_draft_tokens: Some(0),
        ..GenerateRequest::default()
    }
}

async fn run(engine: &Engine, requests: Vec<GenerateRequest>) -> Result<(Vec<Generated>, f64)> {
    let start = Instant::now();
    let done = try_join_all(
        requests.into_iter().map(async |request| engine.front::<Llm>()?.generate(request).await?.run(None).await),
    )
    .await?;
    Ok((done.into_iter().map(|done| done.value).collect(), start.elapsed().as_secs_f64()))
}

/// The best time per output token, in seconds. The time to the first token is measured separately and subtracted.
async fn pace(engine: &Engine, sequences: usize, schema: Option<&str>) -> Result<f64> {
    let length = ((3000.0 / (engine.costs().decode.fixed_ms + engine.costs().decode.unit_ms)) as usize).clamp(12, 64);
    let items =
        || engine.status().roles.iter().filter(|role| role.role == Role::Llm).map(|role| role.items).sum::<u64>();
    let timed = async |max_tokens| {
        let mut requests: Vec<_> = (0..sequences).map(|question| request("", question, max_tokens)).collect();
        requests
            .iter_mut()
            .for_each(|request| request.rules.constraint = schema.map(|schema| Constraint::JsonSchema(schema.into())));
        let before = items();
        run(engine, requests).await.map(|(_, seconds)| (seconds, (items() - before) as f64))
    };
    // The schema forces some tokens before the first choice.
    let lead = if schema.is_some() { 14 } else { 1 };
    timed(lead).await?;
    let mut short = (f64::INFINITY, 0.0);
    let mut long = (f64::INFINITY, 0.0);
    for _ in 0..3 {
        for (best, max_tokens) in [(&mut short, lead), (&mut long, lead + length)] {
            *best = std::cmp::min_by(*best, timed(max_tokens).await?, |a, b| a.0.total_cmp(&b.0));
        }
    }
    Ok((long.0 - short.0) / (long.1 - short.1))
}

pub async fn generation(engine: &Engine) -> Result<Vec<Figure>> {
    let one = pace(engine, 1, None).await?;
    let bound = pace(engine, 1, Some(SCHEMA)).await?;
    let eight = pace(engine, 8, None).await?;
    Ok(vec![
        Figure::new("llm: 8 sequences", "tokens/s", eight, ("1 sequence", Ok(one)), f64::recip),
        Figure::new("llm: with a schema", "ms a token", bound, ("no schema", Ok(one)), |seconds| seconds * 1000.0),
    ])
}

pub async fn prefix(engine: &Engine) -> Result<Figure> {
    let digits = "0123456789".repeat(600);
    let (_, cold) = run(engine, vec![request(&digits, 1, 1)]).await?;
    let (done, warm) = run(engine, vec![request(&digits, 2, 1)]).await?;
    let name = format!("llm: first token, {} cached", done[0].cached_tokens);
    Ok(Figure::new(&name, "ms", warm, ("none cached", Ok(cold)), |seconds| seconds * 1000.0))
}
