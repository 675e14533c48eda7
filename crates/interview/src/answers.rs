//! Cuts an interview's samples into segments and answers, and starts the work on them.

use crate::{
    AnswerStart, EndReason, Event, FrameTime, InterviewOptions, ResumePoint,
    audio::samples,
    demand::Permit,
    frames::{FrameContext, Frames},
    rate_limiter::RateLimiter,
    reporter::{Ending, Item},
    spoken::Spoken,
    tail::Tail,
};
use futures::{FutureExt, future::select_all};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::sync::{mpsc::Sender, watch};
use vivad_media::{AudioError, Channels, Cut, FilePlace, SAMPLE_RATE, Segment, Segmenters, seconds};
use vivad_roles::{Crop, SEGMENT_BYTES, Settings, Speech, Transcript};
use vivad_runtime::{Error, Reservation, Result, Urgency};
use vivad_scheduler::policy::{Need, Stage};

/// Audio goes to the segmenters this many samples at a time, and the end of an answer is checked after each piece.
const PIECE: usize = SAMPLE_RATE / 20;
/// The VAD detects speech this many samples after it starts.
const ONSET: usize = SAMPLE_RATE / 10;

pub struct OpenAnswer {
    pub index: u32,
    pub unread_s: f32,
    pub spoken: watch::Sender<Spoken>,
    start: usize,
    has_speech: bool,
    has_segments: bool,
    /// `Open`, until it has ended within its rate limit.
    stage: Stage,
    /// Those of its segments that were settled within the rate limit.
    live_segments: Vec<Urgency>,
    frame_urgency: Urgency,
    frames: Frames,
}

impl OpenAnswer {
    fn new(index: u32, start: usize, frame_context: &FrameContext) -> Self {
        Self {
            index,
            unread_s: 0.0,
            spoken: watch::Sender::default(),
            start,
            has_speech: false,
            has_segments: false,
            stage: Stage::Open,
            live_segments: Vec::new(),
            frame_urgency: Urgency::new(Need::Frame.priority(Stage::Open)),
            frames: Frames::new(frame_context.clone(), index),
        }
    }
}

pub struct Answers {
    pub open: OpenAnswer,
    pub end_silence: Option<Duration>,
    pub rate_limiter: RateLimiter,
    pub permit: Permit,
    /// While a reply may be requested, word times are computed even if the caller does not want them, so that citations
    /// have times.
    pub may_reply: bool,
    speech: Arc<Speech>,
    settings: Settings,
    partials: bool,
    voice_events: bool,
    max_seconds: u64,
    segmenters: Segmenters,
    /// The unsettled speech of each channel. The memory plan counts the first, and `more_channels` reserves the others.
    tails: Vec<Tail>,
    more_channels: Reservation,
    /// The position of the next sample in its file.
    file_place: FilePlace,
    /// If not, its files are not whole, and a place in one is no [`ResumePoint`].
    starts_at_the_first_byte: bool,
    frame_context: FrameContext,
    queue: Sender<Item>,
}

impl Answers {
    pub fn new(
        speech: Arc<Speech>,
        settings: Settings,
        options: &InterviewOptions,
        frame_context: FrameContext,
        queue: Sender<Item>,
        permit: Permit,
    ) -> Self {
        let config = speech.inbox.runtime.config.clone();
        let first = &options.checkpoint.open_answer;
        let start = samples(first.time_s);
        let cut = Cut { offset: options.checkpoint.audio_offset, samples: 0, header: first.header.clone() };
        Self {
            open: OpenAnswer::new(first.index, start, &frame_context),
            end_silence: options.end_silence,
            rate_limiter: RateLimiter::new(),
            permit,
            may_reply: config.llm.is_some() && !options.without_replies,
            speech,
            settings,
            partials: options.partials,
            voice_events: options.voice_events,
            max_seconds: config.limits.recording_seconds,
            segmenters: Segmenters::starting_at(start),
            tails: vec![Tail::default()],
            more_channels: frame_context.host_memory.empty_reservation(),
            file_place: FilePlace { file_offset: 0, samples: samples(first.skip_s), cut },
            starts_at_the_first_byte: options.checkpoint.audio_offset == 0,
            frame_context,
            queue,
        }
    }

    /// The stream's position, in samples.
    pub fn position(&self) -> usize {
        self.segmenters.position()
    }

    /// Whether the open answer has speech, or damage that may have been speech.
    pub fn has_speech(&self) -> bool {
        self.segmenters.silence().is_some() || self.open.unread_s > 0.0
    }

    fn transcription_settings(&self) -> Settings {
        let mut settings = self.settings.clone();
        settings.word_times |= self.may_reply && self.speech.abilities.has_word_times;
        settings
    }

    /// Speech that has already arrived is settled and transcribed with the old settings.
    pub async fn change_settings(&mut self, settings: Settings) -> Result<()> {
        if settings != self.settings {
            let segments = self.segmenters.cut();
            self.settle(segments).await?;
        }
        self.settings = settings;
        Ok(())
    }

    pub fn add_frame(&mut self, request: u64, crop: Crop, time: FrameTime) {
        self.open.frames.add(request, crop, time, self.open.frame_urgency.clone());
    }

    pub async fn push_audio(&mut self, place: FilePlace, channels: &Channels) -> Result<()> {
        if channels.len() > self.tails.len() {
            self.more_channels.grow_to(((channels.len() - 1) * 2 * SEGMENT_BYTES) as u64)?;
            self.tails.resize_with(channels.len(), Tail::default);
        }
        let length = channels.first().map_or(0, Vec::len);
        for start in (0..length).step_by(PIECE) {
            let end = length.min(start + PIECE);
            let segments =
                self.segmenters.push(&channels.iter().map(|samples| &samples[start..end]).collect::<Vec<_>>());
            self.file_place = FilePlace { samples: place.samples + end, ..place.clone() };
            let Some(silence) = self.segmenters.silence() else { continue };
            if !std::mem::replace(&mut self.open.has_speech, true) {
                self.tell(Event::SpeechStarted { time_s: seconds(self.position().saturating_sub(silence + ONSET)) })
                    .await?;
            }
            self.settle(segments).await?;
            if self.end_silence.is_some_and(|enough| silence >= (enough.as_secs_f64() * SAMPLE_RATE as f64) as usize) {
                self.end(EndReason::Silence, None).await?;
            }
        }
        self.permit.count_audio(seconds(length));
        let got = ((self.position() - self.open.start) / SAMPLE_RATE) as u64;
        if got > self.max_seconds { Err(AudioError::TooLong { got, limit: self.max_seconds }.into()) } else { Ok(()) }
    }

    /// Starts any provisional text that is due for the unsettled speech. Partials are tried even on a busy device.
    pub fn look_ahead(&mut self, has_time: bool) {
        if !(self.partials || has_time) {
            return;
        }
        let settings = self.transcription_settings();
        for (tail, segmenter) in self.tails.iter_mut().zip(self.segmenters.channels()) {
            tail.look_ahead(&self.speech, segmenter, &settings, self.partials);
        }
    }

    /// Waits for the next provisional text, and queues it as a partial if partials are on and the queue has space.
    pub async fn next_partial(&mut self) {
        let (text, channel, _) = select_all(self.tails.iter_mut().map(|tail| tail.next_text().boxed())).await;
        if let Some(text) = text.filter(|_| self.partials && self.queue.capacity() > 1) {
            self.queue.try_send(Item::Partial { text, channel }).ok();
        }
    }

    async fn tell(&self, event: Event) -> Result<()> {
        if self.voice_events { self.frame_context.outbox.send(self.open.index, event).await } else { Ok(()) }
    }

    async fn settle(&mut self, segments: Vec<Segment>) -> Result<()> {
        for segment in segments {
            self.permit.count_window();
            let cost = seconds(segment.samples.len()) / self.tails.len() as f32;
            let stage = self.rate_limiter.serve(cost, self.open.stage);
            let settings = self.transcription_settings();
            let (transcription, urgency) = self.tails[segment.channel].settle(&self.speech, segment, &settings, stage);
            if stage == Stage::Open {
                self.open.live_segments.push(urgency.clone());
            }
            let item = Item::Segment {
                transcription,
                shows_words: self.settings.word_times,
                spoken: self.open.spoken.clone(),
                urgency,
            };
            self.open.has_segments = true;
            self.queue.send(item).await.map_err(|_| Error::stopping())?;
        }
        Ok(())
    }

    /// Drops the unsettled speech. Settled text cannot be taken back, so an answer that has any ends here.
    pub async fn clear(&mut self) -> Result<()> {
        self.segmenters.finish();
        self.tails.fill_with(Tail::default);
        if self.open.has_segments {
            return self.end(EndReason::EndAnswer, None).await;
        }
        self.open.has_speech = false;
        self.open.start = self.position();
        Ok(())
    }

    /// `request` is the id of the caller's request to end it, and the offset in the audio at which that came.
    pub async fn end(&mut self, reason: EndReason, request: Option<(String, u64)>) -> Result<()> {
        let at = Instant::now();
        let stage = self.rate_limiter.serve(0.0, Stage::Ended);
        if stage == Stage::Ended {
            self.open.stage = stage;
            self.open.frame_urgency.set(Need::Frame.priority(stage));
            for urgency in &self.open.live_segments {
                urgency.set(Need::Segment.priority(stage));
            }
        }
        // The device may be asleep while this answer's frames wait for a batch.
        self.speech.inbox.wake();
        self.tell(Event::Ended { time_s: seconds(self.position()), reason, has_speech: self.open.has_speech }).await?;
        let tails = self.segmenters.finish();
        self.settle(tails).await?;
        let next = OpenAnswer::new(self.open.index.wrapping_add(1), self.position(), &self.frame_context);
        let (id, ended_at_offset) = request.unzip();
        let FilePlace { file_offset, samples, cut } = self.file_place.clone();
        let exact_s = |samples: usize| samples as f64 / SAMPLE_RATE as f64;
        let resume = ResumePoint {
            answer_index: next.index,
            start_s: exact_s(next.start),
            file_offset,
            skip_s: exact_s(samples),
        };
        let skip_s = exact_s(samples - cut.samples);
        let next_start =
            AnswerStart { index: next.index, time_s: resume.start_s, header: cut.header, skip_s, ended_at_offset };
        let OpenAnswer { start, unread_s, frames, spoken, .. } = std::mem::replace(&mut self.open, next);
        let duration_s = seconds(self.open.start - start);
        let transcript = Transcript { unread_s, ..self.speech.empty_transcript(&self.settings, duration_s) };
        self.permit.end_answer();
        let dropouts = self.segmenters.take_dropouts();
        let ending = Ending {
            id: id.unwrap_or_default(),
            reason,
            frames,
            transcript,
            dropouts,
            resume: self.starts_at_the_first_byte.then_some(resume),
            next_start,
            audio_offset: cut.offset,
            spoken,
            stage,
            at,
        };
        self.queue.send(Item::End(Box::new(ending))).await.map_err(|_| Error::stopping())
    }
}
