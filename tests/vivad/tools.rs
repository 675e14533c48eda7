use crate::{constraints::valid, generation::streamed, harness::*};
use serde_json::{Value, json};
use tonic::Code;
use vivad_proto::{generate_request::ToolChoice, *};

fn schemas() -> Value {
    json!({
        "검색": {"type": "object", "properties": {"who": {"type": "string", "x-quote-from": "s"}, "any": {"enum": [1.5, true]}}, "required": ["who", "any"]},
        "close": {"type": "object", "properties": {"note": {"const": "</tool_call> \"}"}}, "required": ["note"]},
    })
}

fn with_tools(choice: ToolChoice, request: GenerateRequest) -> GenerateRequest {
    let tool = |(name, schema): (&String, &Value)| Tool {
        name: name.clone(),
        description: "A tool.".into(),
        parameters_json: schema.to_string(),
    };
    let tools = schemas().as_object().unwrap().iter().map(tool).collect();
    let sources = [("s".into(), "지원자 둘".into())].into();
    GenerateRequest { tools, sources, tool_choice: choice.into(), ..request }
}

/// One model has tokens for the start and end of a call, and the other spells them out.
async fn servers() -> [Server; 2] {
    [Server::start(&table("llm", "qwen3")).await, Server::start(&table("llm", "llama/model.gguf")).await]
}

fn check(reply: &GenerateResponse) {
    for (index, call) in reply.tool_calls.iter().enumerate() {
        valid(&schemas()[&call.name], &call.arguments_json);
        let pointer = format!("/tool_calls/{index}/arguments/who");
        assert_eq!(reply.citations.iter().any(|citation| citation.pointer == pointer), call.name == "검색");
        assert!(reply.tool_calls[..index].iter().all(|earlier| earlier.id != call.id));
    }
    assert!(!reply.text.contains("<tool_call>"));
    assert!(
        reply.finish_reason() == FinishReason::Length
            || (reply.finish_reason() == FinishReason::ToolCalls) != reply.tool_calls.is_empty()
    );
}

#[tokio::test]
async fn every_tool_choice_holds() {
    for server in servers().await {
        let mut counts = Vec::new();
        for seed in 0..50 {
            let call = async |request| server.generate(request).await.inspect(check).unwrap();
            // So hot that going on is as likely as stopping.
            let sampling = Some(Sampling { temperature: Some(100.0), ..sampled(seed, 0).sampling.unwrap() });
            let required = call(GenerateRequest {
                max_tool_calls: 3,
                sampling,
                ..with_tools(ToolChoice::Required, sampled(seed, 900))
            })
            .await;
            assert!(required.text.is_empty() && required.finish_reason() == FinishReason::ToolCalls, "{required:?}");
            counts.push(required.tool_calls.len());
            let named = call(GenerateRequest {
                tool_name: "close".into(),
                ..with_tools(ToolChoice::Unspecified, sampled(seed, 900))
            })
            .await;
            assert_eq!(named.tool_calls.iter().map(|call| &call.name).collect::<Vec<_>>(), ["close"]);
            assert!(call(with_tools(ToolChoice::None, sampled(seed, 60))).await.tool_calls.is_empty());
        }
        assert_eq!((counts.iter().min(), counts.iter().max()), (Some(&1), Some(&3)));
    }
}

#[tokio::test]
async fn a_model_may_speak_and_then_call_but_with_a_constraint_does_one_or_the_other() {
    let [with_tokens, spelling] = servers().await;
    let mut both = 0;
    for seed in 0..12 {
        for server in [&with_tokens, &spelling] {
            let (text, _, done) = streamed(server, with_tools(ToolChoice::Unspecified, sampled(seed, 500))).await;
            check(&done);
            assert_eq!(text, done.text);
            both += usize::from(!text.is_empty() && !done.tool_calls.is_empty());
        }
    }
    assert!(both > 0);
    for server in [with_tokens, spelling] {
        let mut seen = std::collections::HashSet::new();
        for seed in 0..40 {
            let (text, _, done) = streamed(
                &server,
                with_schema(json!({"const": 7}), with_tools(ToolChoice::Unspecified, sampled(seed, 2000))),
            )
            .await;
            check(&done);
            seen.insert((text, done.finish_reason()));
        }
        assert_eq!(seen, [("7".into(), FinishReason::Stop), (String::new(), FinishReason::ToolCalls)].into());
    }
}

#[tokio::test]
async fn a_call_cut_by_max_tokens_is_not_returned() {
    for server in servers().await {
        let request = |max_tokens| GenerateRequest {
            max_tool_calls: 1,
            ..with_tools(ToolChoice::Required, sampled(1, max_tokens))
        };
        let whole = server.generate(request(900)).await.unwrap().usage.unwrap().completion_tokens;
        for max_tokens in [1, whole / 2, whole - 1] {
            let cut = server.generate(request(max_tokens)).await.unwrap();
            assert_eq!((cut.finish_reason(), cut.tool_calls.len(), cut.text.len()), (FinishReason::Length, 0, 0));
        }
    }
}

#[tokio::test]
async fn calls_and_results_go_back_into_the_history_and_bad_tools_are_refused() {
    let server = Server::tiny(|_| ()).await;
    let first = || with_tools(ToolChoice::Required, sampled(1, 900));
    let reply = server.generate(first()).await.unwrap();
    let mut next = first();
    next.messages.push(ChatMessage { tool_calls: reply.tool_calls.clone(), ..message("assistant", "") });
    next.messages
        .push(ChatMessage { tool_call_id: reply.tool_calls[0].id.clone(), ..message("tool", &"r".repeat(100)) });
    let before = reply.usage.unwrap();
    let after = server.generate(next).await.unwrap().usage.unwrap();
    assert!(
        after.prompt_tokens as usize > before.prompt_tokens as usize + 100 + reply.tool_calls[0].arguments_json.len()
    );
    assert!(after.cached_tokens + 16 >= before.prompt_tokens);

    let bad = Tool { name: "bad".into(), parameters_json: r#"{"contains": {}}"#.into(), ..Default::default() };
    refused(
        server.generate(GenerateRequest { tools: vec![bad], ..first() }).await,
        Code::InvalidArgument,
        &["`bad`", "/contains"],
    );
    refused(
        server.generate(GenerateRequest { tool_name: "none".into(), ..first() }).await,
        Code::InvalidArgument,
        &["`none`"],
    );
    refused(
        server.generate(GenerateRequest { tools: Vec::new(), ..first() }).await,
        Code::InvalidArgument,
        &["`tools` is empty"],
    );
}

#[tokio::test]
async fn a_tool_that_declares_no_properties_gets_no_arguments() {
    let server = Server::start(&table("llm", "qwen3")).await;
    let parameters_json = r#"{"type": "object", "required": [], "properties": {}}"#.into();
    let tools = vec![Tool { name: "now".into(), description: String::new(), parameters_json }];
    for seed in 0..10 {
        let request = GenerateRequest { tools: tools.clone(), tool_name: "now".into(), ..sampled(seed, 99) };
        assert_eq!(server.generate(request).await.unwrap().tool_calls[0].arguments_json, "{}");
    }
}
