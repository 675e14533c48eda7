//! A text's sentences and list items, also where a PDF has wrapped their lines.
//!
//! Korean negation comes last, so a cut too many can reverse a sentence, and a cut too few only lengthens it. In doubt,
//! there is no cut.

use super::{
    endings::{completes_the_last, ends_a_sentence, goes_on, is_the_rest_of_a_word},
    plain::is_a_bullet,
};
use regex::Regex;
use std::{ops::Range, sync::LazyLock};
use unicode_width::UnicodeWidthStr;

/// Widths are in columns, of which a Korean syllable takes two. No page wraps a line outside this range.
const WRAPPED_WIDTHS: Range<usize> = 16..160;
/// A narrower line is taken for a list's, unless its sentence is seen to end later.
const PROSE_WIDTH: usize = 60;
/// A line is full if it and the next word reach this share of the widest line nearby.
const FULL: f32 = 0.8;
const BULLETS: &str = "•◦▪▫‣⁃▶▷►➢➤❖◆◇①-⑳❶-❿";
/// Within a line, these are tick boxes, ratings and remarks.
const LINE_BULLETS: &str = "●○■□※✓✔";

/// What lies between spaces, but a bullet and a full stop part words without one.
static WORD: LazyLock<Regex> = LazyLock::new(|| {
    let stop = r#"(?:[다요죠][.?!]+|[。？！]+)["”’」』)]*"#;
    Regex::new(&format!(r"[{BULLETS}]|[^\s{BULLETS}]*?{stop}|[^\s{BULLETS}]+")).expect("the pattern is valid")
});
static BULLET: LazyLock<Regex> = LazyLock::new(|| Regex::new(&format!("^[{BULLETS}]$")).expect("the pattern is valid"));
/// What begins an item at the start of a line. A dash or a dot may be joined to the item's first word.
static MARKER: LazyLock<Regex> = LazyLock::new(|| {
    let number = r"\(?(?:[0-9]{1,2}|[a-z가나다라마바사])\)|(?:[0-9]{1,2}|[가나라마바사])\.";
    Regex::new(&format!(r"^(?:(?:[-–*+·ㆍ‧∙ㅇ{LINE_BULLETS}]|#+|{number})$|([-·ㆍ{LINE_BULLETS}])\p{{L}})"))
        .expect("the pattern is valid")
});

/// A line that ends with a period of work, and a word that begins an English résumé's item.
static PERIOD: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?:[0-9]|현재|[Pp]resent)\)$|~ ?(?:[0-9.]+|현재)$").expect("the pattern is valid"));
static PAST_TENSE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new("^(?:[A-Z][a-z]+ed|Built|Led|Ran|Wrote|Cut)$").expect("the pattern is valid"));
static PAGE_NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^(?:[-–] ?[0-9]{1,3} ?[-–]|Page [0-9]+(?: of [0-9]+)?|[0-9]+ ?/ ?[0-9]+ ?(?:페이지|쪽))$")
        .expect("the pattern is valid")
});
/// A heading by its marks, or by being a word or two.
static HEADING: LazyLock<Regex> = LazyLock::new(|| {
    let words = "[가-힣]{1,6}(?: [가-힣]{1,4})?|[A-Za-z]+(?: [A-Za-z]+)?";
    Regex::new(&format!(r"^(?:[#■▶◆].*|[\[【<].*[\]】>]|.*:|(?:[0-9]{{1,2}}\. )?(?:{words}))$"))
        .expect("the pattern is valid")
});
const LONGEST_TITLE: usize = 60;

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    Heading,
    /// Another short line with no ending and no marker, such as an employer and its dates.
    Title,
    Body,
}

pub struct Sentence {
    /// Without its bullet or number.
    pub bytes: Range<usize>,
    /// Where that marker starts, or else the sentence itself.
    pub start: usize,
    pub follows_a_blank_line: bool,
    /// Whether it is one line that has no sentence's ending.
    is_bare_line: bool,
}

impl Sentence {
    pub fn shape(&self, text: &str) -> Shape {
        let line = &text[self.start..self.bytes.end];
        if !self.is_bare_line || line.chars().count() > LONGEST_TITLE {
            Shape::Body
        } else if HEADING.is_match(line) {
            Shape::Heading
        } else if self.start == self.bytes.start {
            Shape::Title
        } else {
            Shape::Body
        }
    }
}

#[derive(Clone, Copy)]
struct Word<'a> {
    text: &'a str,
    start: usize,
    /// The line breaks before it.
    breaks: usize,
    is_indented: bool,
    follows_a_bullet: bool,
}

impl Word<'_> {
    fn end(&self) -> usize {
        self.start + self.text.len()
    }

    /// The length of the bullet or number that it starts with, if it starts an item.
    fn marker(&self) -> Option<usize> {
        if BULLET.is_match(self.text) {
            return Some(self.text.len());
        }
        let found = if self.breaks > 0 { MARKER.captures(self.text) } else { None };
        let length = found.map(|found| found.get(1).map_or(self.text.len(), |joined| joined.len()));
        length.or(self.follows_a_bullet.then_some(0))
    }
}

/// `text` and `origins` are the normal form of `original`, and the sentences count bytes of `text`. Without
/// `wraps_at_blank_lines`, only a sentence that is plainly unfinished goes on past one.
pub fn find(original: &str, text: &str, origins: &[u32], wraps_at_blank_lines: bool) -> Vec<Sentence> {
    let words = without_page_numbers(text, &words(original, text, origins));
    let ends: Vec<_> = (0..words.len())
        .map(|index| {
            let next = words.get(index + 1);
            ends_a_sentence(
                words[index].text,
                next.map_or("", |next| next.text),
                next.is_none_or(|next| next.breaks > 0),
            )
        })
        .collect();
    let wraps = wraps(text, &words, &ends, wraps_at_blank_lines);

    let mut sentences: Vec<Sentence> = Vec::new();
    let mut is_an_item = false;
    for (index, word) in words.iter().enumerate() {
        // Any other `다.` at the start of a line is the end of a wrapped sentence.
        let is_third =
            word.text == "다." && sentences.last().is_some_and(|open| text[open.start..].starts_with("나. "));
        let marker = if is_third && word.breaks > 0 { Some(word.text.len()) } else { word.marker() };
        let is_cut = match sentences.last() {
            None => true,
            Some(open) if open.bytes.is_empty() => false,
            _ if marker.is_some() || ends[index - 1] => true,
            _ => word.breaks > 0 && !wraps[index] && !(is_an_item && word.is_indented && word.breaks == 1),
        };
        if is_cut {
            is_an_item = marker.is_some() || (is_an_item && word.breaks == 0);
            sentences.push(Sentence {
                bytes: 0..0,
                start: word.start,
                follows_a_blank_line: word.breaks > 1,
                is_bare_line: word.breaks > 0,
            });
        }
        if let Some(open) = sentences.last_mut() {
            let start = if open.bytes.is_empty() { word.start + marker.unwrap_or(0) } else { open.bytes.start };
            open.bytes = start..word.end();
            open.is_bare_line &= (open.bytes.is_empty() || !ends[index]) && (is_cut || word.breaks == 0);
        }
    }
    sentences.retain(|sentence| !sentence.bytes.is_empty());
    sentences
}

fn words<'a>(original: &str, text: &'a str, origins: &[u32]) -> Vec<Word<'a>> {
    let original: Vec<_> = original.chars().collect();
    let mut words: Vec<Word> = Vec::new();
    for found in WORD.find_iter(text) {
        let gap = &original[origins[words.last().map_or(0, Word::end)] as usize..origins[found.start()] as usize];
        let count = |breaks: &[char]| gap.iter().filter(|c| breaks.contains(c)).count();
        let breaks = count(&['\n', '\u{b}', '\u{c}', '\u{2028}', '\u{2029}']).max(count(&['\r']));
        words.push(Word {
            text: found.as_str(),
            start: found.start(),
            breaks: if words.is_empty() { 2 } else { breaks },
            is_indented: gap.last().is_some_and(|c| [' ', '\t'].contains(c)),
            follows_a_bullet: gap.iter().copied().any(is_a_bullet),
        });
    }
    words
}

/// A page's end counts as the end of one line.
fn without_page_numbers<'a>(text: &str, words: &[Word<'a>]) -> Vec<Word<'a>> {
    let mut kept = Vec::new();
    let mut follows_a_page = false;
    for line in words.chunk_by(|_, next| next.breaks == 0) {
        let is_a_number = PAGE_NUMBER.is_match(&text[line[0].start..line[line.len() - 1].end()]);
        if !is_a_number {
            kept.push(Word { breaks: if follows_a_page { 1 } else { line[0].breaks }, ..line[0] });
            kept.extend(&line[1..]);
        }
        follows_a_page = is_a_number;
    }
    kept
}

/// For each word, whether a line's end before it only wraps a sentence. `ends` says which words end one.
fn wraps(text: &str, words: &[Word], ends: &[bool], at_blank_lines: bool) -> Vec<bool> {
    let starts: Vec<_> = (0..words.len()).filter(|&index| words[index].breaks > 0).chain([words.len()]).collect();
    let lines: Vec<_> = starts.windows(2).map(|pair| pair[0]..pair[1]).collect();
    let widths: Vec<_> =
        lines.iter().map(|line| text[words[line.start].start..words[line.end - 1].end()].width()).collect();
    let mut wraps = vec![false; words.len()];
    // Whether the sentence that is open at the start of the present line is seen to end.
    let mut will_end = false;
    for (number, line) in lines.iter().enumerate().skip(1).rev() {
        will_end |= ends[line.clone()].contains(&true);
        let (last, first) = (&words[line.start - 1], &words[line.start]);
        let width = widths[number - 1];
        let widest = widths[number.saturating_sub(3)..widths.len().min(number + 2)].iter().copied().max().unwrap_or(0);
        let reach = width + 1 + first.text.width();
        let is_full = WRAPPED_WIDTHS.contains(&reach) && reach as f32 >= FULL * widest.min(WRAPPED_WIDTHS.end) as f32;
        let is_labelled = words[line.clone()].iter().take(2).any(|word| word.text.ends_with(':'));
        let before = &text[words[lines[number - 1].start].start..last.end()];
        let is_a_new_item = is_labelled || PAST_TENSE.is_match(first.text) || PERIOD.is_match(before);
        let is_prose = match first.breaks {
            1 => will_end || width >= PROSE_WIDTH,
            // A page may end here, or each line may have come out as a paragraph.
            _ => at_blank_lines && will_end && width >= PROSE_WIDTH / 2 && last.text.ends_with(char::is_alphabetic),
        };
        let is_plain = goes_on(last.text)
            || completes_the_last(first.text)
            || (first.breaks == 1 && is_the_rest_of_a_word(first.text));
        wraps[line.start] = first.marker().is_none() && (is_plain || (is_full && is_prose && !is_a_new_item));
        will_end &= wraps[line.start];
    }
    wraps
}

#[cfg(test)]
mod tests {
    use super::super::plain::normalize;
    use unicode_normalization::UnicodeNormalization;

    #[track_caller]
    fn check(original: &str, expected: &[&str]) {
        for original in [original.to_owned(), original.nfd().collect(), original.replace('\n', "\r\n")] {
            let (text, origins) = normalize(&original);
            let sentences = super::find(&original, &text, &origins, true);
            let found: Vec<_> = sentences.into_iter().map(|one| text[one.bytes].replace('\n', " ")).collect();
            assert_eq!(found, expected);
        }
    }

    #[test]
    fn a_sentence_ends_by_its_stop_or_its_ending() {
        check(
            "Go를 씁니다.Rust는 몰라요 배울까요? 2019. 3. 입사했습니다",
            &["Go를 씁니다.", "Rust는 몰라요", "배울까요?", "2019. 3. 입사했습니다"],
        );
        check(
            "Dr. Kim got a Ph.D. in Sep. 2019. She uses Node.js, e.g. for APIs. Not Go!",
            &["Dr. Kim got a Ph.D. in Sep. 2019.", "She uses Node.js, e.g. for APIs.", "Not Go!"],
        );
        check("", &[]);
    }

    #[test]
    fn no_cut_parts_a_claim_from_its_negation() {
        for text in [
            "“Rust를 잘합니다.”라고 말한 적은 없습니다.",
            "Rust는 실무에서. 써 본 적이 없습니다.",
            "Rust를 사용... 하지는 않았습니다.",
            "Rust 사용\n해 본 적 없음",
            "Rust를 쓸 수 있다\n고 하기는 어렵습니다.",
            "Rust와 Go는\n\n쓰지 않았습니다.",
            "I have not\nused Rust.",
            "Rust\t경험 없음",
            "Kubernetes는 실무에서 운영\n\n- 1 -\n\n해 본 적이 없습니다.",
            "Rust를 사용해 본 적이. 없습니다.",
            "Kafka 운영을 담당. 하지는 않았습니다.",
            "- 클러스터를 직접 운영하지\n않았음",
            "운영 경험은 포함\n안 됩니다.",
            "I don't\nhave Rust experience.",
            "> I have not\n> used Rust.",
            "Rust 경험: □ 있음 ■ 없음",
            "Kafka 운영 경험 있음\n(실무 아님)",
            "'Rust 전문가입니다' 같은 말은 못 합니다.",
        ] {
            let (normal, origins) = normalize(text);
            assert_eq!(super::find(text, &normal, &origins, true).len(), 1, "{text}");
        }
    }

    #[test]
    fn a_paragraph_gives_the_same_sentences_wherever_a_page_wraps_it() {
        let sentences = [
            "결제 시스템을 3년 동안 설계하고 운영했습니다.",
            "Rust와 Go는 개인 프로젝트 외에 실무에서 사용해 본 적이 없습니다.",
            "대규모 트래픽 환경의 장애 대응 경험은 아직 부족합니다.",
        ];
        let letters: Vec<_> = sentences.join(" ").chars().collect();
        for (width, gap) in (14..60).map(|width| (width, "\n")).chain((24..60).map(|width| (width, "\n\n"))) {
            let wrapped = letters.chunks(width).map(String::from_iter).collect::<Vec<_>>().join(gap);
            let (text, origins) = normalize(&wrapped);
            let found = super::find(&wrapped, &text, &origins, true).into_iter();
            let found: Vec<_> = found.map(|one| text[one.bytes].replace([' ', '\n'], "")).collect();
            assert_eq!(found, sentences.map(|sentence| sentence.replace(' ', "")), "{wrapped}");
        }
    }

    #[test]
    fn headings_and_list_items_stand_alone_without_their_markers() {
        check(
            "경력\n- 결제 서버 개발\n- Rust 전환 검토\n  후 보류\n1. 정산 배치\n\u{f0b7}Java •Go\n-Kafka 운영\n\n이름: 김하늘\n전공: 물리학",
            &[
                "경력",
                "결제 서버 개발",
                "Rust 전환 검토 후 보류",
                "정산 배치",
                "Java",
                "Go",
                "Kafka 운영",
                "이름: 김하늘",
                "전공: 물리학",
            ],
        );
        let lines =
            ["가온소프트 백엔드 개발 (2019.03 ~ 2022.02)", "누리페이 결제 플랫폼 개발 (2022.03 ~ 현재)", "Python, Go"];
        check(&lines.join("\n"), &lines);
        let lines = [lines[0], "결제 서버를 만들고 운영했습니다."];
        check(&lines.join("\n"), &lines);
        let lines = [
            "Built the payment service that handles two million orders in a month",
            "Reduced the settlement batch from six hours to under forty minutes",
        ];
        check(&lines.join("\n"), &lines);
        check(
            "가. 결제\n나. 배치\n다. Go\n이 회사에서 배웠습니다.",
            &["결제", "배치", "Go", "이 회사에서 배웠습니다."],
        );
    }
}
