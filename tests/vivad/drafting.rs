use crate::harness::*;
use futures::future::join_all;
use serde_json::json;
use std::collections::BTreeMap;
use vivad_proto::{generate_request::Constraint, *};

const SOURCE: &str = "I built the payment service and ran it for three years. \"Fast\" was our motto. \
                      저는 결제 시스템을 만들었고, 작은 팀을 이끌었습니다. I built the search service too.";

/// Three words to choose from, which the prompt has in every order. Drafts are always at hand, and often wrong.
pub fn repetitive(seed: u64, max_tokens: u32) -> GenerateRequest {
    GenerateRequest {
        messages: vec![message("user", "aaa, bbb, ccc, aaa, ccc, bbb, aaa, aaa, bbb, bbb, ccc, ccc, aaa")],
        constraint: Some(Constraint::Regex("((aaa|bbb|ccc), ){1000}".into())),
        ..sampled(seed, max_tokens)
    }
}

fn quotes(request: GenerateRequest) -> GenerateRequest {
    let quote = json!({"type": "string", "x-quote-from": "cv", "minLength": 40});
    let schema = json!({"type": "array", "items": quote, "minItems": 2, "maxItems": 2});
    GenerateRequest { sources: [("cv".into(), SOURCE.into())].into(), ..with_schema(schema, request) }
}

async fn with_and_without(config: &str) -> [Server; 2] {
    [Server::start(config).await, Server::start(&format!("{config}\nmax_draft_tokens = 0")).await]
}

async fn steps(server: &Server) -> u64 {
    server.status().await.models[0].items
}

#[tokio::test]
async fn drafts_change_no_reply_whether_greedy_sampled_penalised_or_bound() {
    let servers = with_and_without(&table("llm", "qwen3")).await;
    let penalised = |request: GenerateRequest| GenerateRequest {
        sampling: Some(Sampling {
            presence_penalty: Some(0.7),
            frequency_penalty: Some(0.1),
            repetition_penalty: Some(1.1),
            top_k: Some(5),
            top_p: Some(0.9),
            ..request.sampling.unwrap()
        }),
        ..request
    };
    let thinking = |request| GenerateRequest { think: true, max_reasoning_tokens: 9, ..request };
    let stopping = |request| GenerateRequest { stop: vec!["\n".into(), "ee".into()], ..request };
    let mut requests = vec![ask("Go on and on and on and on.", 120), quotes(ask(SOURCE, 400))];
    for seed in 0..6 {
        // The limits end some replies in the middle of a draft.
        let cut = 30 + seed as u32;
        requests.extend([repetitive(seed, cut), penalised(repetitive(seed, 60)), stopping(sampled(seed, 60))]);
        requests.extend([
            quotes(sampled(seed, cut)),
            penalised(quotes(sampled(seed, 400))),
            thinking(quotes(sampled(seed, 400))),
        ]);
    }
    let mut replies = Vec::new();
    for server in &servers {
        let mut alone = Vec::new();
        for request in &requests {
            alone.push(server.generate(request.clone()).await.unwrap());
        }
        let together =
            join_all(requests.iter().map(async |request| server.generate(request.clone()).await.unwrap())).await;
        let essence = |reply: GenerateResponse| {
            (reply.text, reply.reasoning, reply.finish_reason, reply.usage.unwrap().completion_tokens)
        };
        replies.extend([alone, together].map(|all| all.into_iter().map(essence).collect::<Vec<_>>()));
    }
    replies.iter().for_each(|all| assert_eq!(all, &replies[2]));
    assert!(steps(&servers[0]).await < steps(&servers[1]).await, "no draft was accepted");
}

/// The two sides have other seeds, so this holds the distributions together and not the single replies.
#[tokio::test]
async fn drafts_keep_the_sampled_distribution() {
    const REPLIES: u64 = 600;
    let servers = with_and_without(&table("llm", "qwen3")).await;
    let mut counts: BTreeMap<String, [f64; 2]> = BTreeMap::new();
    for (side, server) in servers.iter().enumerate() {
        for seed in 0..REPLIES {
            let constraint = Some(Constraint::Regex("((aaa|bbb|ccc), ){3}".into()));
            let request = GenerateRequest { constraint, ..repetitive(seed + side as u64 * REPLIES, 40) };
            counts.entry(server.generate(request).await.unwrap().text).or_default()[side] += 1.0;
        }
    }
    assert!(steps(&servers[0]).await < steps(&servers[1]).await, "no draft was accepted");
    // With 26 degrees of freedom at most, chance passes 54 once in a thousand times.
    let chi_square: f64 = counts.values().map(|[with, without]| (with - without).powi(2) / (with + without)).sum();
    assert!(counts.len() > 9 && chi_square < 54.0, "{chi_square} {counts:?}");
}

#[tokio::test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
async fn smollm2_writes_the_same_bound_quotes_at_two_and_a_half_tokens_a_step() {
    let source = include_str!("../../LICENSE").split_whitespace().skip(25).take(150).collect::<Vec<_>>().join(" ");
    let quote = json!({"type": "string", "x-quote-from": "terms", "minLength": 80, "maxLength": 300});
    let request = GenerateRequest {
        sources: [("terms".into(), source.clone())].into(),
        ..with_schema(quote, ask(&format!("{source}\n\nQuote what a legal entity is."), 200))
    };
    let [with, without] = with_and_without(SMOLLM2).await;
    let expected = without.generate(request.clone()).await.unwrap().text;
    // The first call's steps include its prefill.
    with.generate(GenerateRequest { max_tokens: 3, ..request.clone() }).await.unwrap();
    let before = steps(&with).await;
    let reply = with.generate(request).await.unwrap();
    let tokens_a_step = f64::from(reply.usage.unwrap().completion_tokens) / (steps(&with).await - before) as f64;
    assert!(reply.text == expected && tokens_a_step >= 2.5, "{tokens_a_step} {reply:?} {expected}");
}
