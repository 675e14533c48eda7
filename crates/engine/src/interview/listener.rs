//! Turns an interview's messages into segments and answers, and starts the work on them.

use super::{
    EndReason, Events, Input, Interview, Seat,
    frames::{Frames, Outlet},
    reporter::{Ending, Hearing, Item},
};
use crate::{
    Engine, Error, Priority, Result,
    config::Window,
    speech::{Settings, Speech, Urgency},
};
use futures::{Stream, StreamExt, future::MaybeDone};
use std::{
    ops::Range,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};
use tokio::{
    sync::mpsc::Sender,
    task::spawn_blocking,
    time::{Instant, sleep, sleep_until},
};
use tokio_util::task::AbortOnDropHandle;
use vivad_media::{AudioError, LiveAudio, SAMPLE_RATE, Segment, Segmenter, seconds};

/// Silence is looked for after each this many samples.
const PIECE: usize = SAMPLE_RATE / 20;
/// A partial is due after this much new speech.
const PARTIAL_SAMPLES: usize = SAMPLE_RATE;
/// Without partials, a speaker who never pauses still gets a draft after this much.
const DRAFT_SAMPLES: usize = 6 * SAMPLE_RATE;
/// Provisional work waits this long, so that none starts on audio that arrives faster than it is spoken.
const PROVISIONAL_DELAY: Duration = Duration::from_millis(20);

/// Live priority is for audio at the pace of speech. A stream that floods runs out of credit, and is then served like
/// an upload, so that it costs the others nothing.
struct Credit {
    seconds: f32,
    at: Instant,
}

impl Credit {
    const MOST_S: f32 = 90.0;
    /// A short segment takes a whole window too.
    const LEAST_SEGMENT_S: f32 = 3.0;

    fn spend(&mut self, seconds: f32) -> bool {
        let elapsed = std::mem::replace(&mut self.at, Instant::now()).elapsed().as_secs_f32();
        self.seconds = ((self.seconds + 1.25 * elapsed).min(Self::MOST_S) - seconds).max(-Self::MOST_S);
        self.seconds >= 0.0
    }
}

/// Work on the unsettled tail.
struct Provisional {
    range: Range<usize>,
    /// Begun at a pause with the settled text's own settings, so that it can become that text.
    speculative: bool,
    awaited: Arc<AtomicBool>,
    hearing: Hearing,
}

struct OpenAnswer {
    index: u32,
    start: usize,
    spoken: usize,
    awaited: Arc<AtomicBool>,
    frames: Frames,
}

impl OpenAnswer {
    fn new(index: u32, start: usize, outlet: &Outlet) -> Self {
        Self { index, start, spoken: 0, awaited: Arc::default(), frames: Frames::new(outlet.clone(), index) }
    }
}

pub struct Listener {
    engine: Arc<Engine>,
    speech: Arc<Speech>,
    settings: Settings,
    end_silence: Option<usize>,
    partials: bool,
    /// Away while it decodes on another thread.
    audio: Option<LiveAudio>,
    segmenter: Segmenter,
    answer: OpenAnswer,
    provisional: Option<Provisional>,
    /// The last provisional text of the unsettled tail.
    draft: Arc<[u32]>,
    credit: Credit,
    outlet: Outlet,
    queue: Sender<Item>,
}

impl Listener {
    pub(super) fn new(interview: Interview, queue: Sender<Item>, events: Events) -> (Self, Seat) {
        let Interview { engine, speech, vision, options, settings, audio, seat } = interview;
        let outlet = Outlet { vision, events, room: engine.room.clone(), with_embeddings: options.frame_embeddings };
        let this = Self {
            engine,
            speech,
            settings,
            end_silence: options.end_silence.map(|silence| (silence.as_secs_f64() * SAMPLE_RATE as f64) as usize),
            partials: options.partials,
            audio: Some(audio),
            segmenter: Segmenter::default(),
            answer: OpenAnswer::new(0, 0, &outlet),
            provisional: None,
            draft: Arc::default(),
            credit: Credit { seconds: Credit::MOST_S, at: Instant::now() },
            outlet,
            queue,
        };
        (this, seat)
    }

    pub async fn run(mut self, mut inputs: impl Stream<Item = Result<Input>> + Unpin) -> Result<()> {
        let (stopping, idle_s) =
            (self.engine.stopping.clone(), self.engine.config.limits.idle_seconds.min(u32::MAX.into()));
        let mut deadline = Instant::now() + Duration::from_secs(idle_s);
        let (reason, result) = loop {
            let running = self
                .provisional
                .as_mut()
                .map(|work| &mut work.hearing)
                .filter(|work| matches!(work, MaybeDone::Future(_)));
            tokio::select! {
                input = inputs.next() => match input {
                    Some(input) => {
                        self.take(input?).await?;
                        deadline = Instant::now() + Duration::from_secs(idle_s);
                    }
                    None => break (EndReason::StreamClosed, Ok(())),
                },
                Some(()) = async { running?.await; Some(()) } => self.take_provisional(),
                () = stopping.cancelled() => break (EndReason::ServerStopping, Err(Error::stopping())),
                () = sleep_until(deadline) => {
                    let idle = format!("the caller sent nothing for {idle_s} s, which is `limits.idle_seconds`");
                    break (EndReason::StreamClosed, Err(Error::TimedOut(idle)));
                }
            }
        };
        self.decode(|audio| {
            audio.close();
            Ok(())
        })
        .await?;
        self.flush().await?;
        // After an answer, silence alone makes no further one.
        if self.answer.index == 0 || self.segmenter.silence().is_some() {
            self.end_answer(String::new(), reason).await?;
        }
        result
    }

    async fn take(&mut self, input: Input) -> Result<()> {
        match input {
            Input::Audio(piece) => {
                self.decode(move |audio| audio.feed(piece)).await?;
                self.look_ahead();
            }
            Input::Frame { crop, time_s } => self.answer.frames.add(crop, time_s, self.answer.awaited.clone()),
            Input::EndAnswer { id } => {
                self.flush().await?;
                self.end_answer(id, EndReason::EndAnswer).await?;
            }
            Input::Options(options) => {
                let settings = self.speech.settings(&options)?;
                if let Some(segment) = (settings != self.settings).then(|| self.segmenter.cut()).flatten() {
                    self.settle(segment).await?;
                }
                self.settings = settings;
            }
        }
        Ok(())
    }

    /// Does `first` to the decoder, and then hears all that it yields, about a second at a time.
    async fn decode(
        &mut self,
        first: impl FnOnce(&mut LiveAudio) -> Result<(), AudioError> + Send + 'static,
    ) -> Result<()> {
        let mut first = Some(first);
        while let Some(mut audio) = self.audio.take() {
            let first = first.take();
            let (samples, audio) = spawn_blocking(move || {
                let read = || -> Result<Vec<f32>, AudioError> {
                    first.map_or(Ok(()), |first| first(&mut audio))?;
                    let mut samples = Vec::new();
                    while let Some(more) = if samples.len() < SAMPLE_RATE { audio.read()? } else { None } {
                        samples.extend(more);
                    }
                    Ok(samples)
                };
                (read(), audio)
            })
            .await?;
            self.audio = Some(audio);
            let samples = samples?;
            self.hear(&samples).await?;
            if samples.len() < SAMPLE_RATE {
                break;
            }
        }
        Ok(())
    }

    async fn flush(&mut self) -> Result<()> {
        let samples = self.audio.as_mut().map_or(Ok(Vec::new()), LiveAudio::end_answer)?;
        self.hear(&samples).await
    }

    async fn hear(&mut self, samples: &[f32]) -> Result<()> {
        for piece in samples.chunks(PIECE) {
            for segment in self.segmenter.push(piece) {
                self.settle(segment).await?;
            }
            if self.segmenter.silence().zip(self.end_silence).is_some_and(|(silence, enough)| silence >= enough) {
                self.end_answer(String::new(), EndReason::Silence).await?;
            }
        }
        let (got, limit) = (
            ((self.segmenter.position() - self.answer.start) / SAMPLE_RATE) as u64,
            self.engine.config.limits.recording_seconds,
        );
        if got > limit { Err(AudioError::TooLong { got, limit }.into()) } else { Ok(()) }
    }

    fn start(&self, segment: Segment, settings: Settings, urgency: Urgency) -> Hearing {
        let (speech, delay) = (self.speech.clone(), urgency.priority == Priority::Spare);
        MaybeDone::Future(AbortOnDropHandle::new(tokio::spawn(async move {
            if delay {
                sleep(PROVISIONAL_DELAY).await;
            }
            speech.hear(segment, settings, urgency).await
        })))
    }

    async fn settle(&mut self, segment: Segment) -> Result<()> {
        let range = segment.start..segment.start + segment.samples.len();
        let live = self.credit.spend(seconds(range.len()).max(Credit::LEAST_SEGMENT_S));
        self.answer.spoken += segment.spoken;
        let draft = std::mem::take(&mut self.draft);
        let hearing = match self.provisional.take().filter(|work| live && work.speculative && work.range == range) {
            Some(work) => {
                work.awaited.store(true, Relaxed);
                work.hearing
            }
            None => {
                let priority = if live { Priority::Live } else { Priority::Normal };
                self.start(
                    segment,
                    self.settings.clone(),
                    Urgency { priority, awaited: live.then(|| self.answer.awaited.clone()), draft },
                )
            }
        };
        self.queue.send(Item::Segment(hearing)).await.map_err(|_| Error::stopping())
    }

    async fn end_answer(&mut self, id: String, reason: EndReason) -> Result<()> {
        let at = Instant::now().into_std();
        self.answer.awaited.store(self.credit.spend(1.0), Relaxed);
        if let Some(tail) = self.segmenter.finish() {
            self.settle(tail).await?;
        }
        let next = OpenAnswer::new(self.answer.index + 1, self.segmenter.position(), &self.outlet);
        let OpenAnswer { start, spoken, frames, .. } = std::mem::replace(&mut self.answer, next);
        let (language, duration_s) = (self.speech.language_of(&self.settings), seconds(self.answer.start - start));
        let ending = Ending { id, reason, frames, language, duration_s, speech_s: seconds(spoken), at };
        self.queue.send(Item::End(ending)).await.map_err(|_| Error::stopping())
    }

    /// At a pause, starts on the tail in case the answer is over. Otherwise keeps one partial or draft going.
    fn look_ahead(&mut self) {
        let (Some(range), paused) = (self.segmenter.tail_range(), self.segmenter.is_paused()) else { return };
        let interval = match (self.partials, self.speech.is_stepped()) {
            (true, _) => PARTIAL_SAMPLES,
            (false, true) => DRAFT_SAMPLES,
            (false, false) if paused => 0,
            (false, false) => return,
        };
        let due = match &self.provisional {
            Some(work) if paused => !(work.speculative && work.range == range),
            Some(work) => !matches!(work.hearing, MaybeDone::Future(_)) && range.end >= work.range.end + interval,
            None => paused || range.len() >= interval,
        };
        if let Some(tail) = due.then(|| self.segmenter.tail()).flatten() {
            let (mut settings, awaited) = (self.settings.clone(), Arc::<AtomicBool>::default());
            if !paused {
                (settings.window, settings.word_times) = (Window::Fitted, false);
            }
            let urgency =
                Urgency { priority: Priority::Spare, awaited: Some(awaited.clone()), draft: self.draft.clone() };
            let hearing = self.start(tail, settings, urgency);
            self.provisional = Some(Provisional { range, speculative: paused, awaited, hearing });
        }
    }

    fn take_provisional(&mut self) {
        let done = self.provisional.as_mut().and_then(|work| Pin::new(&mut work.hearing).output_mut());
        let Some(Ok(Ok(heard))) = done else { return };
        self.draft = heard.segment.tokens.clone();
        if self.partials && self.queue.capacity() > 1 {
            self.queue.try_send(Item::Partial(heard.segment.text.clone())).ok();
        }
    }
}
