//! Reads an interview's messages until its stream ends, and hands each to the part that it is for.

use crate::{
    Admission, Checkpoint, EndReason, Input, answers::Answers, audio::Audio, drain::Drain, outbox::Outbox,
    replies::Replies, reply::ReplyAddress,
};
use futures::{Stream, StreamExt};
use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, sleep_until};
use vivad_media::{LiveAudio, Mixing, seconds};
use vivad_roles::Speech;
use vivad_runtime::{Error, Result};
use vivad_scheduler::policy::Stage;

pub struct Listener<'a> {
    pub admission: Arc<Admission>,
    pub outbox: Outbox,
    pub speech: Arc<Speech>,
    pub mixing: Mixing,
    pub audio: Audio,
    pub answers: Answers,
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
        // Trailing silence gives an empty answer only if the stream has had no answer and no invalid input.
        if self.answers.has_speech() || (self.answers.open.index == 0 && !is_broken && closed.is_ok()) {
            let is_stopping = matches!(read, Err(Error::Unavailable(_)));
            if is_stopping {
                self.replies.cancel(Some(self.answers.open.index));
            }
            let reason = if is_stopping { EndReason::ServerStopping } else { EndReason::StreamClosed };
            self.answers.end(reason, None).await?;
        }
        drop(self.answers);
        self.replies.finish().await;
        read.and(closed)
    }

    async fn read(&mut self, mut inputs: impl Stream<Item = Result<Input>> + Unpin) -> Result<()> {
        let stopping = self.admission.runtime.stopping.clone();
        let idle_s = self.admission.runtime.config.limits.idle_seconds.min(u32::MAX.into());
        let mut deadline = Instant::now() + Duration::from_secs(idle_s);
        loop {
            tokio::select! {
                input = inputs.next() => {
                    let Some(input) = input else { return Ok(()) };
                    self.take(input?).await?;
                    deadline = Instant::now() + Duration::from_secs(idle_s);
                }
                () = self.answers.next_partial() => {}
                () = stopping.cancelled() => return self.drain(inputs).await,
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
            let position = self.answers.position();
            self.take(input?).await?;
            drain.count(waited, seconds(self.answers.position() - position));
        }
        Err(Error::stopping())
    }

    async fn take(&mut self, input: Input) -> Result<()> {
        let index = self.answers.open.index;
        let number = if self.outbox.is_resumable { self.outbox.ledger.lock().read(&input, index)? } else { 0 };
        match input {
            Input::Audio(piece) => {
                let feed = self.audio.feeding(piece);
                self.decode(feed).await?;
                self.answers.look_ahead(self.admission.has_time_for_provisional());
            }
            Input::Frame { crop, time } => self.answers.add_frame(number, crop, time),
            Input::EndAnswer { id } => {
                self.decode(LiveAudio::end_answer).await?;
                self.answers.end(EndReason::EndAnswer, Some((id, self.audio.offset))).await?;
            }
            Input::Clear => {
                self.decode(LiveAudio::end_answer).await?;
                self.answers.clear().await?;
            }
            Input::EndSilence(silence) => self.answers.end_silence = silence,
            Input::Format(format) => {
                self.decode(LiveAudio::close).await?;
                self.audio = Audio::new(format, self.mixing, &Checkpoint::default())?;
            }
            Input::Options(options) => {
                if options.separate_channels && self.mixing != Mixing::Separate {
                    return Err(Error::Invalid("`separate_channels` can be set only in `start`".into()));
                }
                self.answers.change_settings(self.speech.settings(&options)?).await?;
            }
            Input::Reply { id, request } => {
                self.answers.may_reply = true;
                self.answers.permit.count_reply();
                let stage = self.answers.rate_limiter.serve(0.0, Stage::Open);
                let open = &self.answers.open;
                let (answer_index, spoken) = match self.outbox.ledger.lock().unfinished_reply(number) {
                    Some(answer) => (answer.index, tokio::sync::watch::channel(answer.into()).1),
                    None => (open.index, open.spoken.subscribe()),
                };
                self.replies.start(ReplyAddress { answer_index, id, number }, request, spoken, stage).await?;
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
            self.answers.open.unread_s += decoded.unread_s;
            for (place, channels) in decoded.pieces {
                self.answers.push_audio(place, &channels).await.inspect_err(|_| self.audio.abandon())?;
            }
            if !decoded.has_more? {
                return Ok(());
            }
        }
    }
}
