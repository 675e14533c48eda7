//! Decides when an answer ends, when it reopens, and which question a word answers.
//!
//! Each decision is due at a place in the audio, and waits there for the text that it needs. So the same audio gives the
//! same turns at any speed and load.

use crate::{
    EndReason, EndedAnswer, Event, InterviewOptions, PutQuestion, TurnDetection, Waits,
    answers::{Answers, End, State},
    audio::samples,
    words::{WordReader, Words},
};
use std::time::Duration;
use vivad_media::{SAMPLE_RATE, seconds};
use vivad_runtime::{Error, Result};
use vivad_scheduler::policy::FIRST_READING_S;

/// The VAD detects speech this many samples after it starts.
const ONSET: usize = SAMPLE_RATE / 10;
/// After a pause this long, the sound before it is over.
const SOUND_IS_OVER: usize = SAMPLE_RATE * 9 / 10;
/// The text is read at a pause this long at the latest, which is before the segmenter settles it.
const LATEST_READING: usize = SAMPLE_RATE * 5 / 2;

#[derive(Default)]
struct Question {
    id: String,
    detection: TurnDetection,
    put_at: usize,
    /// Where it had been asked in full. `None` while it is being spoken.
    asked_at: Option<usize>,
    /// Whether `no_speech` is still to come if nobody answers.
    awaits_speech: bool,
}

/// What is known of the open part.
#[derive(Default)]
struct Progress {
    reader: WordReader,
    words: Option<Words>,
    at_the_last_pause: Option<Words>,
    /// Where the text was last read at a pause.
    read_until: usize,
    /// How much voice there was at the last reading since then.
    voice_read: usize,
    is_speaking: bool,
    /// Whether the caller has been told of any speech.
    has_spoken: bool,
}

pub struct Turns {
    /// The stream's own, which a question may change.
    pub usual_waits: Option<Waits>,
    /// Whether speech counts as started only once it has given words, even where it interrupts no question.
    pub needs_words: bool,
    is_hands_free: bool,
    question: Question,
    /// A question that was put during a sound. It is void if that sound proves to be words.
    next_question: Option<Question>,
    progress: Progress,
}

fn length(duration: Duration) -> usize {
    samples(duration.as_secs_f64())
}

impl Turns {
    pub fn new(options: &InterviewOptions) -> Self {
        let first = &options.checkpoint.open_answer;
        let start = samples(first.time_s);
        let EndedAnswer { id, detection, .. } = first.ended.clone().unwrap_or_default();
        let awaits_speech = first.index == 0 && first.ended.is_none();
        Self {
            usual_waits: options.waits,
            needs_words: options.needs_words,
            is_hands_free: options.is_hands_free,
            question: Question { id, detection, put_at: start, asked_at: Some(start), awaits_speech },
            next_question: None,
            progress: Progress::default(),
        }
    }

    fn waits(&self) -> Result<Option<Waits>> {
        match self.usual_waits {
            Some(usual) if self.is_hands_free => usual.with(self.question.detection).map(Some),
            usual => Ok(usual),
        }
    }

    /// Whether the clock alone could still end the answer, or bring an event.
    pub fn is_waiting(&self, answers: &Answers) -> bool {
        let awaits_speech = self.is_hands_free && self.question.awaits_speech && self.question.asked_at.is_some();
        self.usual_waits.is_some() && (awaits_speech || self.progress.words.is_some() || self.has_unread_sound(answers))
    }

    fn has_unread_sound(&self, answers: &Answers) -> bool {
        answers.hearing.last_speech().is_some_and(|end| end > self.progress.read_until)
    }

    /// Takes the decisions that are due. `idle` is how long it has counted as silence that no audio comes.
    pub async fn follow(&mut self, answers: &mut Answers, idle: Duration) -> Result<()> {
        let Some(waits) = self.waits()? else { return self.hand_on(answers).await };
        let now = answers.hearing.position() + length(idle);
        let has_paused_for =
            |answers: &Answers, pause| answers.hearing.last_speech().is_none_or(|end| now - end >= pause);
        let pause = length(waits.finished).min(LATEST_READING);
        answers.hearing.sort_sounds(has_paused_for(answers, pause.min(SOUND_IS_OVER))).await;

        if has_paused_for(answers, pause) {
            self.stop_speaking(answers).await?;
            if self.has_unread_sound(answers) {
                self.read(answers, true).await?;
                self.stop_speaking(answers).await?;
            }
        } else {
            self.follow_speech(answers).await?;
        }
        self.hand_on(answers).await?;
        if self.has_unread_sound(answers) {
            return Ok(());
        }
        self.confirm_next_question(answers).await?;
        let Some(words) = self.progress.words else { return self.wait_for_speech(answers, now).await };
        // The question may have changed since.
        let waits = self.waits()?.unwrap_or(waits);
        if now >= words.end + length(if words.is_finished { waits.finished } else { waits.unfinished }) {
            let reason = if idle.is_zero() { EndReason::Silence } else { EndReason::AudioStopped };
            let Question { id, detection, .. } = &self.question;
            let reopenable =
                self.is_hands_free.then(|| EndedAnswer { id: id.clone(), detection: *detection, ..Default::default() });
            self.end(answers, End { reason, reopenable, ..End::default() }).await?;
        }
        Ok(())
    }

    /// Whether a sound must prove to be words before anyone is told of it.
    fn is_guarded(&self, answers: &Answers) -> bool {
        let has_voice_before = |at| answers.hearing.own_voice(self.progress.read_until) > answers.hearing.own_voice(at);
        let is_under_the_question = self.is_hands_free && self.question.asked_at.is_none_or(has_voice_before);
        let would_interrupt = answers.open.state != State::Open || is_under_the_question;
        self.progress.words.is_none() && (would_interrupt || self.needs_words)
    }

    async fn follow_speech(&mut self, answers: &mut Answers) -> Result<()> {
        let voice = answers.hearing.own_voice(self.progress.read_until);
        if !self.is_guarded(answers) {
            let start = answers.hearing.position().saturating_sub(voice.max(ONSET));
            return if voice > 0 { self.start_speaking(answers, start).await } else { Ok(()) };
        }
        if voice >= samples(FIRST_READING_S).max(2 * self.progress.voice_read) {
            self.progress.voice_read = voice;
            self.read(answers, false).await?;
        }
        Ok(())
    }

    /// Hands the settled segments to the reporter, once it is known which answer they belong to.
    pub async fn hand_on(&mut self, answers: &mut Answers) -> Result<()> {
        if self.usual_waits.is_some() {
            if self.is_guarded(answers) && answers.hearing.settled.iter().any(|settled| !settled.is_background) {
                self.read(answers, false).await?;
            }
            self.progress.reader.note_settled(&answers.hearing);
        }
        answers.hand_on_settled().await
    }

    async fn wait_for_speech(&mut self, answers: &Answers, now: usize) -> Result<()> {
        let wait = self.waits()?.and_then(|waits| waits.no_speech);
        let is_due = self.question.asked_at.zip(wait).is_some_and(|(asked_at, wait)| now >= asked_at + length(wait));
        if is_due && std::mem::take(&mut self.question.awaits_speech) {
            answers.tell(Event::NoSpeech { time_s: seconds(answers.hearing.position()) }).await?;
        }
        Ok(())
    }

    /// Reads the text so far. At a pause, sound that has given no answer is set aside.
    async fn read(&mut self, answers: &mut Answers, is_pause: bool) -> Result<()> {
        let heard = self.progress.reader.read(&mut answers.hearing).await;
        let words = heard.filter(|words| !self.is_only_listening(answers, words));
        if is_pause {
            self.progress.read_until = answers.hearing.position();
            self.progress.voice_read = 0;
        }
        let Some(mut words) = words else {
            answers.hearing.settled.iter_mut().for_each(|settled| settled.is_background |= heard.is_some());
            if is_pause && self.progress.words.is_none() {
                answers.hearing.set_tails_aside();
                self.progress.has_spoken = false;
            }
            return Ok(());
        };
        let is_untold = !self.progress.has_spoken;
        if self.next_question.take_if(|question| words.start_in_earnest < question.put_at).is_none() {
            self.confirm_next_question(answers).await?;
        }
        if answers.open.state == State::Ended {
            answers.reopen(seconds(words.start)).await?;
        }
        if is_pause {
            // Sound that added no words does not hold the turn.
            let is_the_same = |before: &Words| words.letters <= before.letters && words.start <= before.end;
            if let Some(before) = self.progress.at_the_last_pause.filter(is_the_same) {
                words.end = before.end;
            }
            self.progress.at_the_last_pause = Some(words);
        }
        self.question.awaits_speech = false;
        self.progress.words = Some(words);
        if is_untold { self.start_speaking(answers, words.start).await } else { Ok(()) }
    }

    /// Whether these are a "네" or "음" that came before their question had been asked in full.
    fn is_only_listening(&self, answers: &Answers, words: &Words) -> bool {
        let question = match &self.next_question {
            None if answers.open.state != State::Open => return words.is_backchannel && self.progress.words.is_none(),
            None => &self.question,
            Some(next) => next,
        };
        let is_early = words.start + ONSET < question.put_at || question.asked_at.is_none_or(|at| words.end <= at);
        self.is_hands_free && self.progress.words.is_none() && words.is_backchannel && is_early
    }

    async fn start_speaking(&mut self, answers: &Answers, start: usize) -> Result<()> {
        self.progress.has_spoken = true;
        if !std::mem::replace(&mut self.progress.is_speaking, true) {
            answers.tell(Event::SpeechStarted { time_s: seconds(start) }).await?;
        }
        Ok(())
    }

    async fn stop_speaking(&mut self, answers: &Answers) -> Result<()> {
        if std::mem::take(&mut self.progress.is_speaking) {
            let end = answers.hearing.last_speech().unwrap_or(answers.hearing.position());
            answers.tell(Event::SpeechStopped { time_s: seconds(end) }).await?;
        }
        Ok(())
    }

    async fn confirm_next_question(&mut self, answers: &mut Answers) -> Result<()> {
        if let Some(question) = self.next_question.take() {
            self.question = question;
            answers.close().await?;
        }
        Ok(())
    }

    /// Ends an answer that has words and has never ended, because the caller is about to put another question.
    pub async fn make_way_for_a_question(&mut self, answers: &mut Answers) -> Result<()> {
        self.check_is_hands_free("put_question")?;
        if answers.open.state != State::Open {
            return Ok(());
        }
        if self.has_unread_sound(answers) {
            answers.hearing.sort_sounds(true).await;
            self.read(answers, false).await?;
        }
        if self.progress.words.is_some() {
            self.end(answers, End { reason: EndReason::EndAnswer, ..End::default() }).await?;
        }
        Ok(())
    }

    pub async fn put_question(&mut self, answers: &mut Answers, put: PutQuestion) -> Result<()> {
        let PutQuestion { id, is_aloud, detection } = put;
        self.usual_waits.map(|usual| usual.with(detection)).transpose()?;
        let put_at = answers.hearing.position();
        let question = Question { id, detection, put_at, asked_at: (!is_aloud).then_some(put_at), awaits_speech: true };
        match answers.open.state {
            State::Open => self.question = question,
            State::Ended => self.next_question = Some(question),
            State::Reopened => {}
        }
        if self.has_unread_sound(answers) { Ok(()) } else { self.confirm_next_question(answers).await }
    }

    pub fn end_question(&mut self, answers: &Answers) -> Result<()> {
        self.check_is_hands_free("end_question")?;
        let question = self.next_question.as_mut().unwrap_or(&mut self.question);
        question.asked_at.get_or_insert(answers.hearing.position());
        Ok(())
    }

    fn check_is_hands_free(&self, request: &str) -> Result<()> {
        let complaint = || Error::Invalid(format!("`{request}` needs `turn_detection` in `start`"));
        self.is_hands_free.then_some(()).ok_or_else(complaint)
    }

    /// Settles which answer the last sounds belong to, because the caller or the stream is about to end it.
    pub async fn conclude(&mut self, answers: &mut Answers) -> Result<()> {
        if self.usual_waits.is_some() {
            answers.hearing.sort_sounds(true).await;
        }
        if answers.open.state == State::Ended && self.has_unread_sound(answers) {
            self.read(answers, true).await?;
        }
        self.confirm_next_question(answers).await
    }

    /// Ends the open answer, or only closes it if it has ended and not reopened.
    pub async fn end(&mut self, answers: &mut Answers, mut end: End) -> Result<()> {
        if self.is_hands_free {
            self.stop_speaking(answers).await?;
        }
        if end.id.is_empty() {
            end.id.clone_from(&self.question.id);
        }
        let position = answers.hearing.position();
        if end.reopenable.is_none() {
            self.question = Question { put_at: position, asked_at: Some(position), ..Question::default() };
        }
        self.forget_the_part();
        if answers.open.state == State::Ended { answers.close().await } else { answers.end(end).await }
    }

    pub fn forget_the_part(&mut self) {
        self.progress = Progress::default();
    }
}
