//! Tells spoken text from what Whisper hallucinates for music, a cough or a click.

use super::hypothesis::Hypothesis;
use std::collections::HashSet;
use unicode_normalization::UnicodeNormalization;
use vivad_media::{self as media, seconds};

/// The language's probability is over 0.7 for a sentence, and mostly under 0.4 for a long sound that is not speech.
/// Unlike the no-speech probability, this holds for turbo too.
pub const CLEAR_LANGUAGE: f32 = 0.5;
/// A short sound can resemble any language by chance, and English is Whisper's guess for a sound of any length.
pub const SURE_LANGUAGE: f32 = 0.9;
pub const SHORT_SOUND_S: f32 = 1.0;
/// The VAD scores a word over 0.85, and most coughs and knocks less.
const CLEAR_VOICE: f32 = 0.9;
const FAINT_VOICE: f32 = 0.85;
/// Thresholds on the first token's log-probability. The later tokens of a hallucinated stock phrase are likely whatever
/// the sound was.
const GUESSED_START: f32 = -3.3;
const SURE_START: f32 = -0.8;
/// Whisper's own thresholds for a failed decoding.
const MIN_LOGPROB: f32 = -1.0;
const MAX_COMPRESSION: f32 = 2.4;
pub const FLUENT_LOGPROB: f32 = -0.6;
/// A text of this many tokens counts as a sentence. Whisper's hallucinated stock phrases are shorter.
const SENTENCE_TOKENS: usize = 16;
const MIN_TOKENS_A_SECOND: f32 = 1.4;
/// The quickest speech has about ten syllables in a second, and the VAD misses a little of it.
const MAX_SYLLABLES_A_SECOND: f32 = 13.0;
/// The endings of the subtitles that Whisper learnt from, in letters alone. It is sure of them whatever it hears.
const STOCK_PHRASES: [&str; 9] = [
    "mbc뉴스",
    "kbs뉴스",
    "sbs뉴스",
    "시청해주셔서",
    "구독과좋아요",
    "다음영상에서",
    "자막제공",
    "forwatching",
    "subtitlesby",
];

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Verdict {
    MadeUp,
    Doubtful,
    Spoken,
}

pub fn compression_ratio(text: &str) -> f32 {
    text.len() as f32 / miniz_oxide::deflate::compress_to_vec_zlib(text.as_bytes(), 6).len() as f32
}

pub fn judge(hypothesis: &Hypothesis, audio: &media::Segment) -> Verdict {
    let mean = hypothesis.mean_logprob();
    let text = hypothesis.text();
    let voiced_s = voiced_s(audio);
    if text.is_empty() {
        return Verdict::MadeUp;
    }
    let spoken: usize = text.split_whitespace().map(syllables).sum();
    let letters = letters(&text);
    let is_suspect = hypothesis.looped
        || compression_ratio(&text) > MAX_COMPRESSION
        || spoken as f32 > MAX_SYLLABLES_A_SECOND * (voiced_s + 0.3)
        || STOCK_PHRASES.iter().any(|phrase| letters.contains(phrase));
    if has_clear_language(hypothesis, voiced_s) {
        return if is_suspect || mean < MIN_LOGPROB { Verdict::Doubtful } else { Verdict::Spoken };
    }

    // A single word, or speech in loud noise, has no clear language either. The other signs must then agree.
    let first = hypothesis.logprobs.first().copied().unwrap_or(0.0);
    let voice = audio.vad_score();
    let is_voice = (voice >= CLEAR_VOICE && first > GUESSED_START) || (voice >= FAINT_VOICE && first > SURE_START);
    let fills_its_time = hypothesis.tokens.len() as f32 >= MIN_TOKENS_A_SECOND * voiced_s;
    let is_fluent = mean > FLUENT_LOGPROB && first > GUESSED_START && hypothesis.tokens.len() >= SENTENCE_TOKENS;
    // People repeat themselves and say stock phrases too, but such a text needs both signs.
    let has_signs = if is_suspect { is_voice && is_fluent } else { is_voice || is_fluent };
    match (fills_its_time, has_signs) {
        (true, true) if mean > FLUENT_LOGPROB && !is_suspect => Verdict::Spoken,
        (true, true) => Verdict::Doubtful,
        _ => Verdict::MadeUp,
    }
}

pub fn is_clear_voice(audio: &media::Segment) -> bool {
    audio.vad_score() >= CLEAR_VOICE
}

pub fn voiced_s(audio: &media::Segment) -> f32 {
    seconds(audio.voiced(audio.range()))
}

/// Exact for Hangul. A digit, a Chinese character and a kana count as one each. Latin letters are counted by their runs
/// of vowels, less a silent English ending.
pub(super) fn syllables(word: &str) -> usize {
    let is_block = |c: &char| c.is_numeric() || (c.is_alphabetic() && *c >= '\u{3040}');
    let blocks = word.nfc().filter(is_block).count();
    let latin: String = word.nfd().filter(char::is_ascii_alphabetic).map(|c| c.to_ascii_lowercase()).collect();
    let runs = latin.split(|c| !"aeiouy".contains(c)).filter(|run| !run.is_empty()).count();
    let silent = |ending: &str, sounded_after: &str| {
        latin.strip_suffix(ending).and_then(|stem| stem.chars().next_back()).is_some_and(|c| !sounded_after.contains(c))
    };
    let is_silent = silent("e", "aeiouyl") || silent("ed", "aeiouytd") || silent("es", "aeiouylscxzgh");
    let least = usize::from(blocks == 0 && word.chars().any(char::is_alphabetic));
    blocks + runs.saturating_sub(is_silent.into()).max(least)
}

fn letters(text: &str) -> String {
    text.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// Whether four tokens in a row come twice. In a short window, Whisper fills the silence with what it has just written.
pub fn repeats_a_phrase(tokens: &[u32]) -> bool {
    let mut seen = HashSet::new();
    !tokens.windows(4).all(|phrase| seen.insert(phrase))
}

fn has_clear_language(hypothesis: &Hypothesis, voiced_s: f32) -> bool {
    let probability = hypothesis.language_probability.unwrap_or(1.0);
    let is_english = hypothesis.vocabulary.code(hypothesis.language) == "en";
    match (is_english, voiced_s < SHORT_SOUND_S) {
        // A short sound never counts as clear English, because a sneeze reaches a probability of 0.97.
        (true, true) => false,
        (false, false) => probability >= CLEAR_LANGUAGE,
        _ => probability >= SURE_LANGUAGE,
    }
}

/// Whether most of the text's letters stand in the prompt, in runs of three or as whole words.
pub fn echoes(text: &str, prompt: &str) -> bool {
    let prompt = letters(prompt);
    let words: Vec<_> = text.split_whitespace().map(letters).collect();
    let in_prompt = |word: &&String| {
        let stem: String = word.chars().take(word.chars().count().saturating_sub(2).max(3)).collect();
        stem.chars().count() > 1 && prompt.contains(&stem)
    };
    let length = |word: &String| word.chars().count();
    2 * words.iter().filter(in_prompt).map(length).sum::<usize>() > words.iter().map(length).sum()
}

/// Whether two texts are spellings of the same speech: at least half of their letters, or of their jamo, agree.
pub fn agree(a: &str, b: &str) -> bool {
    let [a, b] = [a, b].map(|text| Vec::from_iter(letters(text).nfd()));
    2 * strsim::generic_levenshtein(&a, &b) <= a.len().max(b.len())
}
