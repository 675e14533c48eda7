use crate::{fixtures::*, harness::*};
use futures::future::join_all;
use std::time::Duration;
use tonic::Code;
use vivad_proto::{generate_request::Constraint, generate_stream_response::Event, *};

async fn qwen3(more: &str) -> Server {
    Server::start(&(table("llm", "qwen3") + "file = 'model.gguf'\n" + more)).await
}

/// The streamed text and reasoning, and the last message.
pub async fn streamed(server: &Server, request: GenerateRequest) -> (String, String, GenerateResponse) {
    let mut replies = server.client().generate_stream(request).await.unwrap().into_inner();
    let mut text = String::new();
    let mut reasoning = String::new();
    loop {
        match replies.message().await.unwrap().unwrap().event.unwrap() {
            Event::Text(piece) => text += &piece,
            Event::Reasoning(piece) => reasoning += &piece,
            Event::Done(done) => return (text, reasoning, done),
        }
    }
}

#[tokio::test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
async fn smollm2s_first_32_greedy_tokens_match_transformers() {
    let server = Server::start(SMOLLM2).await;
    for case in expected("smollm2_text").as_array().unwrap() {
        let reply = server.generate(ask(case["prompt"].as_str().unwrap(), 32)).await.unwrap();
        let usage = reply.usage.unwrap();
        assert_eq!(
            [&case["text"], &case["prompt_tokens"], &case["tokens"]],
            serde_json::json!([reply.text, usage.prompt_tokens, usage.completion_tokens])
                .as_array()
                .unwrap()
                .iter()
                .collect::<Vec<_>>()[..]
        );
    }
}

#[tokio::test]
async fn replies_in_a_batch_and_from_the_cache_are_those_that_come_alone() {
    let request = |index| ask(&format!("{} {index}", "같은 안내문입니다. ".repeat(40)), 40);
    let mut alone = Vec::new();
    for index in 0..3 {
        alone.push(qwen3("").await.generate(request(index)).await.unwrap());
    }
    let server = qwen3("").await;
    let together = join_all((0..8).map(async |index| server.generate(request(index)).await.unwrap())).await;
    assert!(alone.iter().zip(&together).all(|(alone, together)| alone.text == together.text && !alone.text.is_empty()));
    let computed =
        together.iter().map(|reply| reply.usage.unwrap()).map(|usage| usage.prompt_tokens - usage.cached_tokens);
    assert!(
        computed.sum::<u32>() < alone[0].usage.unwrap().prompt_tokens + 8 * 48,
        "the prefix was computed more than once"
    );
    let status = server.status().await;
    assert!(
        status.models[0].items > status.models[0].batches
            && status.models[0].provenance.as_ref().unwrap().precision == "Q4_K_M"
    );
}

#[tokio::test]
async fn a_stream_is_whole_characters_that_add_up_to_the_reply() {
    let server = qwen3("").await;
    for seed in 0..20 {
        let (text, _, done) = streamed(&server, sampled(seed, 80)).await;
        assert!(
            text == done.text
                && !text.contains(['\u{fffd}'])
                && text == server.generate(sampled(seed, 80)).await.unwrap().text
        );
    }
}

#[tokio::test]
async fn a_stop_string_ends_the_text_before_it() {
    let server = qwen3("").await;
    let whole = server.generate(sampled(1, 60)).await.unwrap().text;
    let stop = between(&whole, 20, 29);
    let (text, _, done) =
        streamed(&server, GenerateRequest { stop: vec!["never".into(), stop.clone()], ..sampled(1, 60) }).await;
    assert_eq!(
        (&*text, &*done.text, done.finish_reason()),
        (&whole[..whole.find(&stop).unwrap()], &*text, FinishReason::Stop)
    );
}

#[tokio::test]
async fn reasoning_comes_apart_and_the_constraint_starts_after_it() {
    let server = qwen3("").await;
    for seed in 0..10 {
        let constraint = Some(Constraint::Regex("(예|아니요)".into()));
        let request = GenerateRequest { think: true, max_reasoning_tokens: 30, constraint, ..sampled(seed, 60) };
        let (text, reasoning, done) = streamed(&server, request).await;
        assert!(["예", "아니요"].contains(&text.as_str()) && done.finish_reason() == FinishReason::Stop, "{done:?}");
        assert!(!reasoning.is_empty() && reasoning == done.reasoning && !reasoning.contains("think>"));
        let plain = server.generate(sampled(seed, 300)).await.unwrap();
        assert!(plain.reasoning.is_empty() && !plain.text.contains("think>"));
    }
}

#[tokio::test]
async fn a_prompt_must_fit_the_context_and_output_stops_there() {
    let server = qwen3("context = 100").await;
    let request = |digits| GenerateRequest { messages: vec![message("user", &"1".repeat(digits))], ..endless(500) };
    let first = server.generate(request(1)).await.unwrap();
    let Usage { prompt_tokens, completion_tokens, .. } = first.usage.unwrap();
    assert_eq!((prompt_tokens + completion_tokens, first.finish_reason()), (100, FinishReason::Length));
    let room = 101 - prompt_tokens as usize;
    assert_eq!(server.generate(request(room)).await.unwrap().finish_reason(), FinishReason::Length);
    refused(server.generate(request(room + 1)).await, Code::InvalidArgument, &["101", "100"]);
    refused(server.generate(request(30 << 20)).await, Code::InvalidArgument, &["more than", "100"]);
}

#[tokio::test]
async fn bad_requests_are_refused_before_any_token() {
    let server = qwen3("").await;
    let base = || ask("hello", 5);
    for (request, word) in [
        (GenerateRequest::default(), "messages"),
        (GenerateRequest { messages: vec![message("robot", "")], ..base() }, "role"),
        (
            GenerateRequest {
                sampling: Some(Sampling { temperature: Some(f32::NAN), ..Default::default() }),
                ..base()
            },
            "temperature",
        ),
        (GenerateRequest { sampling: Some(Sampling { top_p: Some(1.5), ..Default::default() }), ..base() }, "top_p"),
        (GenerateRequest { stop: vec!["x".into()], ..endless(5) }, "stop"),
        (GenerateRequest { priority: 9, ..base() }, "priority"),
    ] {
        refused(server.generate(request).await, Code::InvalidArgument, &[word]);
    }
    assert_eq!(server.status().await.models[0].batches, 0);
}

#[tokio::test]
async fn a_caller_that_leaves_or_runs_out_of_time_gives_its_blocks_back() {
    let server = qwen3("").await;
    let steps = async || server.status().await.models[0].items;
    let mut stream = server.client().generate_stream(endless(4000)).await.unwrap().into_inner();
    stream.message().await.unwrap();
    assert!((1..4000).contains(&server.status().await.kv_tokens_used), "`max_tokens` reserves nothing");
    drop(stream);
    until(async || server.status().await.kv_tokens_used == 0).await;

    let hurried = || {
        let mut request = tonic::Request::new(endless(4000));
        request.set_timeout(Duration::from_millis(100));
        request
    };
    assert!(server.client().generate(hurried()).await.is_err());
    let ended = async {
        let mut stream = server.client().generate_stream(hurried()).await?.into_inner();
        while stream.message().await?.is_some() {}
        Ok::<_, tonic::Status>(())
    };
    assert!(ended.await.is_err());
    until(async || server.status().await.kv_tokens_used == 0).await;
    assert!(steps().await < 3000, "a call ran on to its end");
}

#[tokio::test]
async fn calls_that_outgrow_the_cache_together_are_preempted_and_write_what_they_write_alone() {
    let server = qwen3("context = 128").await;
    assert_eq!(server.status().await.kv_tokens_total, 1024);
    let request = |index: i32| GenerateRequest {
        priority: index % 2,
        messages: vec![message("user", &index.to_string())],
        ..endless(80)
    };
    let replies = join_all((0..40).map(|index| server.generate(request(index)))).await;
    for (index, reply) in (0..).zip(replies.into_iter().map(Result::unwrap)) {
        let usage = reply.usage.unwrap();
        assert!(usage.completion_tokens == 80 && usage.cached_tokens < usage.prompt_tokens);
        assert_eq!(reply.text, server.generate(request(index)).await.unwrap().text);
    }
}

#[tokio::test]
async fn forced_tokens_are_not_counted_as_cached_prompt_tokens() {
    let server = Server::start(&table("llm", "qwen3")).await;
    let key = "a long key ".repeat(20);
    let schema = serde_json::json!({"type": "object", "required": [key], "properties": {&key: {"type": "boolean"}}});
    server.generate(with_schema(&schema, ask("?", 500))).await.unwrap();
    let again = server.generate(with_schema(&schema, ask("?", 500))).await.unwrap().usage.unwrap();
    assert_eq!(again.cached_tokens, again.prompt_tokens);
}

#[tokio::test]
async fn only_calls_with_the_same_salt_share_cached_tokens() {
    let server = Server::start(&table("llm", "qwen3")).await;
    let mut hits = Vec::new();
    for salt in ["a", "b", "", "a", ""] {
        let request = GenerateRequest { cache_salt: salt.into(), ..ask(&"같은 질문 ".repeat(10), 1) };
        hits.push(server.generate(request).await.unwrap().usage.unwrap().cached_tokens > 0);
    }
    assert_eq!(hits, [false, false, false, true, true]);
}

#[tokio::test]
async fn each_penalty_keeps_a_reply_from_repeating_itself() {
    let server = Server::start(&table("llm", "qwen3")).await;
    let distinct_letters = async |sampling: Sampling| {
        let constraint = Some(generate_request::Constraint::Regex("[0-9]{10}".into()));
        let sampling = Some(Sampling { temperature: Some(0.0), ..sampling });
        let text = server.generate(GenerateRequest { constraint, sampling, ..ask("Count.", 20) }).await.unwrap().text;
        text.chars().collect::<std::collections::HashSet<_>>().len()
    };
    let plain = distinct_letters(Sampling::default()).await;
    assert!(plain < 10);
    assert_eq!(distinct_letters(Sampling { presence_penalty: Some(100.0), ..Default::default() }).await, 10);
    assert_eq!(distinct_letters(Sampling { frequency_penalty: Some(100.0), ..Default::default() }).await, 10);
    assert!(distinct_letters(Sampling { repetition_penalty: Some(100.0), ..Default::default() }).await > plain);
}

#[tokio::test]
async fn a_reply_may_take_the_rest_of_the_context_unless_the_operator_limits_it() {
    let llm = format!("{}context = 1536\n", table("llm", "qwen3"));
    let reply = Server::start(&llm).await.generate(endless(0)).await.unwrap();
    let usage = reply.usage.unwrap();
    assert_eq!((usage.prompt_tokens + usage.completion_tokens, &reply.provenance.unwrap().kv_cache[..]), (1536, "f32"));
    let limited = Server::start(&format!("limits.reply_tokens = 9\n{llm}")).await;
    for asked in [0, 100] {
        let reply = limited.generate(endless(asked)).await.unwrap();
        assert_eq!((reply.finish_reason(), reply.usage.unwrap().completion_tokens), (FinishReason::Length, 9));
    }
}
