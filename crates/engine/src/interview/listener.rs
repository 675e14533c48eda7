//! Turns an interview's messages into segments and answers, and starts the work on them.

use super::{
    EndReason, Events, Input, Interview, Seat,
    drain::Drain,
    frames::{Frames, Outlet},
    rate_limiter::RateLimiter,
    reporter::{Ending, Item},
    tail::Tail,
};
use crate::{
    Engine, Error, Held, Result, Transcript,
    speech::{SEGMENT_BYTES, Settings, Speech},
};
use futures::{FutureExt, Stream, StreamExt, future::select_all};
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::{
    sync::mpsc::Sender,
    task::spawn_blocking,
    time::{Instant, sleep_until},
};
use vivad_media::{AudioError, Channels, LiveAudio, Mixing, SAMPLE_RATE, Segment, Segmenters, seconds};

/// Silence is looked for after each this many samples.
const PIECE: usize = SAMPLE_RATE / 20;
/// A short segment takes a whole window too, so it costs the rate limiter at least this.
const LEAST_SEGMENT_S: f32 = 3.0;

struct OpenAnswer {
    index: u32,
    start: usize,
    unread_s: f32,
    awaited: Arc<AtomicBool>,
    frames: Frames,
}

impl OpenAnswer {
    fn new(index: u32, start: usize, outlet: &Outlet) -> Self {
        Self { index, start, unread_s: 0.0, awaited: Arc::default(), frames: Frames::new(outlet.clone(), index) }
    }
}

pub struct Listener {
    engine: Arc<Engine>,
    speech: Arc<Speech>,
    settings: Settings,
    mixing: Mixing,
    end_silence: Option<usize>,
    partials: bool,
    /// Away while it decodes on another thread.
    audio: Option<LiveAudio>,
    segmenters: Segmenters,
    /// One for each channel. The memory plan counts the first, and `more_channels` the others.
    tails: Vec<Tail>,
    more_channels: Held,
    answer: OpenAnswer,
    rate_limiter: RateLimiter,
    outlet: Outlet,
    queue: Sender<Item>,
}

impl Listener {
    pub(super) fn new(interview: Interview, queue: Sender<Item>, events: Events) -> (Self, Seat) {
        let Interview { engine, speech, vision, options, settings, audio, seat } = interview;
        let outlet = Outlet { vision, events, room: engine.room.live(), with_embeddings: options.frame_embeddings };
        let this = Self {
            more_channels: engine.room.live().nothing(),
            engine,
            speech,
            settings,
            mixing: options.speech.mixing(),
            end_silence: options.end_silence.map(|silence| (silence.as_secs_f64() * SAMPLE_RATE as f64) as usize),
            partials: options.partials,
            audio: Some(audio),
            segmenters: Segmenters::default(),
            tails: vec![Tail::default()],
            answer: OpenAnswer::new(0, 0, &outlet),
            rate_limiter: RateLimiter::new(),
            outlet,
            queue,
        };
        (this, seat)
    }

    /// However the stream ends, the answer so far is delivered first.
    pub async fn run(mut self, inputs: impl Stream<Item = Result<Input>> + Unpin) -> Result<()> {
        let read = self.read(inputs).await;
        let is_broken = matches!(read, Err(Error::Invalid(_)));
        let closed = self.decode(LiveAudio::close).await;
        let has_speech = self.segmenters.silence().is_some() || self.answer.unread_s > 0.0;
        // After an answer, or before an error, silence alone makes no answer.
        if has_speech || (self.answer.index == 0 && !is_broken && closed.is_ok()) {
            let is_stopping = matches!(read, Err(Error::Unavailable(_)));
            self.end_answer(
                String::new(),
                if is_stopping { EndReason::ServerStopping } else { EndReason::StreamClosed },
            )
            .await?;
        }
        read.and(closed)
    }

    async fn read(&mut self, mut inputs: impl Stream<Item = Result<Input>> + Unpin) -> Result<()> {
        let stopping = self.engine.stopping.clone();
        let idle_s = self.engine.config.limits.idle_seconds.min(u32::MAX.into());
        let mut deadline = Instant::now() + Duration::from_secs(idle_s);
        loop {
            let provisional = select_all(self.tails.iter_mut().map(|tail| tail.next_text().boxed()));
            let provisional = provisional.map(|(text, channel, _)| (text, channel));
            tokio::select! {
                input = inputs.next() => {
                    let Some(input) = input else { return Ok(()) };
                    self.take(input?).await?;
                    deadline = Instant::now() + Duration::from_secs(idle_s);
                }
                (text, channel) = provisional => {
                    if let Some(text) = text.filter(|_| self.partials && self.queue.capacity() > 1) {
                        self.queue.try_send(Item::Partial { text, channel }).ok();
                    }
                }
                () = stopping.cancelled() => return self.drain(inputs).await,
                () = sleep_until(deadline) => {
                    let idle = format!("the caller sent nothing for {idle_s} s, which is `limits.idle_seconds`");
                    return Err(Error::TimedOut(idle));
                }
            }
        }
    }

    async fn drain(&mut self, mut inputs: impl Stream<Item = Result<Input>> + Unpin) -> Result<()> {
        let mut drain = Drain::start(self.engine.config.server.drain_seconds);
        while !drain.is_over() {
            let start = Instant::now();
            let Ok(input) = tokio::time::timeout_at(drain.until(), inputs.next()).await else { break };
            let Some(input) = input else { return Ok(()) };
            let waited = start.elapsed();
            let position = self.segmenters.position();
            self.take(input?).await?;
            drain.count(waited, seconds(self.segmenters.position() - position));
        }
        Err(Error::stopping())
    }

    async fn take(&mut self, input: Input) -> Result<()> {
        match input {
            Input::Audio(piece) => {
                self.decode(move |audio| audio.feed(piece)).await?;
                for (tail, segmenter) in self.tails.iter_mut().zip(self.segmenters.channels()) {
                    tail.look_ahead(&self.speech, segmenter, &self.settings, self.partials);
                }
            }
            Input::Frame { crop, time } => self.answer.frames.add(crop, time, self.answer.awaited.clone()),
            Input::EndAnswer { id } => {
                self.decode(LiveAudio::end_answer).await?;
                self.end_answer(id, EndReason::EndAnswer).await?;
            }
            Input::Options(options) => {
                if options.separate_channels && self.mixing != Mixing::Separate {
                    return Err(Error::Invalid("`separate_channels` can be set only in `start`".into()));
                }
                let settings = self.speech.settings(&options)?;
                if settings != self.settings {
                    let segments = self.segmenters.cut();
                    self.settle(segments).await?;
                }
                self.settings = settings;
            }
        }
        Ok(())
    }

    /// Does `first` to the decoder, and then hears all that it yields, about a second at a time.
    async fn decode(&mut self, first: impl FnOnce(&mut LiveAudio) + Send + 'static) -> Result<()> {
        let mut first = Some(first);
        while let Some(mut audio) = self.audio.take() {
            let first = first.take();
            let (chunks, has_more, mut audio) = spawn_blocking(move || {
                first.into_iter().for_each(|first| first(&mut audio));
                let mut chunks = Vec::new();
                let has_more = read_a_second(&mut audio, &mut chunks);
                (chunks, has_more, audio)
            })
            .await?;
            self.answer.unread_s += audio.take_unread_s();
            // After an error, the decoder is not asked again.
            self.audio = has_more.is_ok().then_some(audio);
            for chunk in chunks {
                self.hear(&chunk).await.inspect_err(|_| self.audio = None)?;
            }
            if !has_more? {
                break;
            }
        }
        Ok(())
    }

    async fn hear(&mut self, channels: &Channels) -> Result<()> {
        if channels.len() > self.tails.len() {
            self.more_channels.grow_to(((channels.len() - 1) * 2 * SEGMENT_BYTES) as u64)?;
            self.tails.resize_with(channels.len(), Tail::default);
        }
        let length = channels.first().map_or(0, Vec::len);
        for start in (0..length).step_by(PIECE) {
            let piece: Vec<_> = channels.iter().map(|samples| &samples[start..length.min(start + PIECE)]).collect();
            let segments = self.segmenters.push(&piece);
            self.settle(segments).await?;
            if self.segmenters.silence().zip(self.end_silence).is_some_and(|(silence, enough)| silence >= enough) {
                self.end_answer(String::new(), EndReason::Silence).await?;
            }
        }
        let got = ((self.segmenters.position() - self.answer.start) / SAMPLE_RATE) as u64;
        let limit = self.engine.config.limits.recording_seconds;
        if got > limit { Err(AudioError::TooLong { got, limit }.into()) } else { Ok(()) }
    }

    async fn settle(&mut self, segments: Vec<Segment>) -> Result<()> {
        for segment in segments {
            // Channels pass in the same time, so they share the cost.
            let cost = seconds(segment.samples.len()).max(LEAST_SEGMENT_S) / self.tails.len().min(2) as f32;
            let awaited = self.rate_limiter.spend(cost).then(|| self.answer.awaited.clone());
            let hearing = self.tails[segment.channel].settle(&self.speech, segment, &self.settings, awaited);
            self.queue.send(Item::Segment(hearing)).await.map_err(|_| Error::stopping())?;
        }
        Ok(())
    }

    async fn end_answer(&mut self, id: String, reason: EndReason) -> Result<()> {
        let at = Instant::now().into_std();
        self.answer.awaited.store(self.rate_limiter.spend(1.0), Relaxed);
        let tails = self.segmenters.finish();
        self.settle(tails).await?;
        let next = OpenAnswer::new(self.answer.index + 1, self.segmenters.position(), &self.outlet);
        let OpenAnswer { start, unread_s, frames, .. } = std::mem::replace(&mut self.answer, next);
        let transcript =
            Transcript { unread_s, ..self.speech.empty_transcript(&self.settings, seconds(self.answer.start - start)) };
        self.queue
            .send(Item::End(Box::new(Ending { id, reason, frames, transcript, at })))
            .await
            .map_err(|_| Error::stopping())
    }
}

/// Gives whether there may be more. What was read before an error is kept.
fn read_a_second(audio: &mut LiveAudio, chunks: &mut Vec<Channels>) -> Result<bool, AudioError> {
    let mut samples = 0;
    while samples < SAMPLE_RATE {
        let Some(chunk) = audio.read()? else { return Ok(false) };
        samples += chunk.first().map_or(0, Vec::len);
        chunks.push(chunk);
    }
    Ok(true)
}
