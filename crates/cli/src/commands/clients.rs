//! Commands that make one call to a server. With `--json`, each prints the reply's fields as the proto names them.

use crate::{
    connection::Server,
    terminal::{Output, read},
};
use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::{Args, ValueEnum};
use std::path::PathBuf;
use vivad_engine::read_text;
use vivad_proto::{self as proto, generate_request::Constraint, generate_stream_response::Event};

#[derive(Args)]
pub struct Transcribe {
    file: PathBuf,
    /// A code such as ko, or auto [default: the server's]
    #[arg(long)]
    language: Option<String>,
    /// Text that is taken to come before the speech
    #[arg(long)]
    prompt: Option<String>,
    /// A name or term that the speaker may use; repeat it for up to 200
    #[arg(long = "keyword", value_name = "TEXT")]
    keywords: Vec<String>,
    /// Transcribe each channel by itself
    #[arg(long)]
    separate_channels: bool,
    /// Give each word's time
    #[arg(long)]
    words: bool,
    #[command(flatten)]
    server: Server,
}

pub async fn transcribe(
    Transcribe { file, language, prompt, keywords, separate_channels, words, server }: Transcribe,
    output: Output,
) -> Result<()> {
    let options = proto::SpeechOptions {
        language: language.unwrap_or_default(),
        prompt: prompt.unwrap_or_default(),
        word_timestamps: words,
        keywords,
        separate_channels,
    };
    let request = proto::TranscribeRequest { audio: read(&file)?.into(), format: None, options: Some(options) };
    let reply = server.connect().await?.0.transcribe(request).await?.into_inner();
    let transcript = reply.transcript.clone().unwrap_or_default();
    if transcript.unread_s > 0.0 {
        eprintln!("warning: about {:.1} s of the audio are damaged, and could not be read", transcript.unread_s);
    }
    if transcript.prompt_truncated {
        eprintln!("warning: only the end of the prompt was used; give names and terms with --keyword");
    }
    for segment in transcript.segments.iter().filter(|segment| segment.doubtful) {
        eprintln!("warning: the text from {:.1} to {:.1} s is doubtful", segment.start_s, segment.end_s);
    }
    for sound in &transcript.rejected {
        eprintln!("warning: the sound from {:.1} to {:.1} s gave no text", sound.start_s, sound.end_s);
    }
    let label = |channel: u32| if separate_channels { format!("[{channel}] ") } else { String::new() };
    output.report(&reply, || {
        let timed = transcript.segments.iter().flat_map(|segment| &segment.words);
        if words {
            timed
                .map(|word| {
                    format!("{:>7.2} {:>7.2}  {}{}\n", word.start_s, word.end_s, label(word.channel), word.text)
                })
                .collect()
        } else if separate_channels {
            transcript.segments.iter().map(|segment| format!("{}{}\n", label(segment.channel), segment.text)).collect()
        } else {
            transcript.text.clone()
        }
    })
}

#[derive(Args)]
pub struct Features {
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// The face within each image, in pixels
    #[arg(long = "box", value_name = "X,Y,WIDTH,HEIGHT", value_parser = region)]
    region: Option<proto::crop::Box>,
    /// Crop the largest face in each image, or in its box; the server needs [faces]
    #[arg(long)]
    find_face: bool,
    #[command(flatten)]
    server: Server,
}

fn region(text: &str) -> Result<proto::crop::Box, &'static str> {
    match text.split(',').map(|number| number.trim().parse().ok()).collect::<Option<Vec<_>>>().as_deref() {
        Some(&[x, y, width, height]) => Ok(proto::crop::Box { x, y, width, height }),
        _ => Err("expected four whole numbers"),
    }
}

pub async fn features(Features { files, region, find_face, server }: Features, output: Output) -> Result<()> {
    let crops = files
        .iter()
        .map(|file| Ok(proto::Crop { image: read(file)?.into(), r#box: region, find_face }))
        .collect::<Result<_>>()?;
    let reply = server.connect().await?.0.extract_features(proto::ExtractFeaturesRequest { crops }).await?.into_inner();
    let labels = reply.summary.as_ref().map_or(&[][..], |summary| &summary.labels);
    output.report(&reply, || {
        let describe = |features: &proto::Features| match features.error.as_str() {
            "" if features.face_count == Some(0) => "no face".into(),
            "" => format!(
                "{}{}\n  {}",
                found_face(features),
                vector(&features.embedding),
                probabilities(labels, &features.probabilities)
            ),
            error => error.into(),
        };
        files
            .iter()
            .zip(&reply.features)
            .map(|(file, features)| format!("{}: {}\n", file.display(), describe(features)))
            .collect()
    })?;
    let unread = reply.features.iter().filter(|features| !features.error.is_empty()).count();
    ensure!(unread == 0, "{unread} of {} images could not be read", files.len());
    Ok(())
}

fn found_face(features: &proto::Features) -> String {
    let Some(proto::crop::Box { x, y, width, height }) = features.r#box else { return String::new() };
    let which = match features.face_count() {
        1 => "a face".into(),
        count => format!("the largest of {count} faces"),
    };
    let caution = if features.ambiguous { ", with another of a like size" } else { "" };
    format!("{which} at {x},{y},{width},{height}{caution}\n  ")
}

fn vector(values: &[f32]) -> String {
    format!(
        "{} values: {}…",
        values.len(),
        values.iter().take(6).map(|value| format!("{value:.4} ")).collect::<String>()
    )
}

/// Lists the probabilities in the model's own order, never ranked: they are features, not a verdict.
pub fn probabilities(labels: &[String], values: &[f32]) -> String {
    if labels.len() > 16 {
        return format!("{} probabilities (see --json)", labels.len());
    }
    labels.iter().zip(values).map(|(label, value)| format!("{label} {value:.3}")).collect::<Vec<_>>().join(", ")
}

#[derive(Args)]
pub struct Embed {
    #[arg(required = true)]
    texts: Vec<String>,
    /// What to do with a text that is too long for the model
    #[arg(long, default_value = "average")]
    overflow: Overflow,
    #[command(flatten)]
    server: Server,
}

/// With the proto's numbers.
#[derive(Clone, Copy, ValueEnum)]
enum Overflow {
    Reject = 1,
    Average,
    Split,
    Truncate,
}

pub async fn embed(Embed { texts, overflow, server }: Embed, output: Output) -> Result<()> {
    let request = proto::EmbedRequest { texts, overflow: overflow as i32, ..Default::default() };
    let reply = server.connect().await?.0.embed(request).await?.into_inner();
    output.report(&reply, || {
        let note = |truncated| if truncated { ", truncated" } else { "" };
        reply
            .embeddings
            .iter()
            .map(|one| format!("{} ({} tokens{})\n", vector(&one.values), one.tokens, note(one.truncated)))
            .collect()
    })
}

#[derive(Args)]
pub struct Generate {
    prompt: String,
    /// A system message
    #[arg(long)]
    system: Option<String>,
    /// Hold the reply to this JSON Schema
    #[arg(long, value_name = "FILE")]
    schema: Option<PathBuf>,
    /// A text that the schema can bind values to; it is not added to the prompt
    #[arg(long = "source", value_name = "NAME=FILE", value_parser = source)]
    sources: Vec<(String, PathBuf)>,
    /// An adapter's name, or "" for the base model [default: the server's]
    #[arg(long, value_name = "NAME")]
    adapter: Option<String>,
    /// [default: the rest of the context]
    #[arg(long)]
    max_tokens: Option<u32>,
    /// 0 is greedy [default: the model's]
    #[arg(long)]
    temperature: Option<f32>,
    #[arg(long)]
    seed: Option<u64>,
    /// Let the model reason first; the reasoning goes to standard error
    #[arg(long)]
    think: bool,
    #[command(flatten)]
    server: Server,
}

fn source(text: &str) -> Result<(String, PathBuf), &'static str> {
    text.split_once('=').map(|(name, path)| (name.into(), path.into())).ok_or("expected NAME=FILE")
}

pub fn message(role: &str, content: String) -> proto::ChatMessage {
    proto::ChatMessage { role: role.into(), content, ..Default::default() }
}

pub async fn generate(arguments: Generate, output: Output) -> Result<()> {
    let Generate { prompt, system, schema, sources, adapter, max_tokens, temperature, seed, think, server } = arguments;
    let request = proto::GenerateRequest {
        messages: system.map(|system| message("system", system)).into_iter().chain([message("user", prompt)]).collect(),
        constraint: schema.as_deref().map(read_text).transpose()?.map(Constraint::JsonSchema),
        sources: sources.into_iter().map(|(name, path)| Ok((name, read_text(&path)?))).collect::<Result<_>>()?,
        sampling: Some(proto::Sampling { temperature, seed, ..Default::default() }),
        adapter,
        max_tokens: max_tokens.unwrap_or(0),
        think,
        ..Default::default()
    };
    let mut replies = server.connect().await?.0.generate_stream(request).await?.into_inner();
    let done = loop {
        match replies.message().await?.context("the reply broke off")?.event {
            Some(Event::Text(text)) => output.show(&text)?,
            Some(Event::Reasoning(text)) if !output.json => eprint!("{text}"),
            Some(Event::Done(done)) => break done,
            _ => {}
        }
    };
    output.report(&done, String::new)?;
    if done.finish_reason() == proto::FinishReason::Length {
        ensure!(schema.is_none(), "the reply was cut off before it met the schema; raise --max-tokens");
        eprintln!("the reply was cut off at its limit of tokens");
    }
    Ok(())
}

pub async fn status(server: Server, output: Output) -> Result<()> {
    let status = server.connect().await?.1.get_status(proto::GetStatusRequest {}).await?.into_inner();
    output.report(&status, || {
        let used = ByteSize(status.memory_used_bytes);
        let budget = ByteSize(status.memory_budget_bytes);
        let mut text =
            format!("vivad {} ({}) on {}, using {used} of {budget}\n", status.version, status.build, status.device);
        for model in &status.models {
            let proto::Provenance { model: name, precision, engine, .. } = model.provenance.clone().unwrap_or_default();
            let state = match (model.ready, model.failing) {
                (false, _) => "loading",
                (_, false) => "ready",
                (_, true) => "failing",
            };
            let planned = ByteSize(model.memory_bytes);
            text += &format!(
                "{:<10} {state:<8} {name} ({precision}, {engine}), {planned} planned, {} queued\n",
                model.role, model.queued
            );
        }
        if let Some(proto::Provenance { model: name, .. }) = &status.faces {
            text += &format!("{:<10} {:<8} {name}, on the CPU\n", "faces", "ready");
        }
        text += &format!(
            "{} open interviews; {} of {} KV tokens in use\n",
            status.open_interviews, status.kv_tokens_used, status.kv_tokens_total
        );
        for model in status.models.iter().filter(|model| !model.kernels.is_empty()) {
            text += &format!("the {} kernels are {}\n", model.role, model.kernels);
        }
        if !status.reload_error.is_empty() {
            text += &format!("the last reload failed: {}\n", status.reload_error);
        }
        text + &adapters(&status.adapters, &status.warnings)
    })
}

pub async fn reload(server: Server, output: Output) -> Result<()> {
    let reply = server.connect().await?.1.reload_adapters(proto::ReloadAdaptersRequest {}).await?.into_inner();
    output.report(&reply, || adapters(&reply.adapters, &reply.warnings))
}

fn adapters(adapters: &[proto::Adapter], warnings: &[String]) -> String {
    let line = |one: &proto::Adapter| {
        let default = if one.is_default { " (default)" } else { "" };
        let base = if one.base_model.is_empty() { String::new() } else { format!(", trained on {}", one.base_model) };
        format!("adapter {} {}{default}{base}\n", one.name, one.digest)
    };
    let warnings = warnings.iter().map(|warning| format!("warning: {warning}\n"));
    let none = adapters.is_empty().then(|| "no adapters\n".to_owned());
    adapters.iter().map(line).chain(none).chain(warnings).collect()
}
