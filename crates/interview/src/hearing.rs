//! Cuts an interview's samples into segments, starts their transcription, and sets aside what is not the speaker's.

use crate::{
    InterviewOptions,
    audio::samples,
    demand::Permit,
    rate_limiter::RateLimiter,
    tail::{Tail, Transcription},
};
use futures::{FutureExt, future::select_all};
use std::{ops::Range, sync::Arc};
use vivad_media::{self as media, Foreground, Levels, SAMPLE_RATE, Segmenters, seconds};
use vivad_roles::{Rejected, RunningLanguage, SEGMENT_BYTES, Segment, Settings, Speech};
use vivad_runtime::{Reservation, Result, Urgency};
use vivad_scheduler::policy::{BUSY_PAUSE_S, HANDS_FREE_JOINED_S, Need, Stage};

/// Background is gathered up to this many samples, so that it takes few of Whisper's windows.
const LONGEST_BACKGROUND: usize = 28 * SAMPLE_RATE;

/// The VAD scores speech over this, and most music and coughs less.
const VOICE_SCORE: f32 = 0.85;

/// A segment whose text will not change.
pub struct Settled {
    pub transcription: Transcription,
    pub urgency: Urgency,
    pub shows_words: bool,
    pub is_background: bool,
}

/// What has been taken out of the speaker's audio, and needs no more work.
#[derive(Default)]
pub struct Aside {
    pub rejected: Vec<Rejected>,
    pub background: Vec<Segment>,
}

#[derive(Default)]
struct Channel {
    tail: Tail,
    foreground: Foreground,
    /// Not transcribed yet.
    background: Option<media::Segment>,
}

pub struct Hearing {
    pub speech: Arc<Speech>,
    pub settings: Settings,
    pub rate_limiter: RateLimiter,
    pub permit: Permit,
    /// Whether word times are computed even if the caller does not want them. A reply's citations need them, and so do
    /// turns, for a word's start and its probability.
    pub needs_word_times: bool,
    /// For the text that decides turns. The reporter has its own.
    pub language: RunningLanguage,
    /// Not handed to the reporter yet.
    pub settled: Vec<Settled>,
    pub aside: Aside,
    is_hands_free: bool,
    segmenters: Segmenters,
    /// The memory plan counts the first, and `more_channels` reserves the others.
    channels: Vec<Channel>,
    more_channels: Reservation,
    /// Those of the open answer's segments that were settled within the rate limit.
    live_segments: Vec<Urgency>,
}

impl Hearing {
    pub fn new(speech: Arc<Speech>, settings: Settings, permit: Permit, options: &InterviewOptions) -> Self {
        let first = &options.checkpoint.open_answer;
        let start = samples(first.time_s);
        let channel =
            |levels: &Levels| Channel { foreground: Foreground::restored(*levels, start), ..Channel::default() };
        let mut channels: Vec<_> = first.levels.iter().map(channel).collect();
        channels.resize_with(channels.len().max(1), Channel::default);
        Self {
            more_channels: speech.inbox.runtime.host_memory.live().empty_reservation(),
            language: RunningLanguage::new(speech.clone()),
            speech,
            settings,
            rate_limiter: RateLimiter::new(),
            permit,
            needs_word_times: false,
            settled: Vec::new(),
            aside: Aside::default(),
            is_hands_free: options.is_hands_free,
            segmenters: Segmenters::new(start, options.is_hands_free.then(|| samples(HANDS_FREE_JOINED_S))),
            channels,
            live_segments: Vec::new(),
        }
    }

    /// The stream's position, in samples.
    pub fn position(&self) -> usize {
        self.segmenters.position()
    }

    /// Where the last sound that may be speech ended, if the open answer has any.
    pub fn last_speech(&self) -> Option<usize> {
        self.segmenters.silence().map(|silence| self.position() - silence)
    }

    /// The samples of unsettled speech from this position on that are taken for the speaker's.
    pub fn own_voice(&self, from: usize) -> usize {
        let channels = self.segmenters.channels().iter().zip(&self.channels);
        channels.map(|(segmenter, channel)| segmenter.voiced(from..channel.foreground.judged_until())).sum()
    }

    pub fn has_set_anything_aside(&self) -> bool {
        !(self.aside.rejected.is_empty() && self.aside.background.is_empty())
            || self.channels.iter().any(|channel| channel.background.is_some())
    }

    pub fn levels(&self) -> Vec<Levels> {
        self.channels.iter().map(|channel| channel.foreground.levels()).collect()
    }

    pub fn take_dropouts(&mut self) -> Vec<Range<usize>> {
        self.segmenters.take_dropouts()
    }

    fn transcription_settings(&self) -> Settings {
        let mut settings = self.settings.clone();
        settings.word_times |= self.needs_word_times && self.speech.abilities.has_word_times;
        settings
    }

    /// Speech that has already arrived is settled and transcribed with the old settings.
    pub fn change_settings(&mut self, settings: Settings) {
        if settings != self.settings {
            let segments = self.segmenters.cut();
            self.settle(segments, Stage::Open);
        }
        self.settings = settings;
    }

    pub fn push(&mut self, channels: &[&[f32]]) -> Result<()> {
        if channels.len() > self.segmenters.channels().len() {
            self.more_channels.grow_to(((channels.len() - 1) * 2 * SEGMENT_BYTES) as u64)?;
            self.channels.resize_with(self.channels.len().max(channels.len()), Channel::default);
        }
        self.permit.count_audio(seconds(channels[0].len()));
        let segments = self.segmenters.push(channels);
        self.settle(segments, Stage::at_a_pause(self.is_hands_free));
        Ok(())
    }

    /// Starts any provisional text that is due for the unsettled speech. A device that does not have time for those still
    /// tries partials, and reads a long hands-free pause.
    pub fn look_ahead(&mut self, partials: bool, has_time: bool, pauses_end_answers: bool) {
        let is_long_pause = self.segmenters.silence().is_some_and(|silence| silence >= samples(BUSY_PAUSE_S));
        let reads_pauses = (has_time && pauses_end_answers) || (self.is_hands_free && is_long_pause);
        let at_a_pause = if reads_pauses && self.rate_limiter.has_credit() { Need::Pause } else { Need::Provisional };
        let at_a_pause = at_a_pause.priority(Stage::at_a_pause(self.is_hands_free));
        let settings = self.transcription_settings();
        for (channel, segmenter) in self.channels.iter_mut().zip(self.segmenters.channels()) {
            channel.tail.cancel_if_resumed(segmenter);
            if partials || has_time || reads_pauses {
                channel.tail.look_ahead(&self.speech, segmenter, &settings, partials, at_a_pause);
            }
        }
    }

    /// Waits for the next provisional text, and gives it with its channel.
    pub async fn next_text(&mut self) -> (Option<String>, usize) {
        let (text, channel, _) = select_all(self.channels.iter_mut().map(|one| one.tail.next_text().boxed())).await;
        (text, channel)
    }

    /// The segments that the unsettled speech would give if it were settled now, where those are known.
    pub fn final_tails(&self) -> Option<Vec<Segment>> {
        let mut segments = Vec::new();
        for (channel, segmenter) in self.channels.iter().zip(self.segmenters.channels()) {
            if let Some(range) = segmenter.tail_range() {
                segments.extend_from_slice(&channel.tail.final_text(&range)?.segments);
            }
        }
        Some(segments)
    }

    fn settle(&mut self, segments: Vec<media::Segment>, stage: Stage) {
        for segment in segments {
            let channel = segment.channel;
            self.channels[channel].foreground.remember(&segment);
            let mut tail = std::mem::take(&mut self.channels[channel].tail);
            self.add_settled(&mut tail, segment, stage, false);
        }
    }

    fn add_settled(&mut self, tail: &mut Tail, segment: media::Segment, stage: Stage, is_background: bool) {
        let cost_s = if is_background { 0.0 } else { seconds(segment.samples.len()) / self.channels.len() as f32 };
        let stage = self.rate_limiter.serve(cost_s, stage);
        let (transcription, urgency) = self.transcribe(tail, segment, stage);
        if stage == Stage::Open {
            self.live_segments.push(urgency.clone());
        }
        self.settled.push(Settled { transcription, urgency, shows_words: self.settings.word_times, is_background });
    }

    fn transcribe(&self, tail: &mut Tail, segment: media::Segment, stage: Stage) -> (Transcription, Urgency) {
        let (transcription, urgency, is_new) =
            tail.transcribe(&self.speech, segment, &self.transcription_settings(), stage);
        if is_new {
            self.permit.count_window();
        }
        (transcription, urgency)
    }

    /// Charges one request, and gives the stage of work that the stream's reading waits for.
    pub fn awaited_stage(&mut self) -> Stage {
        self.rate_limiter.serve(0.0, Stage::at_a_pause(self.is_hands_free))
    }

    /// Somebody now waits for the open answer's text. Gives the stage at which that is served.
    pub fn hurry(&mut self) -> Stage {
        let stage = self.rate_limiter.serve(0.0, Stage::Ended);
        if stage == Stage::Ended {
            self.live_segments.drain(..).for_each(|urgency| urgency.set(Need::Segment.priority(stage)));
        }
        stage
    }

    /// Transcribes the unsettled speech of each channel that has any, and leaves it unsettled.
    pub fn transcribe_tails(&mut self) -> Vec<Transcription> {
        let stage = self.hurry();
        let segments: Vec<_> = self.segmenters.channels().iter().filter_map(media::Segmenter::tail).collect();
        let mut transcriptions = Vec::new();
        for segment in segments {
            let channel = segment.channel;
            let mut tail = std::mem::take(&mut self.channels[channel].tail);
            transcriptions.push(self.transcribe(&mut tail, segment, stage).0);
            self.channels[channel].tail = tail;
        }
        transcriptions
    }

    /// Lists the unsettled speech apart, as far as [`Self::transcribe_tails`] has read it.
    pub fn set_tails_aside(&mut self) {
        for index in 0..self.segmenters.channels().len() {
            let segmenter = self.segmenters.channel_mut(index);
            let tail = &mut self.channels[index].tail;
            let Some(heard) = segmenter.tail_range().and_then(|range| tail.final_text(&range)).cloned() else {
                continue;
            };
            self.aside.rejected.extend(heard.rejected);
            self.aside.background.extend(heard.segments.into_iter().map(|one| Segment { words: Vec::new(), ..one }));
            segmenter.drop_tail();
            *tail = Tail::default();
        }
    }

    /// Sets aside the background, and any quiet sound that goes on and gives no words. With `is_over`, nothing is left
    /// to be judged later.
    pub async fn sort_sounds(&mut self, is_over: bool) {
        for index in 0..self.segmenters.channels().len() {
            loop {
                let segmenter = &self.segmenters.channels()[index];
                let is_over = is_over || segmenter.is_about_to_settle();
                let Some(stretch) = self.channels[index].foreground.next_stretch(segmenter, is_over) else { break };
                if !stretch.is_background && self.may_have_words(index, &stretch.samples).await {
                    continue;
                }
                let channel = &mut self.channels[index];
                channel.tail.forget_from(stretch.samples.start);
                match channel.foreground.set_aside(&stretch, self.segmenters.channel_mut(index)) {
                    Some(sound) if stretch.is_background => self.add_background(sound),
                    Some(sound) => self.reject(&sound),
                    None => {}
                }
            }
        }
    }

    /// Whisper hears a fragment badly, so a voice that gives no words alone is heard again with what came before it.
    async fn may_have_words(&mut self, channel: usize, stretch: &Range<usize>) -> bool {
        let Some(sound) = self.segmenters.channels()[channel].part(stretch) else { return true };
        let is_a_voice = sound.vad_score() >= VOICE_SCORE;
        if self.hear_aside(sound).await.is_none_or(|segments| !segments.is_empty()) {
            return true;
        }
        let with_context = is_a_voice.then(|| self.segmenters.channels()[channel].part(&(0..stretch.end))).flatten();
        let Some(with_context) = with_context else { return false };
        let middle_s = seconds(stretch.start.midpoint(stretch.end));
        let reaches_the_middle = |segment: &Segment| !segment.doubtful && segment.time_s.end > middle_s;
        self.hear_aside(with_context).await.is_none_or(|segments| segments.iter().any(reaches_the_middle))
    }

    /// `None` if the model fails.
    async fn hear_aside(&mut self, sound: media::Segment) -> Option<Vec<Segment>> {
        let stage = self.awaited_stage();
        let (transcription, _) = self.transcribe(&mut Tail::default(), sound, stage);
        Some(transcription.await.ok()?.segments)
    }

    fn reject(&mut self, sound: &media::Segment) {
        let time_s = seconds(sound.speech().start)..seconds(sound.speech().end);
        let goes_on = |last: &&mut Rejected| last.channel == sound.channel && time_s.start - last.time_s.end < 1.0;
        match self.aside.rejected.last_mut().filter(goes_on) {
            Some(last) => last.time_s.end = time_s.end,
            None => self.aside.rejected.push(Rejected { channel: sound.channel, time_s }),
        }
    }

    fn add_background(&mut self, sound: media::Segment) {
        let gathered = &mut self.channels[sound.channel].background;
        let fits = |earlier: &media::Segment| {
            earlier.start <= sound.start && sound.range().end - earlier.start <= LONGEST_BACKGROUND
        };
        let full = gathered.take_if(|earlier| !fits(earlier));
        *gathered = Some(match gathered.take() {
            Some(earlier) => earlier.joined(&sound),
            None => sound,
        });
        if let Some(full) = full {
            self.add_settled(&mut Tail::default(), full, Stage::Open, true);
        }
    }

    /// Drops the unsettled speech.
    pub fn clear(&mut self) {
        self.segmenters.finish();
        self.channels.iter_mut().for_each(|channel| channel.tail = Tail::default());
    }

    /// Settles all that is left of an answer. One that `can_reopen` keeps its last pause, where a word may have begun.
    pub fn finish(&mut self, stage: Stage, can_reopen: bool) {
        let stage = if stage == Stage::Ended { stage } else { Stage::Open };
        let tails = if can_reopen { self.segmenters.finish_before_the_pause() } else { self.segmenters.finish() };
        self.settle(tails, stage);
        for index in 0..self.channels.len() {
            if let Some(background) = self.channels[index].background.take() {
                self.add_settled(&mut Tail::default(), background, stage, true);
            }
        }
        self.live_segments.clear();
    }
}
