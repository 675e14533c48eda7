//! Times the host's work in a turn of the t4 profile, which the simulation charges: `cargo bench --bench host`
//!
//! It reads Qwen's vocabulary and template, Korean text and the face detector from the folder that `VIVAD_TEST_DATA` names.

mod qwen;

use anyhow::{Context, Result};
use candle_core::DType;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::json;
use std::{hint::black_box, path::Path, sync::Arc, time::Instant};
use vivad_media::{LogMel, SAMPLE_RATE};
use vivad_models::{whisper::Alignment, yunet::YuNet};
use vivad_ops::{BLOCK_TOKENS, Device, Keys, LlmBatch, Rope, Sequence, Spans, Weight, WeightType};
use vivad_text::{
    Chat, ChatTemplate, Compiler, Constraint, Guide, Memo, Message, Reply, ReplyOptions, Rules, Sampling,
    SamplingParams, Tool, read_text,
};

/// Prints the median of several runs. `prepare` is not timed.
fn time_after<P, T>(name: &str, prepare: impl Fn() -> Result<P>, mut work: impl FnMut(P) -> Result<T>) -> Result<()> {
    let mut times = Vec::new();
    for _ in 0..21 {
        let prepared = prepare()?;
        let start = Instant::now();
        let result = black_box(work(prepared)?);
        times.push(start.elapsed().as_secs_f64() * 1000.0);
        drop(result);
    }
    times.sort_by(f64::total_cmp);
    println!("{name:<70} {:>8.3} ms", times[times.len() / 2]);
    Ok(())
}

fn time<T>(name: &str, mut work: impl FnMut() -> Result<T>) -> Result<()> {
    time_after(name, || Ok(()), |()| work())
}

fn speech() -> Result<()> {
    let mut random = StdRng::seed_from_u64(1);
    let mut noise = |count: usize| Vec::from_iter((0..count).map(|_| random.random_range(-1.0..1.0f32)));
    let samples = noise(20 * SAMPLE_RATE);
    let mel = LogMel::new(128);
    time("log-mel of 20 s", || Ok(mel.compute(&samples, 3000)))?;
    let scores: Vec<Vec<_>> = (0..6).map(|_| (0..104).map(|_| noise(1500)).collect()).collect();
    let alignment = || Ok(Alignment { scores: scores.clone() });
    time_after("word times of 20 s", alignment, |own| Ok((own.peaks(3, 1000), own.starts(3, 1000))))
}

/// What the device thread does before a step can start. An upload from ordinary memory costs the host one more copy.
fn inputs() -> Result<()> {
    let cpu = Device::cpu();
    let window = vec![0.5f32; 3000 * 128];
    time("a window's input", || Ok(black_box(window.clone()).clone()))?;
    let crop = vec![0.5f32; 3 * 224 * 224];
    time("a crop's input", || Ok(cpu.matrix(crop.clone(), 768)?.to_dtype(DType::F16)?.copy()?))?;

    let embeddings = Weight::seeded(1, WeightType::Q4K, [1000, 4096], 0.0, 0.1)?;
    let frequencies = [0.5; 64];
    let blocks: Vec<_> = (0..4 * 3200 / BLOCK_TOKENS as u32).collect();
    for count in [1, 32] {
        let tokens = &vec![7; count];
        let sequence = |blocks| Sequence { tokens, past: 3000, blocks, adapter: None, outputs: &[0] };
        let sequences: Vec<_> = blocks.chunks(blocks.len() / 4).map(sequence).collect();
        time(&format!("the inputs of an LLM step of {} tokens", 4 * count), || {
            let keys = sequences.iter().map(|one| (count, Keys::Blocks { table: one.blocks, count: 3000 + count }));
            let angles = Rope::new(&frequencies, &Spans::causal(keys, &cpu)?)?;
            Ok((LlmBatch::new(&sequences, &embeddings, &frequencies)?, angles))
        })?;
    }
    Ok(())
}

struct Language {
    template: ChatTemplate,
    compiler: Arc<Compiler>,
    text: String,
}

impl Language {
    fn bytes(&self, start: usize, count: usize) -> String {
        self.text[self.text.floor_char_boundary(start)..self.text.floor_char_boundary(start + count)].into()
    }

    /// A reply with quotes from a résumé of 20 kB and from the answer, as the server prepares it.
    fn prepare(
        &self,
        prompt_bytes: usize,
        tools: &[Tool],
        answer: Option<&str>,
        memo: &Memo,
    ) -> Result<(Guide, usize)> {
        let quote = |source| json!({"type": "string", "x-quote-from": source, "maxLength": 200});
        let properties = json!({"said": quote("answer"), "wrote": quote("resume"), "question": {"type": "string"}});
        let rules = Rules {
            constraint: Some(Constraint::JsonSchema(json!({"type": "object", "properties": properties}).to_string())),
            tools: tools.into(),
            sources: [("resume".into(), self.bytes(0, 20_000)), ("answer".into(), answer.unwrap_or("").into())].into(),
            pending_source: answer.is_none().then_some("answer"),
            memo: memo.clone(),
            ..Rules::default()
        };
        let message = |role: &str, content| Message { role: role.into(), content, ..Message::default() };
        let messages = [message("system", self.bytes(0, prompt_bytes)), message("user", answer.unwrap_or("").into())];
        let chat = Chat { messages: &messages, tools, memo: Some(memo), ..Chat::default() };
        let prompt = self.template.prompt(chat, 32_768)?;
        let options = ReplyOptions { max_tokens: 700, ..ReplyOptions::default() };
        let reply = Reply::new(self.compiler.clone(), self.compiler.compile(&rules)?, options)?;
        let params = SamplingParams::new(Sampling::default(), Sampling::default())?;
        let mut guide = Guide::new(reply, &params, &prompt, 15)?;
        guide.advance(&[], f64::INFINITY)?;
        guide.choices()?;
        Ok((guide, prompt.len()))
    }
}

fn replies(data: &Path) -> Result<()> {
    let (vocabulary, compiler) = qwen::read(&data.join("qwen/ggml-vocab-qwen2.gguf"))?;
    let template = ChatTemplate::new(read_text(&data.join("qwen/qwen3_chat_template.jinja"))?, "", "", vocabulary)?;
    let pairs = read_text(&data.join("text/korsts-test.tsv"))?;
    let text = pairs.lines().skip(1).filter_map(|line| line.rsplit('\t').next()).collect::<Vec<_>>().join(" ");
    let language = Language { template, compiler, text };
    let answer = language.bytes(90_000, 600);
    let tools = Tool::list(serde_json::from_str(include_str!("../evals/recruiting-tools.json"))?)?;

    for (prompt_bytes, tools) in [(11_000, &[][..]), (60_000, &[]), (11_000, &tools)] {
        let prepare = |answer, memo: &Memo| language.prepare(prompt_bytes, tools, answer, memo);
        let name = format!("a reply of {} prompt tokens and {} tools", prepare(None, &Memo::new())?.1, tools.len());
        time(&format!("{name}, from nothing"), || prepare(Some(&answer), &Memo::default()))?;
        let ahead = || {
            let memo = Memo::new();
            prepare(None, &memo).map(|_| memo)
        };
        time_after(&format!("{name}, after its answer"), ahead, |memo| prepare(Some(&answer), &memo))?;
    }
    Ok(())
}

/// A token goes from the device thread to a task, and the next mask comes back and wakes that thread.
fn token_trip() -> Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let (tokens, mut sampled) = tokio::sync::mpsc::channel(1);
    let (guidance, masks) = std::sync::mpsc::sync_channel(1);
    runtime.spawn(async move {
        while let Some(token) = sampled.recv().await {
            guidance.send(tokio::task::spawn_blocking(move || token).await).ok();
        }
    });
    let idle = || {
        std::thread::sleep(std::time::Duration::from_millis(20));
        Ok(())
    };
    time_after("a token's trip", idle, |()| {
        tokens.try_send(1u32)?;
        Ok(masks.recv()??)
    })
}

fn faces(data: &Path) -> Result<()> {
    let model = YuNet::load(&std::fs::read(data.join("models/face_detection_yunet_2023mar.onnx"))?)?;
    let photo = image::open(data.join("images/face_astronaut.png"))?;
    let frame = photo.resize_to_fill(640, 480, image::imageops::Triangle).into_rgb8();
    time("finding the faces in a frame of 640 by 480", || Ok(model.detect(&frame, 640, 0.7)))
}

fn main() -> Result<()> {
    let data = std::env::var_os("VIVAD_TEST_DATA").context("set VIVAD_TEST_DATA")?;
    speech()?;
    inputs()?;
    faces(Path::new(&data))?;
    replies(Path::new(&data))?;
    token_trip()
}
