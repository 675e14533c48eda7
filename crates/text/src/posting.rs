//! The part of a job posting that is about the job.
//!
//! A company's introduction, benefits and hiring steps are half of a posting, and match any eager cover letter.

use regex::Regex;
use std::sync::LazyLock;
use unicode_normalization::UnicodeNormalization;

const LONGEST_HEADING: usize = 30;

fn heading(words: &str) -> Regex {
    Regex::new(&format!(r"(?i)^[\W\d]*(?:{words})[^.]*$")).expect("the pattern is valid")
}

static JOB: LazyLock<Regex> = LazyLock::new(|| {
    heading(
        "(?:주요|담당)?업무|(?:지원|필수)?자격|필수|우대|기술스택|직무|포지션|모집(?:분야|부문)|이런(?:분|일|업무|경험)\
         |(?:key)?responsibilities|requirements|(?:minimum|preferred)?qualifications|whatyou|nicetohave|abouttherole",
    )
});
static BOILERPLATE: LazyLock<Regex> = LazyLock::new(|| {
    heading(
        "(?:회사|기업)소개|복리후생|복지|혜택|(?:전형|채용)(?:절차|과정|일정)|근무(?:조건|환경)|(?:지원|접수)(?:방법|기간)\
         |제출서류|유의사항|기타|인재상|aboutus|aboutthecompany|benefits|perks|(?:hiring|interview)process|howtoapply",
    )
});

/// A text that has no heading for duties or requirements is no posting, and stays whole.
pub fn without_boilerplate(text: &str) -> String {
    let mut kept = String::new();
    let mut is_a_posting = false;
    let mut is_boilerplate = false;
    for line in text.split_inclusive('\n') {
        // A heading may have its content after a colon. A list's item is none.
        let label: String = line.split(':').next().unwrap_or(line).nfc().filter(|c| !c.is_whitespace()).collect();
        if label.chars().count() <= LONGEST_HEADING && !label.starts_with(['-', '•', '·', 'ㆍ']) {
            let is_job = JOB.is_match(&label);
            is_a_posting |= is_job;
            is_boilerplate = !is_job && (is_boilerplate || BOILERPLATE.is_match(&label));
        }
        if !is_boilerplate {
            kept += line;
        }
    }
    if is_a_posting { kept } else { text.into() }
}

#[cfg(test)]
mod tests {
    use super::without_boilerplate;

    #[test]
    fn only_a_posting_loses_its_introduction_benefits_and_steps() {
        let job = "■ 주요 업무\n- 복리후생 제도 운영\n우대: 노무사\n";
        let posting =
            format!("인사 담당\n[회사 소개]\n함께 성장합니다.\n\n{job}## Benefits\n- 업무 도서\n4. 전형 절차: 면접");
        assert_eq!(without_boilerplate(&posting), format!("인사 담당\n{job}"));
        let answer = "복리후생 제도\n업무를 맡았습니다.";
        assert_eq!(without_boilerplate(answer), answer);
    }
}
