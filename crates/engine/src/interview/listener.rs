//! Reads an interview's messages until its stream ends, and hands each to the part that it is for.

use super::{EndReason, Input, answers::Answers, audio::Audio, drain::Drain, replies::Replies};
use crate::{Engine, Error, Result, speech::Speech};
use futures::{Stream, StreamExt};
use std::{sync::Arc, time::Duration};
use tokio::time::{Instant, sleep_until};
use vivad_media::{LiveAudio, Mixing, seconds};

pub struct Listener<'a> {
    pub engine: Arc<Engine>,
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
        let is_broken = matches!(read, Err(Error::Invalid(_)));
        let closed = self.decode(LiveAudio::close).await;
        // Trailing silence gives an empty answer only if the stream has had no answer and no invalid input.
        if self.answers.has_speech() || (self.answers.open.index == 0 && !is_broken && closed.is_ok()) {
            let is_stopping = matches!(read, Err(Error::Unavailable(_)));
            if is_stopping {
                self.replies.cancel(Some(self.answers.open.index));
            }
            let reason = if is_stopping { EndReason::ServerStopping } else { EndReason::StreamClosed };
            self.answers.end(String::new(), reason).await?;
        }
        drop(self.answers);
        self.replies.finish().await;
        read.and(closed)
    }

    async fn read(&mut self, mut inputs: impl Stream<Item = Result<Input>> + Unpin) -> Result<()> {
        let stopping = self.engine.stopping.clone();
        let idle_s = self.engine.config.limits.idle_seconds.min(u32::MAX.into());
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
        let mut drain = Drain::start(self.engine.config.server.drain_seconds);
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
        match input {
            Input::Audio(piece) => {
                self.decode(move |audio| audio.feed(piece)).await?;
                self.answers.look_ahead(self.engine.has_time_for_drafts());
            }
            Input::Frame { crop, time } => self.answers.add_frame(crop, time),
            Input::EndAnswer { id } => {
                self.decode(LiveAudio::end_answer).await?;
                self.answers.end(id, EndReason::EndAnswer).await?;
            }
            Input::Clear => {
                self.decode(LiveAudio::end_answer).await?;
                self.answers.clear().await?;
            }
            Input::EndSilence(silence) => self.answers.end_silence = silence,
            Input::Format(format) => {
                self.decode(LiveAudio::close).await?;
                self.audio = Audio::new(format, self.mixing, 0)?;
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
                let is_live = self.answers.rate_limiter.spend(0.0);
                let answer = &self.answers.open;
                self.replies.start(answer.index, id, request, answer.spoken.subscribe(), is_live).await?;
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
