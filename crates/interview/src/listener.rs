//! Reads an interview's messages until its stream ends, and hands each to the part that it is for.

use crate::{
    Admission, Checkpoint, EndReason, Input, UnfinishedReply,
    answers::{Answers, End, State},
    audio::Audio,
    drain::Drain,
    outbox::Outbox,
    replies::Replies,
    reply::ReplyAddress,
    turns::Turns,
};
use futures::{Stream, StreamExt};
use std::{sync::Arc, time::Duration};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};
use vivad_media::{Channels, FilePlace, LiveAudio, Mixing, SAMPLE_RATE, seconds};
use vivad_runtime::{Error, Result};
use vivad_scheduler::policy::Stage;

/// Turns are decided at each multiple of this many samples, however the audio is cut.
const TICK: usize = SAMPLE_RATE / 20;
/// Once no audio has come for this long, the clock counts as silence. A recorder's pieces may be a second apart.
const AUDIO_GRACE: Duration = Duration::from_millis(1500);
const CLOCK_TICK: Duration = Duration::from_millis(100);

pub struct Listener<'a> {
    pub admission: Arc<Admission>,
    pub outbox: Outbox,
    pub mixing: Mixing,
    pub audio: Audio,
    pub answers: Answers,
    pub turns: Turns,
    pub replies: &'a mut Replies,
}

impl Listener<'_> {
    /// However the stream ends, the answer so far is delivered first, and so are the replies that are due.
    pub async fn run(mut self, inputs: impl Stream<Item = Result<Input>> + Unpin) -> Result<()> {
        let read = self.read(inputs).await;
        if read.is_err() {
            self.outbox.ledger.lock().cut_off(self.answers.open.index);
        }
        let is_broken = matches!(read, Err(Error::Invalid(_)));
        let closed = self.decode(LiveAudio::close).await;
        self.turns.conclude(&mut self.answers).await?;
        if self.answers.open.state == State::Ended && self.answers.has_news() {
            self.turns.end(&mut self.answers, End::default()).await?;
        }
        // Trailing silence gives an empty answer only if the stream has had no answer and no invalid input.
        let has_had_no_answer = self.answers.open.index == 0 && self.answers.open.state == State::Open;
        if self.answers.has_news() || (has_had_no_answer && !is_broken && closed.is_ok()) {
            let is_stopping = matches!(read, Err(Error::Unavailable(_)));
            if is_stopping {
                self.replies.cancel(Some(self.answers.open.index));
            }
            let reason = if is_stopping { EndReason::ServerStopping } else { EndReason::StreamClosed };
            self.turns.end(&mut self.answers, End { reason, ..End::default() }).await?;
        }
        drop(self.turns);
        drop(self.answers);
        self.replies.finish().await;
        read.and(closed)
    }

    async fn read(&mut self, mut inputs: impl Stream<Item = Result<Input>> + Unpin) -> Result<()> {
        let stopping = self.admission.runtime.stopping.clone();
        let idle_s = self.admission.runtime.config.limits.idle_seconds.min(u32::MAX.into());
        let mut deadline = Instant::now() + Duration::from_secs(idle_s);
        let mut silent_from = Instant::now() + AUDIO_GRACE;
        let mut next_tick = silent_from;
        loop {
            if self.turns.usual_waits.is_some() {
                self.answers.guess_the_text().await?;
            }
            tokio::select! {
                biased;
                () = stopping.cancelled() => return self.drain(inputs).await,
                () = self.answers.next_partial() => {}
                input = inputs.next() => {
                    let Some(input) = input.transpose()? else { return Ok(()) };
                    let restarts_the_clock = matches!(input, Input::Audio(_) | Input::PutQuestion(_) | Input::EndQuestion);
                    self.take(input).await?;
                    deadline = Instant::now() + Duration::from_secs(idle_s);
                    if restarts_the_clock {
                        silent_from = Instant::now() + AUDIO_GRACE;
                        next_tick = silent_from + CLOCK_TICK;
                    }
                }
                () = sleep_until(next_tick), if self.turns.is_waiting(&self.answers) => {
                    self.turns.follow(&mut self.answers, silent_from.elapsed()).await?;
                    next_tick = Instant::now() + CLOCK_TICK;
                }
                () = sleep_until(deadline) => {
                    let idle = format!("the caller sent nothing for {idle_s} s, which is `limits.idle_seconds`");
                    return Err(Error::TimedOut(idle));
                }
            }
        }
    }

    async fn drain(&mut self, mut inputs: impl Stream<Item = Result<Input>> + Unpin) -> Result<()> {
        let mut drain = Drain::start(self.admission.runtime.config.server.drain_seconds);
        while !drain.is_over() {
            let start = Instant::now();
            let Ok(input) = tokio::time::timeout_at(drain.until(), inputs.next()).await else { break };
            let Some(input) = input else { return Ok(()) };
            let waited = start.elapsed();
            let position = self.answers.hearing.position();
            self.take(input?).await?;
            drain.count(waited, seconds(self.answers.hearing.position() - position));
        }
        Err(Error::stopping())
    }

    async fn take(&mut self, input: Input) -> Result<()> {
        if matches!(input, Input::PutQuestion(_)) {
            self.turns.make_way_for_a_question(&mut self.answers).await?;
        }
        let (replied_index, spoken) = self.answers.to_reply_to();
        let number = match self.outbox.is_resumable {
            true => self.outbox.ledger.lock().read(&input, self.answers.part.number, replied_index)?,
            false => 0,
        };
        match input {
            Input::Audio(piece) => {
                let feed = self.audio.feeding(piece);
                self.decode(feed).await?;
                self.answers.look_ahead(self.admission.has_time_for_provisional(), self.turns.usual_waits.is_some());
            }
            Input::Frame { crop, time } => self.answers.add_frame(number, crop, time),
            Input::EndAnswer { id } => {
                self.decode(LiveAudio::end_answer).await?;
                self.turns.conclude(&mut self.answers).await?;
                let asked_at_offset = Some(self.audio.offset);
                let end = End { reason: EndReason::EndAnswer, id, asked_at_offset, reopenable: None };
                self.turns.end(&mut self.answers, end).await?;
            }
            Input::Clear => {
                self.decode(LiveAudio::end_answer).await?;
                self.turns.forget_the_part();
                self.answers.clear().await?;
            }
            Input::Waits { waits, needs_words } => {
                self.turns.usual_waits = waits;
                self.turns.needs_words = needs_words;
                self.answers.hearing.needs_word_times |= needs_words;
            }
            Input::PutQuestion(question) => self.turns.put_question(&mut self.answers, question).await?,
            Input::EndQuestion => self.turns.end_question(&self.answers)?,
            Input::Format(format) => {
                self.decode(LiveAudio::close).await?;
                self.audio = Audio::new(format, self.mixing, &Checkpoint::default())?;
            }
            Input::Options(options) => {
                if options.separate_channels && self.mixing != Mixing::Separate {
                    return Err(Error::Invalid("`separate_channels` can be set only in `start`".into()));
                }
                let settings = self.answers.hearing.speech.settings(&options)?;
                self.answers.hearing.change_settings(settings);
                self.turns.hand_on(&mut self.answers).await?;
            }
            Input::Reply { id, request } => {
                let hearing = &mut self.answers.hearing;
                hearing.needs_word_times = true;
                hearing.permit.count_reply();
                let stage = hearing.rate_limiter.serve(0.0, Stage::Open);
                let open = &mut self.answers.open;
                open.reply = Some(id);
                let unfinished = self.outbox.ledger.lock().unfinished_reply(number);
                let is_written = unfinished.as_ref().is_some_and(|reply| reply.is_written);
                let (answer_index, spoken) = match unfinished {
                    Some(reply) if reply.answer.index == open.index => (open.index, open.spoken.subscribe()),
                    Some(UnfinishedReply { answer, .. }) => (answer.index, watch::channel(answer.into()).1),
                    None => (replied_index, spoken),
                };
                let address = ReplyAddress { answer_index, id, number };
                self.replies.start(address, request, spoken, stage, is_written).await?;
            }
            Input::CancelReply { answer_index } => self.replies.cancel(answer_index),
        }
        Ok(())
    }

    /// Applies `first` to the decoder, and then passes all the audio that it yields to the segmenters.
    async fn decode(&mut self, first: impl FnOnce(&mut LiveAudio) + Send + 'static) -> Result<()> {
        let mut first = Some(first);
        loop {
            let decoded = self.audio.decode(first.take()).await?;
            self.answers.part.unread_s += decoded.unread_s;
            for (place, channels) in decoded.pieces {
                self.hear(place, &channels).await.inspect_err(|_| self.audio.abandon())?;
            }
            if !decoded.has_more? {
                return Ok(());
            }
        }
    }

    async fn hear(&mut self, place: FilePlace, channels: &Channels) -> Result<()> {
        let length = channels.first().map_or(0, Vec::len);
        let mut start = 0;
        while start < length {
            let to_the_tick = TICK - self.answers.hearing.position() % TICK;
            let end = length.min(start + to_the_tick);
            let piece: Vec<_> = channels.iter().map(|samples| &samples[start..end]).collect();
            self.answers.push_audio(&piece, FilePlace { samples: place.samples + end, ..place.clone() })?;
            if end - start == to_the_tick {
                self.turns.follow(&mut self.answers, Duration::ZERO).await?;
            }
            start = end;
        }
        Ok(())
    }
}
