//! `vivad demo`

use super::clients::{message, probabilities};
use crate::{
    live::{Played, SAMPLE_AUDIO, SAMPLE_IMAGE, Script, to_pcm},
    local::Local,
    terminal::{Output, read},
};
use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use serde_json::json;
use std::{path::PathBuf, time::Instant};
use vivad_engine::Profile;
use vivad_proto::{self as proto, Inference, generate_request::Constraint};

/// An invented résumé.
const RESUME: [&str; 4] = [
    "컴퓨터공학을 전공하고 2019년에 졸업했습니다.",
    "백엔드 개발자로 3년 동안 결제 시스템을 만들었습니다.",
    "사내 독서 모임을 운영했습니다.",
    "주말에는 등산과 사진 촬영을 즐깁니다.",
];

#[derive(clap::Args)]
pub struct Arguments {
    /// A recording of an answer [default: a synthesised one]
    #[arg(long, value_name = "FILE")]
    audio: Option<PathBuf>,
    /// A photo of a face [default: a drawn one]
    #[arg(long, value_name = "FILE")]
    image: Option<PathBuf>,
}

pub async fn run(arguments: Arguments, output: Output) -> Result<()> {
    let file = |path: Option<PathBuf>, sample| {
        path.map_or(Ok(Bytes::from_static(sample)), |path| read(&path).map(Bytes::from))
    };
    let pcm = to_pcm(file(arguments.audio, SAMPLE_AUDIO)?)?;
    let image = file(arguments.image, SAMPLE_IMAGE)?;
    eprintln!("starting the small profile; the first run downloads 2 GB");
    let start = Instant::now();
    let mut local = Local::start(Profile::Small.config()).await?;
    let ready_s = start.elapsed().as_secs_f32();
    let client = &mut local.client;
    output.show(&format!("ready       in {ready_s:.1} s on {}\n", local.engine.status().device))?;

    let crops = vec![proto::Crop { image: image.clone(), ..Default::default() }];
    let photo = client.extract_features(proto::ExtractFeaturesRequest { crops }).await?.into_inner();
    let features = photo.features.first().context("no features came back")?;
    ensure!(features.error.is_empty(), "{}", features.error);

    let script =
        Script { pcm, image: Some(image), language: String::new(), answers: 1, listening: None, is_hands_free: false };
    eprintln!("playing {:.1} s of audio as a live interview", script.duration().as_secs_f32());
    let Played { wait_ms, answer, .. } =
        script.play(client.clone(), |_| ()).await?.pop().context("no answer came back")?;
    let transcript = answer.transcript.clone().unwrap_or_default();
    let frames = answer.features.clone().unwrap_or_default();
    output.show(&format!(
        "transcript  {}\n            ({}, {wait_ms:.0} ms after the answer ended)\n",
        transcript.text, transcript.language
    ))?;
    output.show(&format!(
        "features    {} values and {} for each of {} frames\n            ({:.0} ms a crop; this profile's labels are ImageNet's objects, not expressions)\n",
        features.embedding.len(),
        probabilities(&frames.labels, &frames.mean),
        frames.count,
        compute_ms(photo.timing)
    ))?;

    let (sentence, cosine, embed_ms) = closest(client, &transcript.text).await?;
    output.show(&format!(
        "résumé      {sentence}\n            (the closest of {} sentences, cosine {cosine:.2}, {embed_ms:.0} ms)\n",
        RESUME.len()
    ))?;
    let result = extract(client, sentence).await?;
    output.show(&format!(
        "result      {}\n            ({:.0} ms; each value is bound to that sentence)\n",
        result.text,
        compute_ms(result.timing)
    ))?;
    let report = json!({
        "ready_s": ready_s, "wait_ms": wait_ms, "answer": answer, "photo": photo,
        "resume": {"sentence": sentence, "cosine": cosine, "compute_ms": embed_ms}, "result": result,
    });
    output.report(&report, || "\nNext: vivad serve --profile small".into())
}

fn compute_ms(timing: Option<proto::Timing>) -> f32 {
    timing.unwrap_or_default().compute_ms
}

async fn closest(client: &mut Inference, answer: &str) -> Result<(&'static str, f32, f32)> {
    let texts = [answer].into_iter().chain(RESUME).map(String::from).collect();
    let reply = client.embed(proto::EmbedRequest { texts, ..Default::default() }).await?.into_inner();
    let (answer, resume) = reply.embeddings.split_first().context("no vectors came back")?;
    let cosines =
        resume.iter().map(|sentence| sentence.values.iter().zip(&answer.values).map(|(a, b)| a * b).sum::<f32>());
    let (sentence, cosine) =
        RESUME.into_iter().zip(cosines).max_by(|a, b| a.1.total_cmp(&b.1)).context("no vectors came back")?;
    Ok((sentence, cosine, compute_ms(reply.timing)))
}

async fn extract(client: &mut Inference, sentence: &str) -> Result<proto::GenerateResponse> {
    let schema = json!({
        "type": "object",
        "properties": {
            "quote": {"type": "string", "minLength": 10, "x-quote-from": "resume"},
            "years": {"type": ["integer", "null"], "x-number-from": "resume"},
        },
        "required": ["quote", "years"],
    });
    let request = proto::GenerateRequest {
        messages: vec![message(
            "user",
            format!("Résumé: {sentence}\n\nQuote the résumé, and give the years of experience, as JSON."),
        )],
        constraint: Some(Constraint::JsonSchema(schema.to_string())),
        sources: [("resume".into(), sentence.into())].into(),
        sampling: Some(proto::Sampling { temperature: Some(0.0), ..Default::default() }),
        ..Default::default()
    };
    Ok(client.generate(request).await?.into_inner())
}
