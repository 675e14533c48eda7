//! Plays recordings as live interviews, in real time, the way a browser's backend would send them.

mod conversation;
mod script;

pub use script::{Played, Script};

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures::future::try_join_all;
use serde::Serialize;
use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};
use tonic::Code;
use vivad_engine::{
    AudioFormat,
    simulation::{
        percentile,
        turns::{ReplyTimes, TurnReport},
    },
};
use vivad_media::{Mixing, Recording};
use vivad_proto::{self as proto, Inference};

pub const SAMPLE_AUDIO: &[u8] = include_bytes!("../../samples/answer.opus");
pub const SAMPLE_IMAGE: &[u8] = include_bytes!("../../samples/face.jpg");

#[derive(Serialize)]
pub struct Report {
    pub streams: usize,
    pub refused: usize,
    /// The server's message for the first stream that it refused.
    #[serde(skip)]
    pub refusal: String,
    pub wait_p50_ms: f64,
    pub wait_p95_ms: f64,
    pub wait_worst_ms: f64,
    pub frames: u32,
    pub frames_dropped: u32,
    pub llm_tokens_per_second: f64,
    /// `None` if no answer got a reply.
    pub turns: Option<TurnReport>,
    pub replies_failed: usize,
    #[serde(skip)]
    pub reply_failure: String,
    pub answers: Vec<Line>,
}

#[derive(Serialize)]
pub struct Line {
    pub stream: usize,
    pub wait_ms: f64,
    pub text: String,
    pub reply: Option<ReplyTimes>,
}

pub fn to_pcm(file: Bytes) -> Result<Bytes> {
    let samples = Recording::open(file, AudioFormat::File, Mixing::Mono, 7200)?.read_all()?;
    Ok(samples.iter().flat_map(|sample| ((sample * 32768.0).round() as i16).to_le_bytes()).collect())
}

impl Played {
    fn line(&self, stream: usize) -> Line {
        Line { stream, wait_ms: self.wait_ms, text: self.text().into(), reply: self.reply }
    }
}

impl Script {
    /// Plays `streams` interviews beside `generations` generations. The streams start evenly over one turn's length.
    pub async fn load(
        &self,
        client: &Inference,
        streams: usize,
        generations: usize,
        heard: impl Fn(Line),
    ) -> Result<Report> {
        let start = Instant::now();
        let tokens = Arc::new(AtomicU64::new(0));
        let (failed, mut failure) = mpsc::channel(1);
        let mut generating = tokio::task::JoinSet::new();
        for index in 0..generations {
            let client = client.clone();
            let tokens = tokens.clone();
            let failed = failed.clone();
            generating.spawn(async move { failed.send(keep_generating(client, index, &tokens).await).await });
        }
        let playing = try_join_all((0..streams).map(async |index| {
            sleep(self.turn().mul_f64(index as f64 / streams as f64)).await;
            match self.play(client.clone(), |one| heard(one.line(index))).await {
                // A server that is stopping still owes the other streams their answers.
                Err(status) if matches!(status.code(), Code::ResourceExhausted | Code::Unavailable) => Ok(Err(status)),
                played => played.map(Ok),
            }
        }));
        let played = tokio::select! {
            played = playing => played?,
            Some(Err(status)) = failure.recv() => return Err(status.into()),
        };
        let refusals: Vec<_> = played.iter().filter_map(|played| played.as_ref().err()).collect();
        if let Some(&gone) = refusals.iter().find(|status| status.code() == Code::Unavailable) {
            return Err(gone.clone().into());
        }
        let refused = refusals.len();
        let refusal = refusals.first().map_or("", |status| status.message());
        ensure!(refused < streams, "the server refused every interview: {refusal}");
        let answers = || {
            played.iter().enumerate().flat_map(|(stream, played)| played.iter().flatten().map(move |one| (stream, one)))
        };
        let mut waits: Vec<_> = answers().map(|(_, one)| one.wait_ms).collect();
        waits.sort_by(f64::total_cmp);
        let [wait_p50_ms, wait_p95_ms, wait_worst_ms] = [0.5, 0.95, 1.0].map(|share| percentile(&waits, share));
        let replies: Vec<_> = answers().filter_map(|(_, one)| one.reply).collect();
        let failures: Vec<_> = answers().filter_map(|(_, one)| one.reply_failure.as_ref()).collect();
        tokens.fetch_add(answers().map(|(_, one)| u64::from(one.reply_tokens)).sum(), Relaxed);
        let reopened = answers().filter(|(_, one)| one.has_reopened).count();
        let reopened_share = self.is_hands_free.then(|| reopened as f64 / answers().count().max(1) as f64);
        Ok(Report {
            turns: (!replies.is_empty()).then(|| TurnReport { reopened_share, ..TurnReport::new(&replies) }),
            replies_failed: failures.len(),
            reply_failure: failures.first().copied().cloned().unwrap_or_default(),
            streams,
            refused,
            refusal: refusal.into(),
            wait_p50_ms,
            wait_p95_ms,
            wait_worst_ms,
            frames: answers().filter_map(|(_, one)| one.answer.features.as_ref()).map(|features| features.count).sum(),
            frames_dropped: answers().map(|(_, one)| one.answer.frames_dropped).sum(),
            llm_tokens_per_second: tokens.load(Relaxed) as f64 / start.elapsed().as_secs_f64(),
            answers: answers().map(|(stream, one)| one.line(stream)).collect(),
        })
    }
}

/// Runs generations like the simulation's without end, but with a shorter shared prompt, so that a CPU gets past
/// prefill. Each digit of the prompt is one token.
async fn keep_generating(mut client: Inference, index: usize, tokens: &AtomicU64) -> Result<(), tonic::Status> {
    for round in 0.. {
        let content = format!(
            "{}\n{}\nWrite a long story about the sea.",
            "0123456789".repeat(100),
            format!("{index:05}{round:05}").repeat(30)
        );
        let messages = vec![proto::ChatMessage { role: "user".into(), content, ..Default::default() }];
        let mut replies = client
            .generate_stream(proto::GenerateRequest { messages, max_tokens: 200, ..Default::default() })
            .await?
            .into_inner();
        let mut counted = 0;
        while let Some(reply) = replies.message().await? {
            let so_far: u64 = match reply.event {
                Some(proto::generate_stream_response::Event::Done(done)) => {
                    done.usage.unwrap_or_default().completion_tokens.into()
                }
                _ => counted + 1,
            };
            tokens.fetch_add(so_far.saturating_sub(std::mem::replace(&mut counted, so_far)), Relaxed);
        }
    }
    Ok(())
}

impl Report {
    pub fn summary(&self) -> String {
        let Self {
            streams,
            refused,
            wait_p50_ms,
            wait_p95_ms,
            wait_worst_ms,
            frames,
            frames_dropped,
            llm_tokens_per_second,
            ..
        } = self;
        let notes = [
            self.turns.as_ref().map(|turns| format!("{} replies: {turns}\n", turns.replies)),
            (self.replies_failed > 0)
                .then(|| format!("{} replies failed: {}\n", self.replies_failed, self.reply_failure)),
            (*refused > 0).then(|| format!("the first refusal: {}\n", self.refusal)),
        ];
        let notes: String = notes.into_iter().flatten().collect();
        format!(
            "interviews: {streams}, refused: {refused}, answers: {}; wait p50 {wait_p50_ms:.0} ms, p95 {wait_p95_ms:.0} ms, worst {wait_worst_ms:.0} ms\n\
             {frames} frames, {frames_dropped} dropped; {llm_tokens_per_second:.1} LLM tokens/s\n{notes}",
            self.answers.len()
        )
    }
}
