//! One segment's greedy decoding, a step at a time on the device thread.

use super::{
    Settings, draft,
    keywords::{Fork, Keywords, Match},
    tokens::Tokens,
};
use std::sync::Arc;
use vivad_models::{
    engines::{Speech, Transcriber},
    softmax,
    whisper::{Alignment, Cache, Sequence, Whisper},
};
use vivad_scheduler::TOKENS_PER_SECOND;

pub const POSITIONS_PER_SECOND: f32 = 50.0;
/// People do repeat themselves, so repetition is a loop only in a text too long for its audio.
const PLAUSIBLE_TOKENS_PER_SECOND: f32 = 10.0;

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Detect,
    Write,
    Align,
    Over,
}

/// What word times come from.
pub(super) enum Times {
    /// With the row whose query chose the first token of text.
    Attention(Alignment, usize),
    /// Each token's first position.
    Starts(Vec<usize>),
}

pub struct Decoding {
    pub(super) tokens: Arc<Tokens>,
    pub window_s: usize,
    pub(super) language: Option<u32>,
    pub(super) text: Vec<u32>,
    pub(super) times: Option<Times>,
    audio_s: f32,
    prompt: Vec<u32>,
    draft: Arc<[u32]>,
    keywords: Arc<Keywords>,
    keyword: Match,
    aligns: bool,
    stage: Stage,
    past: usize,
    /// The next step's tokens, of which the last `guesses` come from the draft.
    next: Vec<u32>,
    guesses: usize,
    pub(super) logprobs: Vec<f32>,
    pub(super) language_probability: Option<f32>,
    pub(super) looped: bool,
    finite: bool,
}

impl Decoding {
    pub(super) fn new(
        tokens: Arc<Tokens>,
        settings: &Settings,
        draft: Arc<[u32]>,
        window_s: usize,
        audio_s: f32,
    ) -> Self {
        let mut this = Self {
            next: vec![tokens.start],
            aligns: !settings.is_provisional,
            keywords: settings.keywords.clone(),
            keyword: Match::default(),
            language_probability: None,
            tokens,
            window_s,
            language: settings.language,
            text: Vec::new(),
            times: None,
            audio_s,
            prompt: settings.prompt.clone(),
            stage: Stage::Detect,
            past: 0,
            draft,
            guesses: 0,
            logprobs: Vec::new(),
            looped: false,
            finite: true,
        };
        if this.language.is_some() || this.tokens.languages.is_empty() {
            this.start_writing();
        }
        this
    }

    /// Advances each decoding, which is given with its slot, by one step.
    pub fn step(model: &Whisper, cache: &mut Cache, batch: Vec<(usize, &mut Self)>) -> anyhow::Result<()> {
        let (aligning, writing): (Vec<_>, Vec<_>) = batch.into_iter().partition(|(_, this)| this.stage == Stage::Align);
        for (slot, this) in aligning {
            let alignment = model.align(cache, this.sequence(slot), &this.tokens.alignment_heads)?;
            (this.times, this.stage) =
                (Some(Times::Attention(alignment, this.next.len() - this.text.len() - 1)), Stage::Over);
        }
        if !writing.is_empty() {
            let sequences: Vec<_> = writing.iter().map(|(slot, this)| this.sequence(*slot)).collect();
            let mut logits = model.decode(cache, &sequences)?.into_iter();
            for (_, this) in writing {
                let opening: Vec<_> = logits.by_ref().take(this.opening_rows()).collect();
                if let Some(first) = opening.first() {
                    this.read_opening(first);
                }
                this.check_guesses(logits.by_ref().take(1 + this.guesses).collect());
            }
        }
        Ok(())
    }

    /// All of it at once, on an engine that cannot be stepped.
    pub fn run_whole(&mut self, model: &mut dyn Transcriber, samples: &[f32]) -> anyhow::Result<()> {
        let first = self.tokens.start + 1;
        // A model without languages knows only the first, which is English.
        let language = self.language.map(|token| token - first).or(self.tokens.languages.is_empty().then_some(0));
        let written =
            model.transcribe(Speech { samples, positions: self.positions(), language, prompt: &self.prompt })?;
        self.finite = written.logprobs.iter().all(|logprob| logprob.is_finite());
        (self.language, self.text, self.logprobs) = (Some(first + written.language), written.tokens, written.logprobs);
        (self.times, self.stage) = (self.aligns.then_some(Times::Starts(written.starts)), Stage::Over);
        self.cut_loop(written.is_cut);
        Ok(())
    }

    pub fn is_over(&self) -> bool {
        self.stage == Stage::Over
    }

    pub fn is_finite(&self) -> bool {
        self.finite
    }

    fn positions(&self) -> usize {
        self.window_s * POSITIONS_PER_SECOND as usize
    }

    fn sequence(&self, slot: usize) -> Sequence<'_> {
        let guesses = self.guesses + self.opening_rows();
        Sequence { slot, positions: self.positions(), past: self.past, tokens: &self.next, guesses }
    }

    /// The first step of the text also gives the logits after each of its opening tokens.
    fn opening_rows(&self) -> usize {
        if self.stage == Stage::Write && self.past == 0 { self.opening().count() - 1 } else { 0 }
    }

    /// Turbo gives half of the probability here to the task's token, so only the languages and no-speech are counted.
    fn read_opening(&mut self, logits: &[f32]) {
        let probabilities = softmax(logits.to_vec());
        let of = |token: u32| probabilities[token as usize];
        let no_speech = self.tokens.no_speech.map_or(0.0, of);
        let languages: f32 = self.tokens.languages.iter().map(|language| of(language.1)).sum();
        let share = self.language.map(|language| of(language) / (languages + no_speech));
        self.language_probability = Some(share.unwrap_or(1.0 - no_speech));
    }

    fn opening(&self) -> impl Iterator<Item = u32> {
        [self.tokens.start].into_iter().chain(self.language).chain(self.tokens.task.iter().copied())
    }

    fn start_writing(&mut self) {
        let prompt = self.prompt.first().map(|_| self.tokens.previous).into_iter().chain(self.prompt.iter().copied());
        (self.next, self.stage) = (prompt.chain(self.opening()).collect(), Stage::Write);
    }

    /// Each row of logits counts only if the guess before it was right.
    fn check_guesses(&mut self, rows: Vec<Vec<f32>>) {
        let mut guesses = self.next.split_off(self.next.len() - std::mem::take(&mut self.guesses)).into_iter();
        for logits in rows {
            let length = self.text.len();
            self.advance(logits);
            let went_back = self.text.len() <= length;
            if self.stage != Stage::Write || went_back || guesses.next().is_none_or(|guess| self.next != [guess]) {
                break;
            }
        }
        if self.stage == Stage::Write {
            let guesses = draft::guess(&self.draft, &self.text, self.tokens.max_tokens.saturating_sub(self.past + 1));
            self.guesses = guesses.len();
            self.next.extend(guesses);
        }
    }

    fn advance(&mut self, logits: Vec<f32>) {
        if !logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
            (self.finite, self.stage) = (false, Stage::Over);
        } else if self.stage == Stage::Detect {
            let languages = self.tokens.languages.iter().map(|language| language.1);
            self.language = languages.max_by(|&a, &b| logits[a as usize].total_cmp(&logits[b as usize]));
            self.start_writing();
        } else {
            let token = self.choose(logits);
            self.past += std::mem::replace(&mut self.next, vec![token]).len();
            self.text.extend((token != self.tokens.end).then_some(token));
            if token == self.tokens.end || self.must_stop() {
                let aligns = self.aligns && !self.text.is_empty() && !self.tokens.alignment_heads.is_empty();
                self.stage = if aligns { Stage::Align } else { Stage::Over };
                (self.next, self.past) = (self.opening().chain(self.text.iter().copied()).collect(), 0);
            }
        }
    }

    fn choose(&mut self, mut logits: Vec<f32>) -> u32 {
        logits.truncate(self.tokens.end as usize + usize::from(!self.tokens.paced));
        for &token in
            self.tokens.suppressed.iter().chain(self.tokens.suppressed_first.iter().filter(|_| self.text.is_empty()))
        {
            if let Some(logit) = logits.get_mut(token as usize) {
                *logit = f32::NEG_INFINITY;
            }
        }
        let peak = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let total: f32 = logits.iter().filter(|&&logit| logit > peak - 16.0).map(|logit| (logit - peak).exp()).sum();
        let token = logits.iter().position(|&logit| logit == peak).map_or(self.tokens.end, |token| token as u32);
        let own = Fork { length: self.text.len(), token, logprob: -total.ln() };
        match self.keywords.choose(&mut self.keyword, &logits, own) {
            Ok(token) => {
                self.logprobs.push(own.logprob + logits.get(token as usize).map_or(0.0, |logit| logit - peak));
                token
            }
            Err(fork) => {
                // The cache's rows after the fork are simply written again.
                self.past -= self.text.drain(fork.length..).count();
                self.logprobs.truncate(fork.length);
                self.logprobs.push(fork.logprob);
                fork.token
            }
        }
    }

    fn must_stop(&mut self) -> bool {
        if self.tokens.paced {
            return self.text.len() as f32 >= self.audio_s * TOKENS_PER_SECOND as f32;
        }
        let full = self.past + 1 >= self.tokens.max_tokens;
        self.cut_loop(full);
        full || self.looped
    }

    fn cut_loop(&mut self, full: bool) {
        if (full || self.text.len() as f32 > 16.0 + self.audio_s * PLAUSIBLE_TOKENS_PER_SECOND)
            && let Some(length) = without_loop(&self.text)
        {
            self.text.truncate(length);
            self.looped = true;
        }
    }
}

/// If the text ends in one phrase three times or more, its length with that phrase once.
fn without_loop(text: &[u32]) -> Option<usize> {
    const LEAST_TOKENS: usize = 12;
    (1..=text.len() / 3).find_map(|period| {
        let repeated = (period..text.len()).rev().take_while(|&at| text[at] == text[at - period]).count();
        (repeated >= LEAST_TOKENS.max(2 * period)).then_some(text.len() - repeated)
    })
}

#[cfg(test)]
mod tests {
    use super::without_loop;

    #[test]
    fn a_loop_is_cut_back_to_its_first_round_and_a_repeated_word_is_kept() {
        assert_eq!(without_loop(&[vec![9, 8], [1, 2, 3].repeat(6), vec![1]].concat()), Some(5));
        assert_eq!(without_loop(&[9, 8, 1, 1, 1, 1]), None);
        assert_eq!(without_loop(&(0..20).chain(0..20).collect::<Vec<_>>()), None);
    }
}
