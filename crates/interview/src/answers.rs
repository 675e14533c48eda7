//! The open answer: hands its segments to the reporter, and ends, reopens and closes it.
//!
//! A hands-free answer that has ended stays the open one until it is closed. The audio from one end to the next is a
//! part, which is an answer of its own or more of the one before.

use crate::{
    AnswerStart, EndReason, EndedAnswer, Event, FrameTime, InterviewOptions, ResumePoint,
    audio::samples,
    frames::{FrameContext, Frames},
    hearing::{Aside, Hearing},
    reporter::{Ending, Item},
    spoken::Spoken,
};
use std::time::Instant;
use tokio::sync::{mpsc::Sender, watch};
use vivad_media::{AudioError, Cut, FilePlace, SAMPLE_RATE, seconds};
use vivad_roles::{Crop, Transcript};
use vivad_runtime::{Error, Result, Urgency};
use vivad_scheduler::policy::{Need, Stage};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum State {
    #[default]
    Open,
    Ended,
    Reopened,
}

#[derive(Default)]
pub struct OpenAnswer {
    pub index: u32,
    pub state: State,
    pub spoken: watch::Sender<Spoken>,
    /// The id of the reply that was last requested for it.
    pub reply: Option<u64>,
    /// What a reply to the answer after it follows.
    next_spoken: watch::Sender<Spoken>,
    start: usize,
}

pub struct Part {
    /// From 0 in each stream.
    pub number: u32,
    pub unread_s: f32,
    start: usize,
    has_segments: bool,
    /// The end of the speech whose whole text the reporter has been told, in case the answer is over.
    guess: Option<usize>,
    frame_urgency: Urgency,
    frames: Frames,
}

impl Part {
    fn new(number: u32, start: usize, frames: Frames) -> Self {
        let frame_urgency = Urgency::new(Need::Frame.priority(Stage::Open));
        Self { number, unread_s: 0.0, start, has_segments: false, guess: None, frame_urgency, frames }
    }
}

/// How an answer is ended.
#[derive(Default)]
pub struct End {
    pub reason: EndReason,
    pub id: String,
    /// The offset in the audio at which the caller asked for it.
    pub asked_at_offset: Option<u64>,
    /// Set if it can reopen. The reporter adds the transcript.
    pub reopenable: Option<EndedAnswer>,
}

pub struct Answers {
    pub open: OpenAnswer,
    pub part: Part,
    pub hearing: Hearing,
    partials: bool,
    is_hands_free: bool,
    voice_events: bool,
    /// The position of the next sample in its file.
    file_place: FilePlace,
    /// If not, its files are not whole, and a place in one is no [`ResumePoint`].
    starts_at_the_first_byte: bool,
    frame_context: FrameContext,
    queue: Sender<Item>,
}

impl Answers {
    pub fn new(hearing: Hearing, options: &InterviewOptions, frame_context: FrameContext, queue: Sender<Item>) -> Self {
        let first = &options.checkpoint.open_answer;
        let start = hearing.position();
        let cut = Cut { offset: options.checkpoint.audio_offset, samples: 0, header: first.header.clone() };
        let state = match &first.ended {
            None => State::Open,
            Some(ended) if ended.is_reopened => State::Reopened,
            Some(_) => State::Ended,
        };
        let spoken = watch::Sender::new(Spoken::of_the_open_answer(&options.checkpoint));
        Self {
            open: OpenAnswer { index: first.index, state, spoken, start, ..OpenAnswer::default() },
            part: Part::new(0, start, Frames::new(frame_context.clone(), first.index)),
            hearing,
            partials: options.partials,
            is_hands_free: options.is_hands_free,
            voice_events: options.voice_events,
            file_place: FilePlace { file_offset: 0, samples: samples(first.skip_s), cut },
            starts_at_the_first_byte: options.checkpoint.audio_offset == 0,
            frame_context,
            queue,
        }
    }

    /// Whether the open part has sound to report, or damage that may have been speech.
    pub fn has_news(&self) -> bool {
        self.hearing.last_speech().is_some()
            || self.hearing.has_set_anything_aside()
            || self.part.unread_s > 0.0
            || self.open.state == State::Reopened
    }

    /// The answer that a new reply is for, and its text. That is the next one once the open one has been delivered.
    pub fn to_reply_to(&self) -> (u32, watch::Receiver<Spoken>) {
        match self.open.state {
            State::Open => (self.open.index, self.open.spoken.subscribe()),
            State::Ended | State::Reopened => (self.open.index.wrapping_add(1), self.open.next_spoken.subscribe()),
        }
    }

    pub fn add_frame(&mut self, request: u64, crop: Crop, time: FrameTime) {
        self.part.frames.add(request, crop, time, self.part.frame_urgency.clone());
    }

    /// `end` is the place in the file after these samples.
    pub fn push_audio(&mut self, channels: &[&[f32]], end: FilePlace) -> Result<()> {
        self.hearing.push(channels)?;
        self.file_place = end;
        let limit = self.hearing.speech.inbox.runtime.config.limits.recording_seconds;
        let got = ((self.hearing.position() - self.open.start) / SAMPLE_RATE) as u64;
        if got > limit { Err(AudioError::TooLong { got, limit }.into()) } else { Ok(()) }
    }

    pub fn look_ahead(&mut self, has_time: bool, pauses_end_answers: bool) {
        self.hearing.look_ahead(self.partials, has_time, pauses_end_answers);
    }

    /// Waits for the next provisional text, and queues it as a partial if partials are on and the queue has space.
    pub async fn next_partial(&mut self) {
        let (text, channel) = self.hearing.next_text().await;
        let is_wanted = self.partials && self.open.state != State::Ended && self.queue.capacity() > 1;
        if let Some(text) = text.filter(|_| is_wanted) {
            self.queue.try_send(Item::Partial { text, channel }).ok();
        }
    }

    /// Lets the reply begin once the whole text up to a pause is known, and stops it when the speech goes on.
    pub async fn guess_the_text(&mut self) -> Result<()> {
        let last_speech = self.hearing.last_speech();
        if self.open.state == State::Ended || self.part.guess == last_speech {
            return Ok(());
        }
        let tails = self.hearing.final_tails();
        let had_guess = std::mem::replace(&mut self.part.guess, tails.as_ref().and(last_speech)).is_some();
        if had_guess || tails.is_some() {
            self.send(Item::Guess { tails, spoken: self.open.spoken.clone() }).await?;
        }
        Ok(())
    }

    /// Sends an event about speaking, to a caller who wants those.
    pub async fn tell(&self, event: Event) -> Result<()> {
        if self.is_hands_free {
            self.send(Item::Told { event, at_s: seconds(self.hearing.position()) }).await
        } else if self.voice_events {
            self.frame_context.outbox.send(self.open.index, event).await
        } else {
            Ok(())
        }
    }

    async fn send(&self, item: Item) -> Result<()> {
        self.queue.send(item).await.map_err(|_| Error::stopping())
    }

    pub async fn hand_on_settled(&mut self) -> Result<()> {
        for settled in std::mem::take(&mut self.hearing.settled) {
            self.part.has_segments = true;
            self.send(Item::Segment { settled, spoken: self.open.spoken.clone() }).await?;
        }
        Ok(())
    }

    /// Drops the unsettled speech. Settled text cannot be taken back, so an answer that has any ends here.
    pub async fn clear(&mut self) -> Result<()> {
        self.hearing.clear();
        if self.part.has_segments {
            return self.end(End { reason: EndReason::EndAnswer, ..End::default() }).await;
        }
        self.hearing.aside = Aside::default();
        self.open.start = self.hearing.position();
        self.part.start = self.open.start;
        Ok(())
    }

    pub async fn reopen(&mut self, time_s: f32) -> Result<()> {
        self.open.state = State::Reopened;
        self.send(Item::Reopen { time_s, spoken: self.open.spoken.clone() }).await
    }

    /// Makes an answer that has ended final. The open part becomes the next answer's.
    pub async fn close(&mut self) -> Result<()> {
        let spoken = self.open_next(self.part.start);
        self.part.frames.answer = self.open.index;
        self.send(Item::Close { spoken }).await
    }

    /// Gives the text of the answer before.
    fn open_next(&mut self, start: usize) -> watch::Sender<Spoken> {
        let OpenAnswer { index, spoken, next_spoken, .. } = std::mem::take(&mut self.open);
        self.open = OpenAnswer { index: index.wrapping_add(1), spoken: next_spoken, start, ..OpenAnswer::default() };
        spoken
    }

    pub async fn end(&mut self, End { reason, id, asked_at_offset, reopenable }: End) -> Result<()> {
        let at = Instant::now();
        let position = self.hearing.position();
        let stage = self.hearing.hurry();
        self.part.frame_urgency.set(Need::Frame.priority(stage));
        // The device may be asleep while this answer's frames wait for a batch.
        self.hearing.speech.inbox.wake();
        if self.voice_events {
            let has_speech = self.hearing.last_speech().is_some();
            self.tell(Event::Ended { time_s: seconds(position), reason, has_speech, reply: self.open.reply }).await?;
        }
        self.hearing.finish(stage, reopenable.is_some());
        self.hand_on_settled().await?;
        self.hearing.permit.end_answer();

        let spoken = if reopenable.is_some() {
            self.open.state = State::Ended;
            self.open.spoken.clone()
        } else {
            self.open_next(position)
        };
        let frames = Frames::new(self.frame_context.clone(), self.open.index);
        let next = Part::new(self.part.number.wrapping_add(1), position, frames);
        let part = std::mem::replace(&mut self.part, next);
        let Aside { rejected, background } = std::mem::take(&mut self.hearing.aside);
        let empty = self.hearing.speech.empty_transcript(&self.hearing.settings, seconds(position - part.start));

        let FilePlace { file_offset, samples, cut } = self.file_place.clone();
        let exact_s = |samples: usize| samples as f64 / SAMPLE_RATE as f64;
        let answer_index = self.open.index.wrapping_add(reopenable.is_some().into());
        let resume = ResumePoint { answer_index, start_s: exact_s(position), file_offset, skip_s: exact_s(samples) };
        let ending = Ending {
            id,
            reason,
            part: part.number,
            frames: part.frames,
            transcript: Transcript { unread_s: part.unread_s, rejected, background, ..empty },
            dropouts: self.hearing.take_dropouts(),
            resume: self.starts_at_the_first_byte.then_some(resume),
            next_start: AnswerStart {
                index: self.open.index,
                time_s: resume.start_s,
                header: cut.header,
                skip_s: exact_s(samples - cut.samples),
                ended_at_offset: asked_at_offset,
                ended: reopenable,
                levels: self.hearing.levels(),
            },
            audio_offset: cut.offset,
            spoken,
            stage,
            at,
        };
        self.send(Item::End(Box::new(ending))).await
    }
}
