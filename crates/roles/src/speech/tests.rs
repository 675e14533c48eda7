//! The judge and the coverage check, on made texts over real speech.

use super::whisper::Tokens;
use super::{
    attempt::Attempt,
    coverage::{cut, gaps, thin_stretch},
    hypothesis::Hypothesis,
    judge::{Verdict, judge, repeats_a_phrase},
};
use crate::{CandleWhisper, ModelSpec};
use std::{ops::Range, sync::Arc};
use vivad_config::{Config, Role, Shapes};
use vivad_media::{AudioFormat, Mixing, Recording, SAMPLE_RATE, Segment, Segmenter};

const PHRASE: &str = "저는 결제 시스템을";

/// Three phrases of 2 s, each with a second of silence after it.
fn three_phrases() -> Segment {
    let file = include_bytes!("../../../cli/samples/answer.opus");
    let samples = Recording::open(file[..].into(), AudioFormat::File, Mixing::Mono, 60).unwrap().read_all().unwrap();
    let onset = samples.iter().position(|sample| sample.abs() > 0.05).unwrap();
    let mut segmenter = Segmenter::default();
    segmenter.push(&[&samples[onset..][..2 * SAMPLE_RATE], &[0.0; SAMPLE_RATE]].concat().repeat(3));
    segmenter.finish().unwrap()
}

fn seconds(range: Range<f32>) -> Range<usize> {
    (range.start * SAMPLE_RATE as f32) as usize..(range.end * SAMPLE_RATE as f32) as usize
}

/// A sure Korean text, whose tokens are spread evenly over these of the three phrases.
fn written(text: &str, phrases: &[usize]) -> Hypothesis {
    let config = Config { synthetic: Some(Shapes::Tiny), ..Config::default() };
    let spec = ModelSpec::read(Role::Speech, &config, None).unwrap();
    let model = &spec.model::<CandleWhisper>().unwrap().config;
    let vocabulary = Arc::new(Tokens::read(&spec.files, model).unwrap());
    let tokens = vocabulary.encode(text).unwrap();
    let peak = |token: usize| {
        let spoken = token * 2 * SAMPLE_RATE * phrases.len() / tokens.len();
        3 * SAMPLE_RATE * phrases[spoken / (2 * SAMPLE_RATE)] + spoken % (2 * SAMPLE_RATE)
    };
    let language = vocabulary.language("ko").unwrap();
    Hypothesis {
        peaks: (0..tokens.len()).map(peak).collect(),
        logprobs: vec![-0.2; tokens.len() + 1],
        language,
        likeliest_language: language,
        language_probability: Some(0.99),
        looped: false,
        starts: Vec::new(),
        tokens,
        vocabulary,
    }
}

#[test]
fn a_skipped_phrase_is_a_gap_and_is_cut_off_within_a_pause() {
    let audio = three_phrases();
    assert!(gaps(&written(PHRASE, &[0, 1, 2]), &audio).is_empty());
    let pauses = [seconds(2.0..3.05), seconds(5.0..6.05)];
    for (covered, skipped, pauses) in
        [([1, 2], 0.3..1.7, &pauses[..1]), ([0, 2], 3.3..4.7, &pauses[..]), ([0, 1], 6.3..7.7, &pauses[1..])]
    {
        let found = gaps(&written(PHRASE, &covered), &audio);
        let [gap] = &found[..] else { panic!("{found:?}") };
        let skipped = seconds(skipped);
        assert!(gap.start <= skipped.start && skipped.end <= gap.end && gap.len() < 4 * SAMPLE_RATE, "{gap:?}");
        let at = cut(&found, None, &audio).unwrap();
        assert!(pauses.iter().any(|pause| pause.contains(&at)), "{at}");
    }
}

#[test]
fn one_stray_peak_hides_no_gap() {
    let mut hypothesis = written(PHRASE, &[0, 2]);
    hypothesis.peaks[3] = 4 * SAMPLE_RATE;
    assert_eq!(gaps(&hypothesis, &three_phrases()).len(), 1);
}

#[test]
fn tokens_that_stray_into_a_skipped_phrase_leave_it_thin() {
    let audio = three_phrases();
    let text = PHRASE.repeat(2);
    let mut hypothesis = written(&text, &[0, 2]);
    let first = hypothesis.peaks.partition_point(|&peak| peak < 6 * SAMPLE_RATE);
    let strays = seconds(3.8..4.1);
    hypothesis.peaks[first..first + 2].copy_from_slice(&[strays.start, strays.end]);
    assert!(gaps(&hypothesis, &audio).is_empty());
    let thin = thin_stretch(&hypothesis, &audio).unwrap();
    assert!(thin.contains(&strays.start) && thin.len() < 5 * SAMPLE_RATE, "{thin:?}");
    assert_eq!(thin_stretch(&written(&text, &[0, 1, 2]), &audio), None);
}

#[test]
fn slow_speech_and_a_late_first_token_are_not_thin() {
    let audio = three_phrases();
    assert_eq!(thin_stretch(&written("저는결제를", &[0, 1, 2]), &audio), None);
    let mut late = written(&PHRASE.repeat(3), &[0, 1, 2]);
    late.peaks.retain(|&peak| peak > SAMPLE_RATE);
    assert_eq!(thin_stretch(&late, &audio), None);
}

#[test]
fn an_ending_is_unheard_if_it_is_unlikely_and_has_no_speech_left_for_it() {
    let audio = three_phrases();
    let is_unheard = |text: &str, before_the_end_s: f32, probability: f32| {
        let mut hypothesis = written(text, &[0, 1]);
        let last = hypothesis.tokens.len() - 1;
        hypothesis.starts = [&hypothesis.peaks[..], &[audio.speech().end]].concat();
        hypothesis.starts[last] = audio.speech().end - seconds(0.0..before_the_end_s).end;
        hypothesis.logprobs[last] = probability.ln();
        let attempt = Attempt { hypothesis, verdict: Verdict::Spoken, gaps: Vec::new(), thin_stretch: None };
        super::Segment::new(&attempt, &audio).has_unheard_ending
    };
    assert!(is_unheard("했습니다", 0.1, 0.5));
    assert!(
        !is_unheard("했습니다", 0.4, 0.5) && !is_unheard("했습니다", 0.1, 0.9) && !is_unheard("했습니다.", 0.1, 0.5)
    );
}

#[test]
fn a_single_phrase_is_never_cut() {
    let phrase = three_phrases().part(seconds(0.0..1.0)).unwrap();
    assert_eq!(cut(&[], None, &phrase), None);
    assert_eq!(cut(&[], Some(&seconds(0.0..0.5)), &phrase), None);
}

#[test]
fn in_a_clear_language_a_strange_text_is_doubtful_and_never_dropped() {
    let audio = three_phrases();
    let verdict = |text: &str| judge(&written(text, &[0, 1, 2]), &audio);
    assert_eq!(verdict(PHRASE), Verdict::Spoken);
    assert_eq!(verdict("안녕하세요. MBC 뉴스 김철수입니다."), Verdict::Doubtful);
    assert_eq!(verdict(&PHRASE.repeat(6)), Verdict::Doubtful);
    let too_quick: String = ('가'..).step_by(37).take(120).collect();
    assert_eq!(verdict(&too_quick), Verdict::Doubtful);
    assert_eq!(judge(&Hypothesis { logprobs: vec![-1.2; 9], ..written(PHRASE, &[0]) }, &audio), Verdict::Doubtful);
    assert_eq!(judge(&Hypothesis { looped: true, ..written(PHRASE, &[0]) }, &audio), Verdict::Doubtful);
}

#[test]
fn with_no_clear_language_a_text_must_be_fluent_and_fill_its_time() {
    let audio = three_phrases();
    let unclear = |text: &str| Hypothesis { language_probability: Some(0.2), ..written(text, &[0, 1, 2]) };
    assert_eq!(judge(&unclear(PHRASE), &audio), Verdict::Spoken);
    assert_eq!(judge(&unclear("네"), &audio), Verdict::MadeUp);
    assert_eq!(judge(&unclear(" "), &audio), Verdict::MadeUp);
    let mut guessed = unclear(PHRASE);
    guessed.logprobs[0] = -4.0;
    assert_eq!(judge(&guessed, &audio), Verdict::MadeUp);
}

#[test]
fn a_repeated_word_is_no_repeated_phrase() {
    assert!(repeats_a_phrase(&[1, 2, 3, 4, 9, 1, 2, 3, 4]));
    assert!(!repeats_a_phrase(&[1, 2, 1, 2, 9, 1, 2, 3, 4]));
}
