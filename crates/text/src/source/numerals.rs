//! The numbers that a text states: in digits, in Korean words, or in both, as `3천만`.

use super::korean;
use regex::Regex;
use std::{ops::Range, sync::LazyLock};
use unicode_normalization::UnicodeNormalization;

/// Longer numerals do not survive as JSON numbers.
const MAX_DIGITS: usize = 15;

const SINO_DIGITS: [&str; 9] = ["일", "이", "삼", "사", "오", "육", "칠", "팔", "구"];
const NATIVE_DIGITS: [&str; 9] = ["한", "두", "세", "네", "다섯", "여섯", "일곱", "여덟", "아홉"];
const NATIVE_TENS: [&str; 9] = ["열", "스물", "서른", "마흔", "쉰", "예순", "일흔", "여든", "아흔"];
const SMALL_UNITS: [&str; 3] = ["십", "백", "천"];
const LARGE_UNITS: [&str; 3] = ["만", "억", "조"];

const UNITS: [char; 6] = ['십', '백', '천', '만', '억', '조'];

const MONEY: &str = "원 달러 불 엔 유로";
const SINO_COUNTERS: &str = "년 개월 월 일 주 주일 분 초 퍼센트 프로 % 점 등 위 층 학년 학기 회 차 세 개국 인 급 기 배";
const NATIVE_COUNTERS: &str = "명 개 번 살 달 시간 시 가지 대 권 건 곳 군데 차례 해 학기 배 팀 사람 분";
/// After one syllable, any other counter could make an ordinary word, as in `사원` and `이 점`.
const PLAIN_COUNTERS: &str = "년 개월 학년 퍼센트 달 시간 가지";
/// These may come between a counter and its particles.
const COUNTER_SUFFIXES: [&str; 10] = ["", "정", "간", "째", "차", "동안", "씩", "쯤", "정도", "짜리"];
/// `반` after one of these adds a half.
const HALVED_COUNTERS: [&str; 6] = ["년", "개월", "달", "주", "시간", "배"];
const CURRENCY_CODES: [&str; 5] = ["KRW", "USD", "EUR", "JPY", "CNY"];

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is valid")
}

static DIGITS: LazyLock<Regex> = LazyLock::new(|| regex("^[0-9０-９]+(?:[.,．，][0-9０-９]+)*"));
static ONE_NUMERAL: LazyLock<Regex> = LazyLock::new(|| regex(r"^(?:[0-9]{1,3}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?$"));
static YEAR_AND_MONTH: LazyLock<Regex> = LazyLock::new(|| regex(r"^(?:19|20)[0-9]{2}\.(?:0?[1-9]|1[0-2])$"));
/// A factor in English, as in `10k` and `3 million`.
static FACTOR: LazyLock<Regex> =
    LazyLock::new(|| regex(r"^(?-u)(?:([kK]| ?(?i:thousand))|(M| ?(?i:million|mn))|(B| ?(?i:billion|bn)))\b"));
/// A form's unit, as in `4,500(만원)`, or a table's, as in `(단위: 천원)`.
static BRACKETED_UNIT: LazyLock<Regex> =
    LazyLock::new(|| regex(r"[(\[（](단위 ?:? ?)?([십백천만억]{1,3}) ?(?:원|달러|명)[)\]）]"));
/// What follows the first letters of a name such as `S3`, `GPT-4` or `Qwen2.5-7B`.
static REST_OF_NAME: LazyLock<Regex> = LazyLock::new(|| regex("^[0-9]+(?:[.][0-9]+)*(?:[-_]?[A-Za-z]+|[-_][0-9]+)*"));

#[derive(Clone)]
pub struct Numeral {
    pub value: f64,
    pub bytes: Range<usize>,
}

/// The text's numerals, in order of position. One with several readings appears once for each.
pub fn find(text: &str) -> Vec<Numeral> {
    let mut numerals = Vec::new();
    let mut at = 0;
    while let Some(first) = text[at..].chars().next() {
        let (before, rest) = text.split_at(at);
        let count = numerals.len();
        let mut end = at + first.len_utf8();
        if let Some(digits) = first.is_numeric().then(|| DIGITS.find(rest)).flatten() {
            end = at + digits.len();
            if is_in_a_name(before, text[end..].trim_start_matches(UNITS)) {
                end = end.max(at + REST_OF_NAME.find(rest).map_or(0, |name| name.len()));
            } else {
                numerals.extend(read_digits(text, at..end));
            }
        } else if korean::is_syllable(first) && !before.ends_with(char::is_alphanumeric) {
            let half_a_year = rest.strip_prefix('반').filter(|after| has_counter(after, &["년"]));
            numerals.extend(match half_a_year {
                Some(_) => Some(Numeral { value: 0.5, bytes: at..end }),
                None => read_amount(text, at).map(|amount| with_its_half(text, amount)),
            });
        }
        at = numerals[count..].iter().map(|numeral| numeral.bytes.end).fold(end, usize::max);
    }
    with_bracketed_units(text, numerals)
}

/// A unit in brackets is no number. It multiplies the bare digits just before it, or else those just after it. Which
/// numbers a table's unit is meant for cannot be told.
fn with_bracketed_units(text: &str, mut numerals: Vec<Numeral>) -> Vec<Numeral> {
    let mut is_a_unit = vec![false; numerals.len()];
    for found in BRACKETED_UNIT.captures_iter(text) {
        let brackets = found.get_match().range();
        let [first, after] =
            [brackets.start, brackets.end].map(|at| numerals.partition_point(|numeral| numeral.bytes.end <= at));
        is_a_unit[first..after].fill(true);
        let is_bare = |index: &usize| parse(&text[numerals[*index].bytes.clone()]).is_some();
        let ends_before = |index: &usize| matches!(&text[numerals[*index].bytes.end..brackets.start], "" | " ");
        let starts_after = |index: &usize| {
            numerals.get(*index).is_some_and(|Numeral { bytes, .. }| {
                matches!(text.get(brackets.end..bytes.start), Some("" | " " | ":" | ": " | " : "))
                    && !text[bytes.end..].starts_with(char::is_alphabetic)
            })
        };
        let counted = first.checked_sub(1).filter(ends_before).or(Some(after).filter(starts_after)).filter(is_bare);
        if let Some(index) = counted.filter(|_| found.get(1).is_none())
            && let Some(amount) = read_amount(&format!("{}{}", &text[numerals[index].bytes.clone()], &found[2]), 0)
        {
            numerals[index].value = amount.value;
        }
    }
    numerals.into_iter().zip(is_a_unit).filter_map(|(numeral, is_a_unit)| (!is_a_unit).then_some(numeral)).collect()
}

/// Whether digits belong to the Latin name before them. An attached counter makes them a number, as in `TOEIC900점`.
fn is_in_a_name(before: &str, after: &str) -> bool {
    let follows_a_letter =
        before.strip_suffix(['-', '_']).unwrap_or(before).ends_with(|c: char| c.is_ascii_alphabetic());
    // 급 and 위 also mean "class" and "on top of", as in `GPT-4급` and `S3위에`, so they count only after a word such as
    // `HSK`.
    let follows_a_word = before.bytes().rev().take(3).filter(u8::is_ascii_alphabetic).count() == 3;
    let is_counted = has_counter(after, &["년 개월 점 명 원 %"]) || (follows_a_word && has_counter(after, &["급 위"]));
    follows_a_letter
        && !CURRENCY_CODES.iter().any(|code| before.ends_with(code))
        && (after.starts_with(' ') || !is_counted)
}

/// `None` for digits that are not one numeral, such as a date.
fn parse(digits: &str) -> Option<f64> {
    let ascii: String = digits.nfkc().collect();
    let is_short = ascii.bytes().filter(u8::is_ascii_digit).count() <= MAX_DIGITS;
    (is_short && ONE_NUMERAL.is_match(&ascii)).then(|| ascii.replace(',', "").parse().ok()).flatten()
}

fn read_digits(text: &str, bytes: Range<usize>) -> Vec<Numeral> {
    let before = &text[..bytes.start];
    let digits = &text[bytes.clone()];
    let ascii: String = digits.nfkc().collect();
    let whole = parse(digits).map(|value| Numeral { value, bytes: bytes.clone() });
    let mut numerals = Vec::new();
    // A date such as 2015.03.01, or a list such as 1,2,3, is several numerals, and so is 2015.03.
    let century = if before.ends_with(['\'', '’', '‘']) { "20" } else { "" };
    let is_date =
        YEAR_AND_MONTH.is_match(&format!("{century}{ascii}")) && !has_counter(&text[bytes.end..], &[MONEY, "점 %"]);
    if is_date || !ONE_NUMERAL.is_match(&ascii) {
        let mut start = bytes.start;
        for part in digits.split_inclusive(['.', ',', '．', '，']) {
            let number = part.trim_end_matches(|c: char| !c.is_numeric());
            numerals.extend(parse(number).map(|value| Numeral { value, bytes: start..start + number.len() }));
            start += part.len();
        }
        return numerals;
    }
    // After 제, as in `제3조` (Article 3), 조 is not the unit for a trillion.
    let amount = if before.ends_with('제') { None } else { read_amount(text, bytes.start) };
    let amount = amount.or(whole.map(|whole| with_its_factor(text, whole)));
    numerals.extend(amount.map(|first| with_its_half(text, with_units_of_its_range(text, first))));
    // A hyphen is a minus sign only at the start of a word, and even there it may be a bullet.
    if let Some(unsigned) = before.strip_suffix(['-', '−'])
        && unsigned.chars().next_back().is_none_or(|c| c.is_whitespace() || c == '(')
    {
        let negated = |numeral: &Numeral| Numeral { value: -numeral.value, bytes: unsigned.len()..numeral.bytes.end };
        let negatives: Vec<_> = numerals.iter().filter(|numeral| numeral.value != 0.0).map(negated).collect();
        numerals.extend(negatives);
    }
    numerals
}

/// The factor that the text begins with, and its bytes.
fn factor(text: &str) -> Option<(f64, usize)> {
    let found = FACTOR.captures(text)?;
    let group = (1..=3).find(|&group| found.get(group).is_some())?;
    Some((1000f64.powi(group as i32), found[0].len()))
}

/// A range names its factor once, as in `10~20k`.
fn with_its_factor(text: &str, numeral: Numeral) -> Numeral {
    let Numeral { value, bytes } = numeral;
    let after = &text[bytes.end..];
    let of_its_range = || {
        let rest = after_range_sign(after)?;
        let last = DIGITS.find(rest)?;
        let (factor, _) = factor(&rest[last.len()..])?;
        (value < parse(last.as_str())?).then_some((factor, 0))
    };
    match factor(after).or_else(of_its_range) {
        Some((factor, length)) => Numeral { value: (value * factor).round(), bytes: bytes.start..bytes.end + length },
        None => Numeral { value, bytes },
    }
}

/// `2년 반` is 2.5.
fn with_its_half(text: &str, numeral: Numeral) -> Numeral {
    let after = text[numeral.bytes.end..].trim_start_matches(' ');
    let half =
        HALVED_COUNTERS.iter().find_map(|counter| after.strip_prefix(counter)).map(|rest| rest.trim_start_matches(' '));
    match half.filter(|half| half.starts_with('반') && has_counter(half, &["반"])) {
        Some(half) => {
            Numeral { value: numeral.value + 0.5, bytes: numeral.bytes.start..text.len() - half.len() + "반".len() }
        }
        None => numeral,
    }
}

fn after_range_sign(text: &str) -> Option<&str> {
    let text = text.trim_start();
    ["~", "～", "∼", "〜", "-", "–", "에서", "부터", "내지"]
        .iter()
        .find_map(|sign| text.strip_prefix(sign))
        .map(str::trim_start)
}

/// A range names its units once: `4~5천만` starts at 4천만, and `8천~1억` at 8천만.
fn with_units_of_its_range(text: &str, first: Numeral) -> Numeral {
    let completed = || {
        let rest = after_range_sign(&text[first.bytes.end..])?;
        let last = read_amount(text, text.len() - rest.len())?;
        let [own, units] = [&first, &last].map(|numeral| {
            let written = &text[numeral.bytes.clone()];
            &written[written.trim_end_matches(UNITS).len()..]
        });
        let with = |missing: &str| {
            let value = read_amount(&format!("{}{missing}", &text[first.bytes.clone()]), 0)?.value;
            (first.value < value && value < last.value).then_some(value)
        };
        let in_the_unit_below = || with("만").filter(|value| last.value >= 1e8 && 10.0 * value >= last.value);
        units.strip_prefix(own).and_then(with).or_else(in_the_unit_below)
    };
    Numeral { value: completed().unwrap_or(first.value), ..first }
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Digits(f64),
    SinoDigit(f64),
    NativeDigit(f64),
    NativeTens(f64),
    SmallUnit(f64),
    LargeUnit(f64),
}

impl Part {
    /// The part with which the text begins, and its bytes.
    fn first_of(text: &str) -> Option<(Self, usize)> {
        let among = |words: &[&str], part: fn(i32) -> Self| {
            let index = words.iter().position(|word| text.starts_with(word))?;
            Some((part(index as i32 + 1), words[index].len()))
        };
        if text.starts_with(char::is_numeric) {
            let digits = DIGITS.find(text)?;
            return Some((Self::Digits(parse(digits.as_str())?), digits.len()));
        }
        among(&NATIVE_TENS, |n| Self::NativeTens(f64::from(10 * n)))
            .or_else(|| among(&["스무"], |_| Self::NativeTens(20.0)))
            .or_else(|| among(&NATIVE_DIGITS, |n| Self::NativeDigit(n.into())))
            .or_else(|| among(&["석", "넉"], |n| Self::NativeDigit((n + 2).into())))
            .or_else(|| among(&SINO_DIGITS, |n| Self::SinoDigit(n.into())))
            .or_else(|| among(&SMALL_UNITS, |n| Self::SmallUnit(10f64.powi(n))))
            .or_else(|| among(&LARGE_UNITS, |n| Self::LargeUnit(1e4f64.powi(n))))
    }
}

/// An amount being read. Units must fall: thousands before hundreds, and 억 before 만.
struct Sum {
    total: f64,
    /// What the next large unit multiplies.
    group: f64,
    /// What the next small unit multiplies.
    digit: Option<f64>,
    last_small: f64,
    last_large: f64,
}

impl Sum {
    const EMPTY: Self =
        Self { total: 0.0, group: 0.0, digit: None, last_small: f64::INFINITY, last_large: f64::INFINITY };

    /// Adds the part, or returns `false` if it cannot come next.
    fn add(&mut self, part: Part) -> bool {
        let has_count = self.group > 0.0 || self.digit.is_some();
        match part {
            Part::Digits(value) | Part::SinoDigit(value) | Part::NativeDigit(value) => {
                return self.digit.replace(value).is_none() && value < self.last_small.min(self.last_large);
            }
            Part::NativeTens(value) if self.digit.is_none() && self.last_small > 10.0 => {
                self.group += value;
                self.last_small = 10.0;
            }
            Part::SmallUnit(unit) if unit < self.last_small => {
                self.group += self.digit.take().unwrap_or(1.0) * unit;
                self.last_small = unit;
            }
            // Only 만 stands without a digit.
            Part::LargeUnit(unit) if unit < self.last_large && (has_count || unit == 1e4) => {
                let count = if has_count { self.group + self.digit.unwrap_or(0.0) } else { 1.0 };
                *self = Self { total: self.total + (count * unit).round(), last_large: unit, ..Self::EMPTY };
            }
            _ => return false,
        }
        true
    }

    fn value(&self) -> f64 {
        self.total + self.group + self.digit.unwrap_or(0.0)
    }
}

/// The longest amount that begins at `start` and that the text after it confirms as a number.
fn read_amount(text: &str, start: usize) -> Option<Numeral> {
    let mut sum = Sum::EMPTY;
    let mut longest = None;
    let mut end = start;
    loop {
        let so_far = &text[start..end];
        let rest = &text[end..];
        // A lone 이 or 만 is another word here, as in `만 3년` and `만33세`.
        if ["이", "만"].contains(&so_far) && rest.starts_with(|c: char| c == ' ' || c.is_numeric()) {
            return longest;
        }
        // 여 means "or more", as in `30여억`.
        let rest =
            rest.strip_prefix('여').filter(|rest| rest.starts_with(UNITS)).or(rest.strip_prefix(' ')).unwrap_or(rest);
        let at = text.len() - rest.len();
        let Some((part, length)) = Part::first_of(&text[at..]).filter(|(part, _)| sum.add(*part)) else {
            return longest;
        };
        end = at + length;
        if sum.value() < 10f64.powi(MAX_DIGITS as i32) && is_confirmed(&text[start..end], part, &text[end..]) {
            // `1억 2천` leaves its 만 unsaid.
            let lacks_its_unit = sum.last_large == 1e8 && matches!(part, Part::SmallUnit(_));
            let value = if lacks_its_unit { sum.total + sum.group * 1e4 } else { sum.value() };
            longest = Some(Numeral { value, bytes: start..end });
        }
    }
}

/// Whether the amount is really a number. Most number syllables are ordinary words too, so those that no digit precedes
/// need a counter after them.
fn is_confirmed(amount: &str, last: Part, after: &str) -> bool {
    let word = amount.rsplit(' ').next().unwrap_or(amount);
    let follows_digits = word.starts_with(char::is_numeric);
    let is_one_syllable = amount.chars().count() == 1;
    let is_attached = !after.starts_with(' ');
    match last {
        // `4조3교대` is four teams.
        Part::Digits(_) if amount.contains('조') => has_counter(after, &[MONEY]),
        Part::LargeUnit(1e12) if after.trim_start().starts_with(char::is_numeric) => false,
        Part::Digits(_) if word.contains(korean::is_syllable) => true,
        // In `1억 3명`, the 3 begins the next item.
        Part::Digits(value) => {
            has_counter(after, &[MONEY]) || (value >= 100.0 && has_counter(after, &["명 개 건 회 대"]))
        }
        _ if word.ends_with(['석', '넉']) => has_counter(after, &["달"]),
        // `4.5만점` is a full mark of 4.5.
        Part::LargeUnit(1e4) if after.starts_with(['점', '큼', '족', '료']) => false,
        Part::SmallUnit(_) | Part::LargeUnit(_) if follows_digits => !after.starts_with(['만', '억']),
        Part::LargeUnit(1e12) => has_counter(after, &[MONEY]),
        Part::LargeUnit(_) if word.chars().count() > 2 && korean::is_ending(first_word(after)) => true,
        Part::NativeDigit(_) | Part::NativeTens(_) if is_one_syllable && is_attached => {
            has_counter(after, &["명 달 시간 가지"])
        }
        Part::NativeDigit(_) | Part::NativeTens(_) => has_counter(after, &[NATIVE_COUNTERS]),
        Part::SinoDigit(_) if is_one_syllable && (is_attached || amount == "이") => {
            has_counter(after, &["년 개월 학년 퍼센트"])
        }
        Part::SinoDigit(_) if is_one_syllable => has_counter(after, &[MONEY, SINO_COUNTERS]),
        _ if is_one_syllable && is_attached => has_counter(after, &[PLAIN_COUNTERS, "원 명"]),
        _ => has_counter(after, &[MONEY, SINO_COUNTERS, NATIVE_COUNTERS]),
    }
}

/// The Hangul syllables at the start of the text, up to 16, which is longer than any ending.
fn first_word(text: &str) -> &str {
    let syllables = text.chars().take(16).take_while(|&c| korean::is_syllable(c));
    &text[..syllables.map(char::len_utf8).sum()]
}

/// Whether the text begins with a word that is one of the counters, with or without particles.
fn has_counter(text: &str, lists: &[&str]) -> bool {
    let text = text.strip_prefix('여').unwrap_or(text);
    let text = text.strip_prefix(' ').unwrap_or(text);
    let mut rests = lists.iter().flat_map(|list| list.split(' ')).filter_map(|counter| text.strip_prefix(counter));
    rests.any(|rest| {
        COUNTER_SUFFIXES.iter().filter_map(|suffix| first_word(rest).strip_prefix(suffix)).any(korean::is_ending)
    })
}
