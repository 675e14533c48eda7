//! Whole replies with draft tokens and without, through the engine. The text is the same either way.

use super::Figure;
use anyhow::{Result, ensure};
use serde_json::json;
use std::time::Instant;
use vivad_engine::{Constraint, Engine, GenerateRequest, Llm, Message, Rules, Sampling};

const RESUME: &str = "I am a backend engineer with six years of experience in payments and logistics. \
At my last company I designed and built a settlement service that handled two million orders a day. \
I moved the service from a single database to a sharded cluster without any downtime for our merchants. \
I led a team of four engineers and reviewed most of the code that went into production. \
Before that I wrote the routing software for a delivery start-up and cut the average trip by a fifth. \
In my spare time I maintain a small open source library for parsing bank statements.";

const QUOTED: [&str; 3] = [
    "Quote the three sentences that best show this applicant's experience.",
    "Copy three full sentences from the resume, word for word.",
    "Which sentences of the resume describe what the applicant built? Quote them.",
];
const FREE: [&str; 3] = [
    "Write a story about the sea.",
    "Explain how a database index works.",
    "Suggest some interview questions for a backend engineer, and say why each is useful.",
];

fn request(content: String, rules: Rules, max_tokens: usize) -> GenerateRequest {
    GenerateRequest {
        messages: vec![Message { role: "user".into(), content, ..Message::default() }],
        rules,
        sampling: Sampling { temperature: Some(0.0), ..Sampling::default() },
        max_tokens: Some(max_tokens),
        ..GenerateRequest::default()
    }
}

fn quoted(question: &str) -> GenerateRequest {
    let quote = json!({"type": "string", "x-quote-from": "resume", "minLength": 60, "maxLength": 200});
    let schema =
        json!({"type": "object", "required": ["a", "b", "c"], "properties": {"a": quote, "b": quote, "c": quote}});
    let rules = Rules {
        constraint: Some(Constraint::JsonSchema(schema.to_string())),
        sources: [("resume".into(), RESUME.into())].into(),
        ..Rules::default()
    };
    request(format!("Resume:\n{RESUME}\n\n{question}"), rules, 300)
}

/// Free text is sampled, because a small model's greedy text repeats itself, which would inflate draft acceptance.
fn free(question: &str) -> GenerateRequest {
    let sampling =
        Sampling { temperature: Some(0.7), top_k: Some(20), top_p: Some(0.8), seed: Some(1), ..Sampling::default() };
    GenerateRequest { sampling, ..request(question.into(), Rules::default(), 96) }
}

#[derive(Clone, Copy, Default)]
struct Total {
    tokens: usize,
    steps: usize,
    seconds: f64,
}

/// Returns the totals with draft tokens and without. The two take turns at going first, so that drift in the machine's
/// speed affects both alike.
async fn compare(engine: &Engine, requests: [GenerateRequest; 3]) -> Result<[Total; 2]> {
    const ORDER: [usize; 8] = [0, 1, 1, 0, 1, 0, 0, 1];
    let mut totals = [Total::default(); 2];
    for request in requests {
        // A warm-up request, which puts the prompt in the prefix cache and the grammar in its own cache.
        engine
            .front::<Llm>()?
            .generate(GenerateRequest { max_tokens: Some(1), ..request.clone() })
            .await?
            .run(None)
            .await?;
        for side in ORDER {
            let start = Instant::now();
            let request = GenerateRequest { max_draft_tokens: [None, Some(0)][side], ..request.clone() };
            let done = engine.front::<Llm>()?.generate(request).await?.run(None).await?.value;
            totals[side].seconds += start.elapsed().as_secs_f64();
            totals[side].tokens += done.outcome.tokens;
            totals[side].steps += done.steps;
        }
    }
    ensure!(totals.iter().all(|total| total.steps > 0), "the model wrote nothing");
    Ok(totals)
}

pub async fn drafting(engine: &Engine) -> Result<Vec<Figure>> {
    let mut figures = Vec::new();
    for (kind, requests) in [("bound quotes", QUOTED.map(quoted)), ("free text", FREE.map(free))] {
        let [with, without] = compare(engine, requests).await?;
        let figure = |name: &str, unit, cost: fn(Total) -> f64| {
            Figure::new(&format!("llm: {kind}{name}"), unit, cost(with), ("no drafts", Ok(cost(without))), f64::recip)
        };
        figures.push(figure("", "tokens/s", |total| total.seconds / total.tokens as f64));
        figures.push(figure(", steps", "tokens/step", |total| total.steps as f64 / total.tokens as f64));
    }
    Ok(figures)
}
