//! The quotes and numbers that a source text offers to bound values, and where each stands in it.

mod boundaries;
mod endings;
mod index;
pub(crate) mod korean;
mod numerals;
mod plain;
pub(crate) mod sentences;

pub use index::{Bounds, Index, Prefix};
pub(crate) use plain::normalize;

use crate::{Result, Span, SurrogatePairs, Vocabulary};
use boundaries::Boundary;
use numerals::Numeral;
use sentences::{Sentence, Shape};
use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

/// What a quote is made of.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub enum QuoteUnit {
    Word,
    Sentence,
}

/// A source text. The ranges that its methods take and return count code points of the text as it was sent.
pub struct Source {
    /// The text as [`normalize`] gives it.
    text: String,
    /// For each byte of `text` and for its end, the code point of the original that it comes from.
    origins: Vec<u32>,
    /// The text's numerals, in order of position.
    numerals: Vec<Numeral>,
    sentences: Vec<Sentence>,
    pairs: SurrogatePairs,
    /// Bytes that the model has no token for, so that no quote can hold them.
    unspellable: Vec<u8>,
    /// One for each [`QuoteUnit`].
    indexes: [OnceLock<Arc<Index>>; 2],
    tokens: OnceLock<Vec<u32>>,
    /// Whether the source's text is not known yet, as when a reply is validated before its answer ends.
    pub is_pending: bool,
}

impl Source {
    pub fn new(original: &str, unspellable: &[u8]) -> Self {
        let (text, origins) = normalize(original);
        let numerals = numerals::find(&text);
        let unspellable = unspellable.into();
        Self {
            sentences: sentences::find(original, &text, &origins, true),
            pairs: SurrogatePairs::of(original),
            text,
            origins,
            numerals,
            unspellable,
            indexes: Default::default(),
            tokens: OnceLock::new(),
            is_pending: false,
        }
    }

    pub fn pending() -> Self {
        Self { is_pending: true, ..Self::new("", &[]) }
    }

    /// The suffix array, which is built when the first quote is bound to the source.
    pub fn index(&self, unit: QuoteUnit) -> &Arc<Index> {
        self.indexes[unit as usize].get_or_init(|| {
            let boundaries = match unit {
                QuoteUnit::Word => boundaries::find(&self.text, &self.numerals),
                QuoteUnit::Sentence => self.sentence_boundaries(),
            };
            Arc::new(Index::new(&self.text, &self.origins, &boundaries, &self.unspellable))
        })
    }

    fn sentence_boundaries(&self) -> Vec<Boundary> {
        let mut boundaries = vec![Boundary::default(); self.text.len() + 1];
        let is_heading = |index: usize| self.sentences.get(index).map(|one| one.shape(&self.text) == Shape::Heading);
        for (index, sentence) in self.sentences.iter().enumerate() {
            // A heading is no evidence. Several such lines in a row are a list.
            let is_lone = is_heading(index + 1) == Some(false) && is_heading(index.wrapping_sub(1)) != Some(true);
            let is_numbered = self.text[sentence.start..].starts_with(char::is_numeric);
            if is_numbered || !(is_lone && is_heading(index) == Some(true)) {
                boundaries[sentence.bytes.start].may_start = true;
                boundaries[sentence.bytes.end].may_end = true;
            }
        }
        boundaries
    }

    /// The range, and the whole sentences that it lies in.
    pub fn spans(&self, range: Range<usize>) -> [Span; 2] {
        let point = |byte: usize| self.origins[byte] as usize;
        let first = self.sentences.partition_point(|sentence| point(sentence.bytes.end) <= range.start);
        let mut whole = range.clone();
        for sentence in self.sentences[first..].iter().take_while(|sentence| point(sentence.bytes.start) < range.end) {
            whole = whole.start.min(point(sentence.bytes.start))..whole.end.max(point(sentence.bytes.end));
        }
        [range, whole].map(|points| self.pairs.span(points))
    }

    /// The tokens of the whole source as a JSON string would quote it, from which draft tokens are taken.
    pub fn tokens(&self, vocabulary: &Vocabulary) -> Result<&[u32]> {
        if let Some(tokens) = self.tokens.get() {
            return Ok(tokens);
        }
        let tokens = vocabulary.encode(&serde_json::Value::from(self.text.replace('\n', " ")).to_string())?;
        Ok(self.tokens.get_or_init(|| tokens))
    }

    pub fn numbers(&self) -> impl Iterator<Item = f64> {
        self.numerals.iter().map(|numeral| numeral.value)
    }

    /// The first place where the quote may stand.
    pub fn find_quote(&self, quote: &str, unit: QuoteUnit) -> Option<Range<usize>> {
        self.index(unit).find(&normalize(quote.trim()).0.replace('\n', " "))
    }

    /// The first place of the number within `range`, as a count of `unit`.
    pub fn find_number(&self, number: f64, unit: u64, range: &Range<usize>) -> Option<Range<usize>> {
        let equal = self.numerals.iter().filter(|numeral| numeral.value / unit as f64 == number);
        equal
            .map(|numeral| self.origins[numeral.bytes.start] as usize..self.origins[numeral.bytes.end] as usize)
            .find(|place| range.start <= place.start && place.end <= range.end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use unicode_normalization::UnicodeNormalization;

    fn numbers(text: &str) -> Vec<f64> {
        Source::new(text, &[]).numbers().collect()
    }

    #[track_caller]
    fn check_quotes(text: &str, offered: &[&str], withheld: &[&str]) {
        let source = Source::new(text, &[]);
        offered
            .iter()
            .for_each(|quote| assert!(source.find_quote(quote, QuoteUnit::Word).is_some(), "{quote} is not offered"));
        withheld
            .iter()
            .for_each(|quote| assert!(source.find_quote(quote, QuoteUnit::Word).is_none(), "{quote} is offered"));
    }

    #[test]
    fn only_whole_numerals_are_offered() {
        assert_eq!(numbers("2015년 3월, 1,200명"), [2015.0, 3.0, 1200.0]);
        assert_eq!(numbers("학점 3.85/4.5, 2015.03.01 입사."), [3.85, 4.5, 2015.0, 3.0, 1.0]);
        assert_eq!(numbers("2019.03 ~ 현재, 2000.5점"), [2019.0, 3.0, 2000.5]);
        assert_eq!(numbers("2015-2018, 성장률 -5%"), [2015.0, 2018.0, 5.0, -5.0]);
        assert_eq!(numbers("３년, １，２００명, 1234567890123456"), [3.0, 1200.0]);
        assert_eq!(Source::new("총1,200명", &[]).find_number(1200.0, 1, &(0..9)), Some(1..6));
    }

    #[test]
    fn digits_in_a_name_are_no_numeral() {
        assert_eq!(numbers("AWS S3, EC2, B2B, GPT-4, Qwen3-8B, v2.1.0, x86_64, H100을"), [0.0; 0]);
        assert_eq!(numbers("TOEIC900점, USD3000, 10GB, Python 3년, 3-5년"), [900.0, 3000.0, 10.0, 3.0, 3.0, 5.0]);
        assert_eq!(numbers("AWS S3 위에, EC2위에서, Vue3 위의, GPT-4급, A100급, Python3 년도별"), [0.0; 0]);
        assert_eq!(numbers("HSK6급, Kaggle1위, Java-3년"), [6.0, 1.0, 3.0]);
    }

    #[test]
    fn a_point_or_hyphen_in_a_name_ends_no_quote() {
        check_quotes(
            "Node.js와 GPT-4를 Objective-C, T-SQL, ASP.NET으로 Qwen2.5-7B",
            &["Node.js", "GPT-4", "GPT-4를", "Objective-C", "T-SQL", "ASP.NET", "Qwen2.5-7B"],
            &["Node", "js", "GPT", "4", "Objective", "C", "SQL", "NET", "Qwen2.5", "7B"],
        );
        check_quotes(
            "Python-based, Java-Spring, Kotlin-3년, Sep.2019, done.Then",
            &["Python", "Java", "Spring", "Kotlin", "3년", "2019", "done", "Then"],
            &[],
        );
    }

    #[test]
    fn spoken_and_mixed_amounts_offer_their_values() {
        for (text, value) in [
            ("연봉 3천만 원", 3e7),
            ("3천만이 넘는", 3e7),
            ("1억 2천만 원을", 1.2e8),
            ("1만 5000명", 15e3),
            ("삼 년 동안", 3.0),
            ("삼년간", 3.0),
            ("만 삼 년입니다", 3.0),
            ("만 3년", 3.0),
            ("이천십구 년에", 2019.0),
            ("삼천 오백만 원", 3.5e7),
            ("연봉은 오천만", 5e7),
            ("세 명이서", 3.0),
            ("스물다섯 살", 25.0),
            ("열두 달", 12.0),
            ("십 퍼센트", 10.0),
            ("4.5만점", 4.5),
            ("제3조", 3.0),
            ("5 천안", 5.0),
            ("(만33세)", 33.0),
            ("희망연봉 1억 2천", 1.2e8),
            ("2천여만원", 2e7),
            ("금 오천만원정", 5e7),
            ("3조 2천억 원", 3.2e12),
        ] {
            assert_eq!(numbers(text), [value], "{text}");
            assert_eq!(numbers(&text.nfd().collect::<String>()), [value], "{text}");
        }
        assert_eq!(
            numbers("5,000~6,000만원, 4~5천만원, 3천 ~ 4천만 원, 5천만~1억"),
            [5e7, 6e7, 4e7, 5e7, 3e7, 4e7, 5e7, 1e8]
        );
        assert_eq!(numbers("4조3교대, 3조 2교대, 2019.3~'21.12"), [4.0, 3.0, 3.0, 2.0, 2019.0, 3.0, 21.0, 12.0]);
        assert_eq!(numbers("10만 3년, 매출 1억\n3명 관리"), [1e5, 3.0, 1e8, 3.0]);
        assert_eq!(
            numbers("이 회사의 사원, 백엔드, 이번 일, 이 점, 만점, 세대, 한 분야, 구조 개선, 일명, 천만에요"),
            [0.0; 0]
        );
    }

    #[test]
    fn only_the_stated_value_is_offered() {
        for (text, value) in [
            ("4,500만원", 4.5e7),
            ("1.1억", 1.1e8),
            ("3 만 원", 3e4),
            ("100만유저", 1e6),
            ("30여억 원", 3e9),
            ("MAU300만명", 3e6),
            ("10k", 1e4),
            ("DAU 2.5K명", 2500.0),
            ("$1.2M의 매출", 1.2e6),
            ("3 million users", 3e6),
            ("10km, ", 10.0),
            ("16MB", 16.0),
            ("2년 반 동안", 2.5),
            ("1년반을", 1.5),
            ("한 달 반", 1.5),
            ("반년간", 0.5),
            ("2년 반도체 설계", 2.0),
            ("석 달", 3.0),
            ("넉달간", 4.0),
        ] {
            assert_eq!(numbers(text), [value], "{text}");
            assert_eq!(numbers(&text.nfd().collect::<String>()), [value], "{text}");
        }
        assert_eq!(numbers("손익 -500만 원"), [5e6, -5e6]);
        assert_eq!(numbers("10~20k, 석사, 넉넉한 반면"), [1e4, 2e4]);
        assert_eq!(Source::new("연봉 4,500만원", &[]).find_number(4500.0, 10_000, &(0..99)), Some(3..9));
    }

    #[test]
    fn a_unit_in_brackets_or_at_the_end_of_a_range_counts() {
        for text in ["연봉 4,500(만원)", "연봉(만원) 4,500", "연봉 [만 원]: 4,500", "45,000 (천원)", "0.45(억원)"]
        {
            assert_eq!(numbers(text), [4.5e7], "{text}");
        }
        assert_eq!(numbers("(단위: 백만원) 2023 120, 매출(억원) 2024년"), [2023.0, 120.0, 2024.0]);
        assert_eq!(numbers("8천~1억, 8,000~1억 원, 5천에서 6천만원"), [8e7, 1e8, 8e7, 1e8, 5e7, 6e7]);
        assert_eq!(numbers("3에서 4억, 4,000부터 4,500만원까지, 0에서 10만"), [3e8, 4e8, 4e7, 4.5e7, 0.0, 1e5]);
    }

    #[test]
    fn words_bullets_and_hangul_fillers_are_spaces() {
        check_quotes("\u{f0b7}Java\u{f0a7}Python\u{3164}Go", &["Java", "Python", "Go", "Python Go"], &[]);
        assert_eq!(numbers("1억 \u{f0b7} 2천만 원"), [1e8, 2e7]);
    }

    #[test]
    fn a_wrapped_amount_is_one_and_a_blank_line_a_bullet_or_a_tab_parts_it() {
        for space in ["\n", "\r\n", "  ", "\u{3000}", " \n "] {
            assert_eq!(numbers(&format!("1억{space}2천만 원, 4,500{space}만원")), [1.2e8, 4.5e7], "{space:?}");
        }
        for parting in ["\n\n", "\r\n \r\n", "\n• ", "\t"] {
            assert_eq!(numbers(&format!("1억{parting}2천만 원")), [1e8, 2e7], "{parting:?}");
        }
    }

    #[test]
    fn unseen_characters_part_nothing() {
        for unseen in ["\u{200b}", "\u{ad}", "\u{ad}\n", "\u{feff}", "\u{2060}", "\u{200d}"] {
            let text = format!("불{unseen}합격, Java{unseen}Script, 1,{unseen}200명");
            check_quotes(&text, &["불합격", "JavaScript", "1,200명"], &["합격", "Java", "200명"]);
            assert_eq!(numbers(&text), [1200.0]);
        }
    }

    #[test]
    fn list_dots_circled_bullets_and_ligatures_leave_each_item_quotable() {
        let text = "JavaㆍPythonㆍGo ①삼성전자 ❷카카오에서 Air\u{fb02}ow";
        check_quotes(text, &["Java", "Python", "Go", "삼성전자", "카카오", "Airflow"], &["Air"]);
        assert_eq!(Source::new(text, &[]).find_quote("Airflow", QuoteUnit::Word), Some(28..34));
    }

    #[test]
    fn a_quote_is_whole_words_in_either_normal_form() {
        let source = Source::new(&"기술: Python,\r\n  러스트로 1,200명".nfd().collect::<String>(), &[]);
        assert_eq!(source.find_quote("Python", QuoteUnit::Word), Some(7..13));
        assert_eq!(source.find_quote("Python, 러스트", QuoteUnit::Word), Some(7..24));
        assert_eq!(
            ["Pyth", "스트", "200명", ""].map(|quote| source.find_quote(quote, QuoteUnit::Word)),
            [None, None, None, None]
        );
    }

    #[test]
    fn a_quote_may_end_before_particles_and_endings() {
        check_quotes(
            "삼성전자에서 Python과 PostgreSQL로 개발했습니다. 서울대학교에서부터는 개발자들과의 S3를 팀의 회사가 \
             3년간 리더였으며 전문가입니다 C++로 3천만을 안정성과 설계하여",
            &[
                "삼성전자",
                "Python",
                "Python과 PostgreSQL",
                "개발",
                "서울대학교",
                "서울대학교에서",
                "개발자",
                "S3",
                "팀",
            ],
            &["삼성", "전자", "Postgre", "S", "에서", "C", "3", "3천", "전문"],
        );
        check_quotes(
            "회사가 3년간 리더였으며 전문가입니다 C++로 3천만을 안정성과 설계하여",
            &["회사", "3년", "리더", "전문가", "C++", "3천만", "안정성", "설계"],
            &[],
        );
    }

    #[test]
    fn a_quote_by_the_sentence_is_whole_sentences_or_items_and_no_heading() {
        let source = Source::new("경력\n서버를 만들었습니다. Go는 모릅니다.\n- 배치 운영\n\nJava\nPython", &[]);
        let is_offered = |quote| source.find_quote(quote, QuoteUnit::Sentence).is_some();
        assert!(
            ["Go는 모릅니다.", "서버를 만들었습니다. Go는 모릅니다.", "배치 운영", "Java"].into_iter().all(is_offered)
        );
        assert!(!["경력", "Go", "서버를 만들었습니다. Go는", "- 배치 운영"].into_iter().any(is_offered));
    }

    #[test]
    fn a_quote_cuts_no_word_name_or_amount() {
        check_quotes(
            "불합격, 전문가는 투자가 성과를 회의에서 고객만족도 컴퓨터공학과를 디자인 평가 권한 개발자 2인 (주)카카오 Go(3년)에서",
            &["성과", "회의", "컴퓨터공학과", "카카오", "Go(3년)"],
            &["합격", "전문", "성", "회", "고객만족", "컴퓨터공학", "디자", "평", "권", "개발", "2", "에서"],
        );
        check_quotes(
            "향상시킴 Java개발자 SK하이닉스 주간회의 여신한도 코드복잡도 테스트로",
            &["향상", "Java", "테스트"],
            &["SK", "주간회", "여신한", "코드복잡"],
        );
        check_quotes("연봉 1억 2천만 원", &["1억 2천만", "1억 2천만 원"], &["1억", "연봉 1억", "2천만 원", "1억 2천"]);
    }
}
