//! One segment's greedy decoding, a step at a time on the device thread.

use super::{
    draft,
    keywords::{Fork, Keywords, Match},
    pacing, timestamps,
    tokens::Tokens,
};
use std::sync::Arc;
use vivad_models::whisper::{Alignment, Cache, Output, Sequence, Whisper};
use vivad_ops::{LogprobOf, Sample, SamplerRow};
use vivad_runtime::Call;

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

/// From the encoder's input for one window to its text.
pub type WindowCall = Call<(Vec<f32>, DecodingOptions), Written>;

#[derive(Default)]
pub struct Written {
    pub language: Option<u32>,
    pub text: Vec<u32>,
    /// The model's own, without any keyword's boost. One more follows the last token's, for end-of-text.
    pub logprobs: Vec<f32>,
    pub times: Option<Times>,
    /// The probability that the audio is speech in `language`, read before any text was decoded.
    pub language_probability: Option<f32>,
    /// The language that the model takes the speech for, whichever it was told.
    pub likeliest_language: Option<u32>,
    pub looped: bool,
}

#[derive(Clone)]
pub struct DecodingOptions {
    pub window_s: usize,
    pub audio_s: f32,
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

impl DecodingOptions {
    /// The window's length in the encoder's positions.
    pub fn positions(&self) -> usize {
        self.window_s * POSITIONS_PER_SECOND as usize
    }
}

pub struct Decoding {
    pub written: Written,
    pub is_finite: bool,
    tokens: Arc<Tokens>,
    options: DecodingOptions,
    keyword: Match,
    /// The first timestamp token, while those are being written.
    first_time: Option<usize>,
    stage: Stage,
    past: usize,
    /// The next step's tokens, of which the last `drafted` come from the draft.
    next: Vec<u32>,
    drafted: usize,
}

impl Decoding {
    pub fn new(tokens: Arc<Tokens>, options: DecodingOptions) -> Self {
        let mut this = Self {
            written: Written { language: options.language, ..Written::default() },
            is_finite: true,
            keyword: Match::default(),
            first_time: tokens.first_time.filter(|_| options.with_timestamps),
            stage: Stage::Detect,
            past: 0,
            next: vec![tokens.start],
            drafted: 0,
            tokens,
            options,
        };
        if this.written.language.is_some() || this.tokens.languages.is_empty() {
            this.start_writing();
        }
        this
    }

    /// Advances each decoding, which is given with its slot, by one step.
    pub fn step(model: &Whisper, cache: &mut Cache, batch: Vec<(usize, &mut Self)>) -> anyhow::Result<()> {
        let (aligning, writing): (Vec<_>, Vec<_>) = batch.into_iter().partition(|(_, this)| this.stage == Stage::Align);
        for (slot, this) in aligning {
            let alignment = model.align(cache, this.sequence(slot, &[]), &this.tokens.alignment_heads)?;
            this.written.times = Some(if this.tokens.is_seeded {
                Times::Starts(pacing::even_positions(
                    this.written.text.len(),
                    (this.options.audio_s * POSITIONS_PER_SECOND) as usize,
                ))
            } else {
                Times::Attention(alignment, this.next.len() - this.written.text.len() - 1)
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
                this.read_opening(first.sample);
            }
            this.verify_drafts(outputs.by_ref().take(1 + this.drafted).collect());
        }
        Ok(())
    }

    pub fn is_over(&self) -> bool {
        self.stage == Stage::Over
    }

    fn sequence<'a>(&'a self, slot: usize, outputs: &'a [SamplerRow]) -> Sequence<'a> {
        let wants_logits =
            self.stage == Stage::Write && (self.first_time.is_some() || !self.options.keywords.is_empty());
        Sequence { outputs, wants_logits, ..Sequence::new(slot, self.options.positions(), self.past, &self.next) }
    }

    /// What the next step samples.
    fn rows(&self) -> Vec<SamplerRow<'_>> {
        if self.stage == Stage::Detect {
            return vec![SamplerRow::greedy(&self.tokens.masks.languages)];
        }
        let mut rows = vec![self.opening_row(); self.opening_rows()];
        rows.extend((0..=self.drafted).map(|drafted| self.text_row(self.written.text.len() + drafted)));
        rows
    }

    fn text_row(&self, length: usize) -> SamplerRow<'_> {
        let masks = &self.tokens.masks;
        let allowed = match length {
            _ if self.first_time.is_some() => &masks.text_or_time,
            0 => &masks.first_of_text,
            _ => &masks.text,
        };
        SamplerRow { logprob: LogprobOf::Sampled, ..SamplerRow::greedy(allowed) }
    }

    /// The first step of the text also samples after each opening token but the last. Only the row after
    /// start-of-transcript is read, for the language's probability.
    fn opening_rows(&self) -> usize {
        if self.stage == Stage::Write && self.past == 0 { self.opening().count() - 1 } else { 0 }
    }

    /// The row after start-of-transcript. Turbo gives half of its probability to the task token, so the softmax covers
    /// only the languages and no-speech.
    fn opening_row(&self) -> SamplerRow<'_> {
        match self.written.language {
            Some(language) => SamplerRow {
                logprob: LogprobOf::Token(language),
                ..SamplerRow::greedy(&self.tokens.masks.languages_or_no_speech)
            },
            None => SamplerRow {
                logprob: self.tokens.no_speech.map_or(LogprobOf::Nothing, LogprobOf::Token),
                ..SamplerRow::GREEDY
            },
        }
    }

    fn read_opening(&mut self, sampled: Option<Sample>) {
        let is_language = |token: &u32| self.tokens.languages.iter().any(|language| language.1 == *token);
        self.written.likeliest_language = sampled.map(|sampled| sampled.token).filter(is_language);
        self.written.language_probability =
            sampled.map(|sampled| match (self.written.language, self.tokens.no_speech) {
                (Some(_), _) => sampled.logprob.exp(),
                (None, Some(_)) => 1.0 - sampled.logprob.exp(),
                (None, None) => 1.0,
            });
    }

    fn opening(&self) -> impl Iterator<Item = u32> {
        let task = &self.tokens.task[..self.tokens.task.len() - usize::from(self.first_time.is_some())];
        [self.tokens.start].into_iter().chain(self.written.language).chain(task.iter().copied())
    }

    fn start_writing(&mut self) {
        let prompt = self
            .options
            .prompt
            .first()
            .map(|_| self.tokens.previous)
            .into_iter()
            .chain(self.options.prompt.iter().copied());
        self.next = prompt.chain(self.opening()).collect();
        self.stage = Stage::Write;
    }

    /// Accepts each output only if the draft token before it was right, and then proposes the next draft tokens.
    fn verify_drafts(&mut self, outputs: Vec<Output>) {
        let mut drafts = self.next.split_off(self.next.len() - std::mem::take(&mut self.drafted)).into_iter();
        for output in outputs {
            let length = self.written.text.len();
            self.advance(output);
            let went_back = self.written.text.len() <= length;
            if self.stage != Stage::Write || went_back || drafts.next().is_none_or(|draft| self.next != [draft]) {
                break;
            }
        }
        if self.stage == Stage::Write {
            let drafts = draft::propose(
                &self.options.draft,
                &self.written.text,
                self.tokens.max_tokens.saturating_sub(self.past + 1),
            );
            self.drafted = drafts.len();
            self.next.extend(drafts);
        }
    }

    fn advance(&mut self, Output { sample, mut logits }: Output) {
        let Some(best) = sample else {
            self.is_finite = false;
            self.stage = Stage::Over;
            return;
        };
        if self.stage == Stage::Detect {
            self.written.language = Some(best.token);
            return self.start_writing();
        }
        self.text_row(self.written.text.len()).suppress(&mut logits);
        let best = match self.first_time {
            Some(first_time) => timestamps::choose(&mut logits, &self.written.text, &self.tokens, first_time),
            None if self.tokens.is_seeded => {
                pacing::next_token(best, self.written.text.len(), self.options.audio_s, &self.tokens)
            }
            None => best,
        };
        let token = self.apply_keywords(best, &logits);
        self.past += std::mem::replace(&mut self.next, vec![token]).len();
        self.written.text.extend((token != self.tokens.end).then_some(token));
        if token == self.tokens.end || self.must_stop() {
            self.drop_timestamps();
            let aligns =
                self.options.aligns && !self.written.text.is_empty() && !self.tokens.alignment_heads.is_empty();
            self.stage = if aligns { Stage::Align } else { Stage::Over };
            self.next = self.opening().chain(self.written.text.iter().copied()).collect();
            self.past = 0;
        }
    }

    fn drop_timestamps(&mut self) {
        let Some(first_time) = self.first_time.take() else { return };
        let is_text = |token: &u32| (*token as usize) < first_time;
        let mut written = self.written.text.iter();
        self.written.logprobs.retain(|_| written.next().is_none_or(is_text));
        self.written.text.retain(is_text);
    }

    /// Chooses the next token and records its log-probability. Without keywords, `logits` is empty and the token is the
    /// greedy one.
    fn apply_keywords(&mut self, best: Sample, logits: &[f32]) -> u32 {
        let own = Fork { length: self.written.text.len(), token: best.token, logprob: best.logprob };
        match self.options.keywords.choose(&mut self.keyword, logits, own) {
            Ok(token) => {
                let logit = |token: u32| logits.get(token as usize).copied().unwrap_or(0.0);
                self.written.logprobs.push(best.logprob + (logit(token) - logit(best.token)));
                token
            }
            Err(fork) => {
                // Rolling back needs no clean-up, because later steps overwrite the KV cache's rows after the fork.
                self.past -= self.written.text.drain(fork.length..).count();
                self.written.logprobs.truncate(fork.length);
                self.written.logprobs.push(fork.logprob);
                fork.token
            }
        }
    }

    fn must_stop(&mut self) -> bool {
        let full = self.past + 1 >= self.tokens.max_tokens;
        self.written.looped = cut_loop(&mut self.written.text, self.options.audio_s, full);
        full || self.written.looped
    }
}

/// Cuts a loop off a text that is too long for its audio, or that `is_full`. Returns whether it had one.
pub fn cut_loop(text: &mut Vec<u32>, audio_s: f32, is_full: bool) -> bool {
    let is_long = is_full || text.len() as f32 > 16.0 + audio_s * PLAUSIBLE_TOKENS_PER_SECOND;
    is_long && without_loop(text).map(|length| text.truncate(length)).is_some()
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
