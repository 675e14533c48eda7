//! Replies inside an interview, prompts that the config caches, and streams that resume.

use crate::{fixtures::*, harness::*, interviews::*, vision::crop};
use serde_json::json;
use std::{sync::Arc, time::Duration};
use tonic::Code;
use vivad_proto::{
    generate_request::Constraint,
    stream_interview_request::{self as sent, Event as In, Start},
    stream_interview_response::{
        Event as Out,
        reply::{Event as Said, Skipped},
    },
    *,
};

pub fn reply(request: GenerateRequest, after: &str) -> Vec<In> {
    vec![In::Reply(sent::Reply { request: Some(request), after: after.into(), id: 0 })]
}

fn cancel(answer_index: Option<u32>) -> Vec<In> {
    vec![In::CancelReply(sent::CancelReply { answer_index })]
}

/// The next reply's streamed text, and its last event.
pub async fn next_reply(open: &mut Open) -> (String, Said) {
    let mut text = String::new();
    loop {
        match open.next().await {
            Out::Reply(reply) => match reply.event.unwrap() {
                Said::Text(piece) => text += &piece,
                last => return (text, last),
            },
            _ => continue,
        }
    }
}

async fn llm_is_idle_after(server: &Server, steps: u64) -> u64 {
    let mut batches = 0;
    until(async || {
        let status = server.status().await;
        batches = status.models.last().unwrap().batches;
        batches > steps && status.kv_tokens_used == 0
    })
    .await;
    batches
}

#[tokio::test]
async fn a_reply_is_what_generate_gives_and_its_prompt_was_read_while_the_person_spoke() {
    let server = Server::tiny(|_| ()).await;
    let mut open = Open::new(&server, start()).await.unwrap();
    // No space follows the message or precedes `after`, so tokens may span both seams.
    let request = GenerateRequest { messages: vec![message("user", &"이력서 a".repeat(30))], ..endless(20) };
    open.send(reply(request.clone(), "b?")).await;
    let steps = llm_is_idle_after(&server, 0).await;
    open.send(pieces(&[phrase().repeat(6), silence(3.5)].concat(), 1 << 20)).await;
    llm_is_idle_after(&server, steps).await;
    open.send([pieces(&phrase(), 1 << 20), end("")].concat()).await;
    let transcript = open.answer().await.transcript.unwrap();
    let (streamed, Said::Done(done)) = next_reply(&mut open).await else { panic!() };

    let with_text = async |text: &str| {
        let messages = vec![message("user", &format!("{}{text}", request.messages[0].content))];
        server.generate(GenerateRequest { messages, cache_salt: text.into(), ..request.clone() }).await.unwrap()
    };
    let plain = with_text(&format!("{}b?", transcript.text)).await;
    assert_eq!((&done.text, &streamed, plain.usage.unwrap().cached_tokens), (&plain.text, &plain.text, 0));
    assert_eq!(done.usage.unwrap().prompt_tokens, plain.usage.unwrap().prompt_tokens);
    assert!(done.usage.unwrap().cached_tokens > with_text("").await.usage.unwrap().prompt_tokens);
    assert!(transcript.segments.len() > 1 && transcript.segments.iter().all(|segment| segment.words.is_empty()));
}

#[tokio::test]
async fn a_whole_turn_is_served_while_every_preparation_thread_is_taken() {
    let server = Server::tiny(|_| ()).await;
    let gate = Arc::new(tokio::sync::RwLock::new(()));
    let closed = gate.write().await;
    let taken = Arc::new(tokio::sync::Semaphore::new(0));
    let threads = 2 * std::thread::available_parallelism().unwrap().get();
    for _ in 0..threads {
        let gate = gate.clone();
        let taken = taken.clone();
        tokio::spawn(vivad_engine::prepare(move || {
            taken.add_permits(1);
            drop(gate.blocking_read());
            Ok(())
        }));
    }
    taken.acquire_many(threads as u32).await.unwrap().forget();

    let turn = async {
        let mut open = Open::new(&server, start()).await.unwrap();
        let request = GenerateRequest { messages: vec![message("user", &"이력서 a".repeat(30))], ..endless(20) };
        open.send(reply(request, "")).await;
        llm_is_idle_after(&server, 0).await;
        let frame = In::Frame(sent::Frame { crop: Some(crop("grey.jpg")), ..Default::default() });
        open.send([vec![frame], pieces(&phrase(), 1 << 20), end("")].concat()).await;
        (open.answer().await, next_reply(&mut open).await.1)
    };
    let ended = tokio::time::timeout(Duration::from_secs(120), turn).await;
    drop(closed);
    let (answer, Said::Done(done)) = ended.expect("the turn waited for a preparation thread") else { panic!() };
    assert_eq!((answer.features.unwrap().count, done.usage.unwrap().completion_tokens), (1, 20));
    assert!(!answer.transcript.unwrap().text.is_empty() && done.usage.unwrap().cached_tokens > 0);
}

#[tokio::test]
async fn each_reply_ends_once_and_none_ends_the_interview() {
    let server = Server::tiny(|_| ()).await;
    let mut open = Open::new(&server, start()).await.unwrap();
    let bound = |kind: &str| with_schema(json!({"type": kind, "x-number-from": "answer"}), ask("", 9));
    for (request, code, words) in [
        (GenerateRequest { messages: vec![message("assistant", "")], ..ask("", 9) }, Code::InvalidArgument, "a user's"),
        (GenerateRequest { adapter: Some("chta".into()), ..ask("", 9) }, Code::NotFound, "chta"),
        (GenerateRequest { priority: 9, ..ask("", 9) }, Code::InvalidArgument, "priority"),
        (
            GenerateRequest { sources: [("answer".into(), "".into())].into(), ..ask("", 9) },
            Code::InvalidArgument,
            "`answer`",
        ),
        (ask(&"가 ".repeat(100_000), 9), Code::InvalidArgument, "too long"),
        (
            GenerateRequest { constraint: Some(Constraint::Regex("(".into())), ..ask("", 9) },
            Code::InvalidArgument,
            "unclosed group",
        ),
        (bound("string"), Code::InvalidArgument, "needs the type"),
    ] {
        open.send(reply(request, "")).await;
        let (_, Said::Failed(failure)) = next_reply(&mut open).await else { panic!("{words}") };
        assert!(failure.code == i32::from(code) && failure.message.contains(words), "{failure:?}");
    }
    let skipped = |reason: Skipped| (String::new(), Said::Skipped(reason.into()));
    open.send([reply(bound("integer"), ""), reply(bound("integer"), ""), end("nobody spoke")].concat()).await;
    assert_eq!(next_reply(&mut open).await, skipped(Skipped::Replaced));
    open.answer().await;
    assert_eq!(next_reply(&mut open).await, skipped(Skipped::EmptyAnswer));
    open.send([reply(ask("", 9), ""), cancel(Some(0)), cancel(Some(1))].concat()).await;
    assert_eq!(next_reply(&mut open).await, skipped(Skipped::Cancelled));

    open.send([reply(endless(100_000), ""), pieces(&phrase(), 1 << 20), end("")].concat()).await;
    while !matches!(open.next().await, Out::Reply(_)) {}
    open.send(cancel(None)).await;
    assert_eq!(next_reply(&mut open).await.1, Said::Skipped(Skipped::Cancelled.into()));
    until(async || server.status().await.kv_tokens_used == 0).await;

    // A stream that is closed still gets its last reply.
    let events = [vec![In::Start(start())], reply(endless(5), ""), pieces(&phrase(), 1 << 20)].concat();
    let last = play(&server, events).await.unwrap().pop().unwrap().event;
    assert!(matches!(last, Some(Out::Reply(reply)) if matches!(reply.event, Some(Said::Done(_)))));
}

#[tokio::test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and a download")]
async fn a_reply_quotes_the_answer_and_the_resume_and_says_when_the_words_were_spoken() {
    let server = Server::start(&format!("{WHISPER_TINY}\n{}", table("llm", "qwen3"))).await;
    let speech = [silence(2.0), samples(data("audio/en_jfk.flac")), silence(4.0)].concat();
    let timed = server.transcribe(&speech, SpeechOptions { word_timestamps: true, ..Default::default() }).await;
    let words: Vec<_> = timed.segments.iter().flat_map(|segment| &segment.words).collect();
    let first = words.iter().position(|word| word.text == "country").unwrap();

    let schema = json!({"type": "array", "minItems": 2, "maxItems": 2, "prefixItems": [
        {"type": "string", "enum": ["country can", "never said"], "x-quote-from": "answer"},
        {"type": "string", "x-quote-from": "resume"},
    ]});
    let sources = [("resume".into(), "결제 시스템".into())].into();
    let mut open = Open::new(&server, start()).await.unwrap();
    // The reply is asked for only after the speech has been settled.
    open.send(pieces(&speech, 1 << 20)).await;
    while !matches!(open.next().await, Out::Segment(_)) {}
    let request = GenerateRequest { sources, ..with_schema(schema, sampled(1, 99)) };
    open.send([reply(request, ""), end("")].concat()).await;
    let (_, Said::Done(done)) = next_reply(&mut open).await else { panic!() };
    let time = transcript::Interval { start_s: words[first].start_s, end_s: words[first + 1].end_s };
    assert_eq!(done.citations.iter().map(|one| one.time).collect::<Vec<_>>(), [Some(time), None]);
}

#[tokio::test]
async fn a_new_stream_goes_on_from_an_answers_resume_point() {
    let server = Server::tiny(|_| ()).await;
    let samples = [phrase(), silence(3.5), phrase()].concat();
    let whole = answers(&server, ending_on_silence(), pieces(&samples, 3200)).await;
    let resumed =
        answers(&server, Start { resume: whole[0].resume, ..ending_on_silence() }, pieces(&samples, 1 << 20)).await;
    let [before, after] = [&whole[1], &resumed[0]].map(|answer| {
        let transcript = answer.transcript.as_ref().unwrap();
        (transcript.duration_s, transcript.segments[0].start_s.round(), answer.resume)
    });
    assert_eq!((whole.len(), resumed.len(), before), (2, 1, after));
}

#[tokio::test]
async fn the_configs_prompts_are_cached_at_the_start_and_before_an_adapter_switch() {
    let folder = tempfile::TempDir::new().unwrap();
    let system = "면접관입니다.\n".repeat(20);
    std::fs::write(folder.path().join("system.txt"), system.replace('\n', "\r\n")).unwrap();
    let tools = json!([{"type": "function", "function": {"name": "now", "description": "시각"}}]);
    std::fs::write(folder.path().join("tools.json"), tools.to_string()).unwrap();
    let config = |adapter: &str| {
        let prompts = "prompts = [{ system = 'system.txt', tools = 'tools.json' }]";
        format!("{}default_adapter = 'chat'\n{prompts}\nadapters.chat = {:?}", table("llm", "qwen3"), fixture(adapter))
    };
    std::fs::write(folder.path().join("models.toml"), config("qwen3/all")).unwrap();
    let server = Server::start_in(folder).await;
    let uncached = async || {
        let tools = vec![Tool { name: "now".into(), description: "시각".into(), ..Default::default() }];
        let messages = vec![message("system", &system), message("user", "?")];
        let usage = server.generate(GenerateRequest { messages, tools, ..ask("", 1) }).await.unwrap().usage.unwrap();
        assert!(usage.prompt_tokens > 200);
        usage.prompt_tokens - usage.cached_tokens
    };
    assert!(uncached().await < 40);
    std::fs::write(server.path("models.toml"), config("qwen3/one_layer")).unwrap();
    server.admin().reload_adapters(ReloadAdaptersRequest {}).await.unwrap();
    assert!(uncached().await < 40);
}

#[tokio::test]
async fn the_configs_prompts_are_cached_again_after_a_burst_has_filled_the_cache() {
    let folder = tempfile::TempDir::new().unwrap();
    let system = "You interview. ".repeat(8);
    std::fs::write(folder.path().join("system.txt"), &system).unwrap();
    let config = format!("{}context = 256\nprompts = [{{ system = 'system.txt' }}]", table("llm", "qwen3"));
    std::fs::write(folder.path().join("models.toml"), config).unwrap();
    let server = Server::start_in(folder).await;
    let burst = (0..32).map(|index| server.generate(GenerateRequest { cache_salt: index.to_string(), ..endless(200) }));
    futures::future::try_join_all(burst).await.unwrap();
    // A call would cache the prompt itself, so there is only one, after the server has had time to.
    let mut steps = 0;
    until(async || {
        tokio::time::sleep(Duration::from_secs(2)).await;
        let now = server.status().await.models[0].batches;
        std::mem::replace(&mut steps, now) == now
    })
    .await;
    let messages = vec![message("system", &system), message("user", "?")];
    let usage = server.generate(GenerateRequest { messages, ..ask("", 1) }).await.unwrap().usage.unwrap();
    assert!(usage.cached_tokens >= 32, "{usage:?}");
}

#[tokio::test]
async fn a_reply_has_its_memory_while_other_calls_hold_all_of_the_budget() {
    let server = Server::tiny(|config| config.device.memory_budget = Some(vivad_engine::config::Size(3 << 30))).await;
    let resume: String = (0..2000).map(|number| format!("{number}번 일 ")).collect();
    let schema = json!({"type": "string", "maxLength": 20, "x-quote-from": "resume"});
    let request = GenerateRequest { sources: [("resume".into(), resume)].into(), ..with_schema(schema, ask("", 40)) };
    let mut taken = server.engine.as_ref().unwrap().host_memory.empty_reservation();
    assert!((1..4096).any(|megabytes| taken.grow_to(megabytes << 20).is_err()));
    refused(server.generate(request.clone()).await, Code::ResourceExhausted, &["memory_budget"]);
    let turns = (0..16).map(async |_| {
        let mut open = Open::new(&server, start()).await.unwrap();
        open.send([reply(request.clone(), ""), pieces(&phrase(), 1 << 20), end("")].concat()).await;
        next_reply(&mut open).await.1
    });
    let ends = futures::future::join_all(turns).await;
    assert!(ends.iter().all(|last| matches!(last, Said::Done(_))), "{ends:?}");
    drop(taken);
}
