//! One segment's greedy decoding, a step at a time on the device thread.

use super::{
    draft,
    keywords::{Fork, Keywords, Match},
    seeded, timestamps,
    tokens::Tokens,
};
use std::sync::Arc;
use vivad_models::{
    engines::{Speech, Transcriber},
    whisper::{Alignment, Cache, Output, Sequence, Whisper},
};
use vivad_ops::{Greedy, GreedyRow};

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
pub enum Times {
    /// The cross-attention alignment, and the row whose query chose the first token of text.
    Attention(Alignment, usize),
    /// The encoder position at which each token starts, as an external engine reports it.
    Starts(Vec<usize>),
}

pub struct DecodingOptions {
    /// The language's token. `None` detects it.
    pub language: Option<u32>,
    pub prompt: Vec<u32>,
    pub keywords: Arc<Keywords>,
    /// An earlier text of the same speech, from which draft tokens are taken.
    pub draft: Arc<[u32]>,
    /// Whether one more step aligns the tokens with the audio after the text ends.
    pub aligns: bool,
    /// Whether the model writes timestamp tokens, if it has any. They are left out of the finished text.
    pub with_timestamps: bool,
}

pub struct Decoding {
    pub tokens: Arc<Tokens>,
    pub window_s: usize,
    pub language: Option<u32>,
    pub text: Vec<u32>,
    pub times: Option<Times>,
    audio_s: f32,
    prompt: Vec<u32>,
    draft: Arc<[u32]>,
    keywords: Arc<Keywords>,
    keyword: Match,
    aligns: bool,
    /// The first timestamp token, while those are being written.
    first_time: Option<usize>,
    stage: Stage,
    past: usize,
    /// The next step's tokens, of which the last `drafted` come from the draft.
    next: Vec<u32>,
    drafted: usize,
    pub logprobs: Vec<f32>,
    pub language_probability: Option<f32>,
    /// The language that the model takes the speech for, whichever it was told.
    pub likeliest_language: Option<u32>,
    pub looped: bool,
    finite: bool,
}

impl Decoding {
    pub fn new(tokens: Arc<Tokens>, options: DecodingOptions, window_s: usize, audio_s: f32) -> Self {
        let mut this = Self {
            next: vec![tokens.start],
            aligns: options.aligns,
            keywords: options.keywords,
            keyword: Match::default(),
            language_probability: None,
            likeliest_language: None,
            first_time: tokens.first_time.filter(|_| options.with_timestamps),
            tokens,
            window_s,
            language: options.language,
            text: Vec::new(),
            times: None,
            audio_s,
            prompt: options.prompt,
            stage: Stage::Detect,
            past: 0,
            draft: options.draft,
            drafted: 0,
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
            let alignment = model.align(cache, this.sequence(slot, &[]), &this.tokens.alignment_heads)?;
            this.times = Some(if this.tokens.is_seeded {
                Times::Starts(seeded::even_positions(this.text.len(), (this.audio_s * POSITIONS_PER_SECOND) as usize))
            } else {
                Times::Attention(alignment, this.next.len() - this.text.len() - 1)
            });
            this.stage = Stage::Over;
        }
        if writing.is_empty() {
            return Ok(());
        }
        let rows: Vec<_> = writing.iter().map(|(_, this)| this.rows()).collect();
        let sequences = writing.iter().zip(&rows).map(|((slot, this), rows)| this.sequence(*slot, rows));
        let mut outputs = model.decode(cache, &sequences.collect::<Vec<_>>())?.into_iter();
        for (_, this) in writing {
            let opening: Vec<_> = outputs.by_ref().take(this.opening_rows()).collect();
            if let Some(first) = opening.first().filter(|_| !this.tokens.is_seeded) {
                this.read_opening(first.greedy);
            }
            this.verify_drafts(outputs.by_ref().take(1 + this.drafted).collect());
        }
        Ok(())
    }

    /// Transcribes the whole segment in one call, on an external engine that cannot be stepped.
    pub fn transcribe_external(&mut self, model: &mut dyn Transcriber, samples: &[f32]) -> anyhow::Result<()> {
        let first = self.tokens.start + 1;
        // A model without languages knows only the first, which is English.
        let language = self.language.map(|token| token - first).or(self.tokens.languages.is_empty().then_some(0));
        let written =
            model.transcribe(Speech { samples, positions: self.positions(), language, prompt: &self.prompt })?;
        self.finite = written.logprobs.iter().all(|logprob| logprob.is_finite());
        self.language = Some(first + written.language);
        self.text = written.tokens;
        self.logprobs = written.logprobs;
        self.times = self.aligns.then_some(Times::Starts(written.starts));
        self.stage = Stage::Over;
        self.cut_loop(written.is_truncated);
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

    fn sequence<'a>(&'a self, slot: usize, outputs: &'a [GreedyRow]) -> Sequence<'a> {
        let wants_logits = self.stage == Stage::Write && (self.first_time.is_some() || !self.keywords.is_empty());
        Sequence { outputs, wants_logits, ..Sequence::new(slot, self.positions(), self.past, &self.next) }
    }

    /// What the next step samples.
    fn rows(&self) -> Vec<GreedyRow<'_>> {
        if self.stage == Stage::Detect {
            return vec![GreedyRow { allowed: Some(&self.tokens.masks.languages), probe: None }];
        }
        let mut rows = vec![self.opening_row(); self.opening_rows()];
        rows.extend((0..=self.drafted).map(|drafted| self.text_row(self.text.len() + drafted)));
        rows
    }

    fn text_row(&self, length: usize) -> GreedyRow<'_> {
        let masks = &self.tokens.masks;
        let allowed = match length {
            _ if self.first_time.is_some() => &masks.text_or_time,
            0 => &masks.first_of_text,
            _ => &masks.text,
        };
        GreedyRow { allowed: Some(allowed), probe: None }
    }

    /// The first step of the text also samples after each opening token but the last. Only the row after
    /// start-of-transcript is read, for the language's probability.
    fn opening_rows(&self) -> usize {
        if self.stage == Stage::Write && self.past == 0 { self.opening().count() - 1 } else { 0 }
    }

    /// The row after start-of-transcript. Turbo gives half of its probability to the task token, so the softmax covers
    /// only the languages and no-speech.
    fn opening_row(&self) -> GreedyRow<'_> {
        match self.language {
            Some(language) => {
                GreedyRow { allowed: Some(&self.tokens.masks.languages_or_no_speech), probe: Some(language) }
            }
            None => GreedyRow { allowed: None, probe: self.tokens.no_speech },
        }
    }

    fn read_opening(&mut self, sampled: Option<Greedy>) {
        let is_language = |token: &u32| self.tokens.languages.iter().any(|language| language.1 == *token);
        self.likeliest_language = sampled.map(|sampled| sampled.token).filter(is_language);
        self.language_probability = sampled.map(|sampled| match (self.language, self.tokens.no_speech) {
            (Some(_), _) => sampled.logprob.exp(),
            (None, Some(_)) => 1.0 - sampled.logprob.exp(),
            (None, None) => 1.0,
        });
    }

    fn opening(&self) -> impl Iterator<Item = u32> {
        let task = &self.tokens.task[..self.tokens.task.len() - usize::from(self.first_time.is_some())];
        [self.tokens.start].into_iter().chain(self.language).chain(task.iter().copied())
    }

    fn start_writing(&mut self) {
        let prompt = self.prompt.first().map(|_| self.tokens.previous).into_iter().chain(self.prompt.iter().copied());
        self.next = prompt.chain(self.opening()).collect();
        self.stage = Stage::Write;
    }

    /// Accepts each output only if the draft token before it was right, and then proposes the next draft tokens.
    fn verify_drafts(&mut self, outputs: Vec<Output>) {
        let mut drafts = self.next.split_off(self.next.len() - std::mem::take(&mut self.drafted)).into_iter();
        for output in outputs {
            let length = self.text.len();
            self.advance(output);
            let went_back = self.text.len() <= length;
            if self.stage != Stage::Write || went_back || drafts.next().is_none_or(|draft| self.next != [draft]) {
                break;
            }
        }
        if self.stage == Stage::Write {
            let drafts = draft::propose(&self.draft, &self.text, self.tokens.max_tokens.saturating_sub(self.past + 1));
            self.drafted = drafts.len();
            self.next.extend(drafts);
        }
    }

    fn advance(&mut self, Output { greedy, mut logits }: Output) {
        let Some(best) = greedy else {
            self.finite = false;
            self.stage = Stage::Over;
            return;
        };
        if self.stage == Stage::Detect {
            self.language = Some(best.token);
            return self.start_writing();
        }
        self.text_row(self.text.len()).suppress(&mut logits);
        let best = match self.first_time {
            Some(first_time) => timestamps::choose(&mut logits, &self.text, &self.tokens, first_time),
            None if self.tokens.is_seeded => seeded::next_token(best, self.text.len(), self.audio_s, &self.tokens),
            None => best,
        };
        let token = self.apply_keywords(best, &logits);
        self.past += std::mem::replace(&mut self.next, vec![token]).len();
        self.text.extend((token != self.tokens.end).then_some(token));
        if token == self.tokens.end || self.must_stop() {
            self.drop_timestamps();
            let aligns = self.aligns && !self.text.is_empty() && !self.tokens.alignment_heads.is_empty();
            self.stage = if aligns { Stage::Align } else { Stage::Over };
            self.next = self.opening().chain(self.text.iter().copied()).collect();
            self.past = 0;
        }
    }

    fn drop_timestamps(&mut self) {
        let Some(first_time) = self.first_time.take() else { return };
        let is_text = |token: &u32| (*token as usize) < first_time;
        let mut written = self.text.iter();
        self.logprobs.retain(|_| written.next().is_none_or(is_text));
        self.text.retain(is_text);
    }

    /// Chooses the next token and records its log-probability. Without keywords, `logits` is empty and the token is the
    /// greedy one.
    fn apply_keywords(&mut self, best: Greedy, logits: &[f32]) -> u32 {
        let own = Fork { length: self.text.len(), token: best.token, logprob: best.logprob };
        match self.keywords.choose(&mut self.keyword, logits, own) {
            Ok(token) => {
                let logit = |token: u32| logits.get(token as usize).copied().unwrap_or(0.0);
                self.logprobs.push(best.logprob + (logit(token) - logit(best.token)));
                token
            }
            Err(fork) => {
                // Rolling back needs no clean-up, because later steps overwrite the KV cache's rows after the fork.
                self.past -= self.text.drain(fork.length..).count();
                self.logprobs.truncate(fork.length);
                self.logprobs.push(fork.logprob);
                fork.token
            }
        }
    }

    fn must_stop(&mut self) -> bool {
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
    const MIN_TOKENS: usize = 12;
    (1..=text.len() / 3).find_map(|period| {
        let repeated = (period..text.len()).rev().take_while(|&at| text[at] == text[at - period]).count();
        (repeated >= MIN_TOKENS.max(2 * period)).then_some(text.len() - repeated)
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
