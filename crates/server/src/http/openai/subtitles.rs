//! SubRip and WebVTT. A cue lasts at most 7 s and has at most two short lines, and ends at a sentence or a pause.

use std::ops::Range;
use vivad_engine::{Segment, Word};

const LONGEST_CUE_S: f32 = 7.0;
/// The width of a subtitle line. Hangul and other wide characters take two columns.
const LINE_COLUMNS: usize = 42;
/// A pause that ends a cue, and a cue that is too short to be ended by a sentence's end alone.
const PAUSE_S: f32 = 0.5;
const SHORT_CUE_S: f32 = 1.0;
/// Abbreviations whose full stop does not end a sentence.
const TITLES: [&str; 5] = ["Mr.", "Mrs.", "Ms.", "Dr.", "Prof."];

struct Cue {
    time_s: Range<f32>,
    lines: Vec<String>,
}

pub fn srt(segments: &[Segment]) -> String {
    // SubRip has no escapes, so what would read as a tag or a time becomes its full-width form.
    let plain = |cue: &Cue| cue.lines.join("\n").replace('<', "＜").replace('>', "＞");
    cues(segments)
        .iter()
        .zip(1..)
        .map(|(cue, number)| format!("{number}\n{}\n{}\n\n", times(cue, ','), plain(cue)))
        .collect()
}

pub fn vtt(segments: &[Segment]) -> String {
    let escaped = |cue: &Cue| cue.lines.join("\n").replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    cues(segments)
        .iter()
        .fold("WEBVTT\n\n".into(), |text, cue| text + &format!("{}\n{}\n\n", times(cue, '.'), escaped(cue)))
}

fn cues(segments: &[Segment]) -> Vec<Cue> {
    let mut cues = Vec::new();
    for segment in segments {
        let words = timed_words(segment);
        let mut rest = &words[..];
        while !rest.is_empty() {
            let (own, later) = rest.split_at(cue_length(rest));
            let start = own[0].time_s.start;
            let end = own[own.len() - 1].time_s.end.clamp(start + 0.1, start + LONGEST_CUE_S);
            cues.push(Cue { time_s: start..end, lines: lines(own) });
            rest = later;
        }
    }
    // The segments of different channels may overlap.
    cues.sort_by(|a, b| a.time_s.start.total_cmp(&b.time_s.start));
    cues
}

/// Each word starts with a space if the text has one there. It holds no other white space, since a blank line would end
/// a cue.
fn timed_words(segment: &Segment) -> Vec<Word> {
    let words = if segment.words.is_empty() { spread_words(segment) } else { segment.words.clone() };
    let mut rest = segment.text.as_str();
    let with_space = |word: Word| {
        let space = if rest.starts_with(char::is_whitespace) { " " } else { "" };
        rest = rest.split_once(&word.text).map_or(rest, |(_, after)| after);
        Word { text: format!("{space}{}", word.text.split_whitespace().collect::<Vec<_>>().join(" ")), ..word }
    };
    words.into_iter().map(with_space).collect()
}

/// Spreads the words evenly over the segment, for a model that gives no word times. Text without spaces is split
/// between characters.
fn spread_words(segment: &Segment) -> Vec<Word> {
    let pieces = segment.text.split_whitespace().flat_map(|word| {
        let is_too_wide = columns(word) > LINE_COLUMNS;
        word.split_inclusive(move |_: char| is_too_wide)
    });
    let texts: Vec<_> = pieces.collect();
    let Range { start, end } = segment.time_s;
    let time = |index: usize| start + (end - start) * index as f32 / texts.len() as f32;
    let word = |(index, &text): (usize, &&str)| Word {
        text: text.into(),
        time_s: time(index)..time(index + 1),
        probability: 0.0,
    };
    texts.iter().enumerate().map(word).collect()
}

/// How many words the next cue takes.
fn cue_length(words: &[Word]) -> usize {
    let duration = |count: usize| words[count - 1].time_s.end - words[0].time_s.start;
    let pause_after =
        |count: usize| words.get(count).map_or(f32::INFINITY, |next| next.time_s.start - words[count - 1].time_s.end);
    let ends_with =
        |count: usize, marks: &[char]| words[count - 1].text.trim_end_matches(['"', '\'', '”', '’']).ends_with(marks);
    let fits = |&count: &usize| {
        duration(count) <= LONGEST_CUE_S && lines(&words[..count]).iter().all(|line| columns(line) <= LINE_COLUMNS)
    };
    let most = (2..=words.len()).take_while(fits).last().unwrap_or(1);
    let is_title = |count: usize| TITLES.contains(&words[count - 1].text.trim_start());
    let ends_sentence = |count| {
        ends_with(count, &['.', '?', '!', '。', '？', '！']) && !is_title(count) && duration(count) >= SHORT_CUE_S
    };
    // With no sentence end or pause, the cue ends at a comma or the longest gap in its second half.
    let fitness =
        |&count: &usize| pause_after(count) + if ends_with(count, &[',', '、', '，']) { PAUSE_S } else { 0.0 };
    let natural = (1..=most).find(|&count| ends_sentence(count) || pause_after(count) >= PAUSE_S);
    natural.or((most.div_ceil(2)..=most).max_by(|a, b| fitness(a).total_cmp(&fitness(b)))).unwrap_or(most)
}

/// One line, or two that are as even as they can be.
fn lines(words: &[Word]) -> Vec<String> {
    let line = |words: &[Word]| words.iter().map(|word| word.text.as_str()).collect::<String>().trim_start().to_owned();
    let whole = vec![line(words)];
    if columns(&whole[0]) <= LINE_COLUMNS {
        return whole;
    }
    let splits = (1..words.len()).map(|count| vec![line(&words[..count]), line(&words[count..])]);
    splits.min_by_key(|lines| columns(&lines[0]).max(columns(&lines[1]))).unwrap_or(whole)
}

fn columns(text: &str) -> usize {
    unicode_width::UnicodeWidthStr::width(text)
}

fn times(cue: &Cue, point: char) -> String {
    let clock = |seconds: f32| {
        let ms = (f64::from(seconds) * 1000.0).round() as u64;
        format!("{:02}:{:02}:{:02}{point}{:03}", ms / 3_600_000, ms / 60_000 % 60, ms / 1000 % 60, ms % 1000)
    };
    format!("{} --> {}", clock(cue.time_s.start), clock(cue.time_s.end))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spoken_text_stays_text_in_a_cue() {
        let segments = [Segment { text: "R&D\n\n<b> -->".into(), time_s: 3599.9996..3605.5, ..Segment::default() }];
        assert_eq!(srt(&segments), "1\n01:00:00,000 --> 01:00:05,500\nR&D ＜b＞ --＞\n\n");
        assert_eq!(vtt(&segments), "WEBVTT\n\n01:00:00.000 --> 01:00:05.500\nR&amp;D &lt;b&gt; --&gt;\n\n");
    }

    #[test]
    fn text_without_spaces_is_cut_into_cues_and_gains_none() {
        let text = format!("我用 Python {}", "写代码".repeat(30));
        let cues = cues(&[Segment { text: text.clone(), time_s: 0.0..28.0, ..Segment::default() }]);
        let lines: Vec<_> = cues.iter().flat_map(|cue| cue.lines.clone()).collect();
        assert!(lines.iter().all(|line| columns(line) <= LINE_COLUMNS));
        assert_eq!(lines.concat(), text);
    }

    #[test]
    fn a_title_ends_no_cue() {
        let text = "Margaret, said Mr. Hale.";
        let cues = cues(&[Segment { text: text.into(), time_s: 0.0..4.0, ..Segment::default() }]);
        assert_eq!(cues[0].lines, [text]);
    }

    #[test]
    fn cues_are_short_and_end_at_sentences_and_pauses() {
        let text = format!("네. 저는 개발자입니다. 잠깐 쉬고 {}", "결제 시스템을 만들었고 ".repeat(12));
        let word = |(index, text): (usize, &str)| {
            let start = 0.4 * index as f32 + if index > 4 { 2.0 } else { 0.0 };
            Word { text: text.into(), time_s: start..start + 0.4, probability: 1.0 }
        };
        let words = text.split_whitespace().enumerate().map(word).collect();
        let cues = cues(&[Segment { text: text.clone(), words, ..Segment::default() }]);
        let texts: Vec<_> = cues.iter().map(|cue| cue.lines.join(" ")).collect();
        assert_eq!(
            (&texts[..2], texts.join(" ")),
            (&["네. 저는 개발자입니다.".into(), "잠깐 쉬고".into()][..], text.trim().into())
        );
        for cue in &cues {
            assert!(cue.time_s.end - cue.time_s.start <= 7.0 && cue.lines.len() <= 2);
            assert!(cue.lines.iter().all(|line| line.chars().count() <= 25));
        }
    }
}
