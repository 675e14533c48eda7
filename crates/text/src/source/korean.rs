//! Where a Korean word's stem ends, and its particles and endings begin.
//!
//! A particle must agree with the sound before it, which tells `회사가` from `전문가`. Words that pass that test and
//! still are whole, such as `만족도`, are listed in `whole_words.txt`.

use regex::Regex;
use std::{collections::HashSet, sync::LazyLock};

/// Particles that others may follow, and those that come last.
const INNER_PARTICLES: &str = "에서|에게서?|한테서?|께서?|에|으?로[서써]?|과|와|이?랑|하고|보다|처럼|만큼|대로|마다|밖에|뿐만?\
                               |부터|까지|조차|마저|만|이?나|이?든지?|이?라도|이서";
const LAST_PARTICLES: &str = "은|는|도|의|이|가|을|를|요";
/// Forms of 이다.
const COPULA: &str = "입니[다까]만?|이[다며고자면란기]|이지만|이어서|이므로|이기[도에]|이(?:라|었).+|였.+|인[데지]?|임[을에이]?\
                      |이에요|예요|라[고는서]";
/// Forms of 하다, 되다 and 시키다, which make a verb of a noun.
const LIGHT_VERB: &str = "(?:했|됐|하였|되었|시켰|받았|합니|됩니|시킵니|해왔|해봤|해보|하겠|하려|하면|되면|한다|된다).*\
                          |(?:하|되|시키)(?:다|고|고자|며|여|여서|어|어서|어야|는|는데|던|기.?.?|지|지만|게|도록|거나|므로|니)\
                          |해[서야요온본]?|돼[서야요]?|시켜서?|[한할된될]|[함됨][을에]?|[함됨]으로써?|시[킨킴킬]";
/// These follow a length of time, as in `3년간`.
const DURATION_SUFFIX: &str = "간|째|동안";
/// A skill's name is often written together with one of these, as in `Java개발자`.
const AFTER_A_SKILL: [&str; 9] = ["개발", "기반", "환경", "서버", "활용", "사용", "경험", "운영", "엔지니어"];
/// Words of two syllables that end many compounds.
const COMPOUND_HEADS: [&str; 10] = ["회의", "협의", "강의", "한도", "제도", "속도", "결과", "효과", "학과", "프로"];
const LONGEST_ENDING: usize = 12;
const LONGEST_WHOLE_WORD: usize = 8;

fn whole(pattern: &str) -> Regex {
    Regex::new(&format!("^(?:{pattern})$")).expect("the pattern is valid")
}

fn particles() -> String {
    format!("들?(?:{INNER_PARTICLES}){{0,3}}(?:{LAST_PARTICLES}|{COPULA})?")
}

static PARTICLES: LazyLock<Regex> = LazyLock::new(|| whole(&particles()));
static VERB_ENDING: LazyLock<Regex> = LazyLock::new(|| whole(LIGHT_VERB));
static DURATION_ENDING: LazyLock<Regex> = LazyLock::new(|| whole(&format!("(?:{DURATION_SUFFIX}){}", particles())));
static WHOLE_WORDS: LazyLock<HashSet<&str>> = LazyLock::new(|| {
    include_str!("whole_words.txt")
        .lines()
        .filter(|line| !line.starts_with('#'))
        .flat_map(|line| line.split(' '))
        .collect()
});

pub fn is_syllable(c: char) -> bool {
    ('가'..='힣').contains(&c)
}

/// Whether the text is nothing but particles and endings. An empty text counts too.
pub fn is_ending(text: &str) -> bool {
    PARTICLES.is_match(text)
}

/// Whether the text is a form of 하다, 되다 or 시키다, with or without the particle in `하지는`.
pub fn is_verb_ending(text: &str) -> bool {
    VERB_ENDING.is_match(text) || text.strip_suffix(['는', '도']).is_some_and(|form| VERB_ENDING.is_match(form))
}

/// The byte length of each prefix of the word that only particles and endings follow.
pub fn stem_lengths(word: &str) -> impl Iterator<Item = usize> {
    let syllables = word.char_indices().rev().take(LONGEST_ENDING).take_while(|&(at, c)| at > 0 && is_syllable(c));
    syllables.map(|(at, _)| at).filter(|&at| may_follow(&word[..at], &word[at..]) && !cuts_a_whole_word(word, at))
}

fn may_follow(stem: &str, ending: &str) -> bool {
    if DURATION_ENDING.is_match(ending) {
        let amount = stem.trim_end_matches(['년', '월', '개', '주', '일', '달']);
        return amount.len() < stem.len() && amount.ends_with(char::is_numeric);
    }
    if stem.ends_with(|c: char| c.is_ascii_alphabetic()) && AFTER_A_SKILL.iter().any(|noun| ending.starts_with(noun)) {
        return true;
    }
    // After a bare numeral these are counters, as in `2인` and `3도`.
    if !stem.contains(char::is_alphabetic) {
        return is_ending(ending) && !ending.starts_with(['도', '인', '과', '가', '만', '임', '들']);
    }
    (is_ending(ending) && agrees(stem, ending)) || (stem.chars().nth(1).is_some() && VERB_ENDING.is_match(ending))
}

/// Many particles have one form after a consonant and another after a vowel. A foreign word's sound is not known.
fn agrees(stem: &str, ending: &str) -> bool {
    const FINALS: u32 = 28;
    const RIEUL: u32 = 8;
    let Some(last) = stem.chars().next_back().filter(|&c| is_syllable(c)) else { return true };
    let final_consonant = (u32::from(last) - u32::from('가')) % FINALS;
    match ending.chars().next() {
        Some('가' | '는' | '를' | '와' | '나' | '랑' | '였' | '예' | '라' | '든') => final_consonant == 0,
        Some('은' | '을' | '과' | '으') => final_consonant != 0,
        Some('이') if ["이", "이나", "이랑"].contains(&ending) => final_consonant != 0,
        Some('로') => [0, RIEUL].contains(&final_consonant),
        _ => true,
    }
}

/// Whether a listed word lies across the cut, and only particles follow that word.
fn cuts_a_whole_word(word: &str, cut: usize) -> bool {
    let ends = word[cut..].char_indices().take(3).map(|(at, c)| cut + at + c.len_utf8());
    ends.filter(|&end| is_ending(&word[end..]) || VERB_ENDING.is_match(&word[end..])).any(|end| {
        let starts = word[..cut].char_indices().rev().take(LONGEST_WHOLE_WORD).map(|(start, _)| start);
        starts
            .filter(|&start| start == 0 || is_compound(&word[..start], &word[start..end]))
            .any(|start| WHOLE_WORDS.contains(&word[start..end]))
    })
}

/// Whether the two parts are long enough to be a compound. Shorter ones match by chance, as `성과` does in `안정성과`, and
/// `스트로` in `테스트로`.
fn is_compound(first: &str, last: &str) -> bool {
    first.chars().take(2).count() == 2 && (last.chars().count() >= 3 || COMPOUND_HEADS.contains(&last))
}
