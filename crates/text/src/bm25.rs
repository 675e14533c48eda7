//! BM25 with no dictionary. Korean is read as pairs of syllables, so that a word matches whatever particle follows it.

use crate::source::{korean, normalize};
use regex::Regex;
use std::{
    collections::{BTreeMap, HashMap},
    sync::LazyLock,
};
use unicode_normalization::UnicodeNormalization;

const K1: f32 = 1.2;
const B: f32 = 0.75;
/// A word of letters counts by this many of its first, so that `payments` matches `payment`.
const STEM_LETTERS: usize = 6;
/// Among a few texts, or texts in another language, these would pass for rare words.
const STOP_WORDS: [&str; 15] =
    ["a", "an", "and", "as", "at", "for", "i", "in", "is", "my", "of", "on", "the", "to", "with"];
/// This many rare terms, which are about two Korean words, are no chance match.
const SURE_TERMS: f32 = 5.0;
/// A Korean word gives about three terms, and a Latin one only one.
const WORD_WEIGHT: f32 = 2.5;
/// A particle, an ending, and a longer stem's first syllable are common, which a few texts are too few to show.
const COMMON_WEIGHT: f32 = 0.3;

/// A run of a script that is read in pairs, a word of another script, or a number.
static RUN: LazyLock<Regex> = LazyLock::new(|| {
    let paired = r"\p{Hangul}\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}";
    let letter = format!(r"[\p{{L}}\p{{M}}--[{paired}]]");
    Regex::new(&format!(r"([{paired}--ᆞ]+)|({letter}+)[0-9]*(?:\+\+|#)?|\d+")).expect("the pattern is valid")
});

/// Where a term comes from.
enum Part<'a> {
    /// Syllables of this word, up to this byte.
    Syllables(&'a str, usize),
    Word,
    Number,
}

impl Part<'_> {
    fn weight(&self) -> f32 {
        match *self {
            Self::Syllables(word, end) => {
                let stem = korean::stem_lengths(word).min().unwrap_or(word.len());
                let is_a_first_syllable = word[..end].chars().nth(1).is_none();
                if end > stem || (is_a_first_syllable && end < stem) { COMMON_WEIGHT } else { 1.0 }
            }
            Self::Word => WORD_WEIGHT,
            Self::Number => 1.0,
        }
    }
}

fn for_each_term(text: &str, mut take: impl FnMut(&str, Part)) {
    // A PDF may have wrapped a Korean word.
    for (line, next) in text.lines().zip(text.lines().skip(1)) {
        let pair: String = line.nfc().last().into_iter().chain(next.nfc().next()).collect();
        if pair.chars().filter(|&c| korean::is_syllable(c)).count() == 2 {
            take(&pair, Part::Syllables(&pair, pair.len()));
        }
    }
    let text = normalize(text).0.nfkc().collect::<String>().to_lowercase();
    for found in RUN.captures_iter(&text) {
        let run = &found[0];
        if found.get(1).is_some() {
            let offsets: Vec<_> = run.char_indices().map(|(at, _)| at).chain([run.len()]).collect();
            // The first syllable stands for a stem of one, as in `팀을` and `팀이`.
            take(&run[..offsets[1]], Part::Syllables(run, offsets[1]));
            offsets.windows(3).for_each(|pair| take(&run[pair[0]..pair[2]], Part::Syllables(run, pair[2])));
        } else if STOP_WORDS.contains(&run) {
            continue;
        } else if let Some(letters) = found.get(2).map(|letters| letters.as_str()) {
            if letters.len() < run.len() {
                take(run, Part::Word);
            }
            // `Java17` is Java, but `C++` is not C.
            if letters.len() == run.len() || letters.len() > 2 {
                let singular = letters.strip_suffix('s').filter(|rest| rest.len() > 2).unwrap_or(letters);
                take(
                    &singular[..singular.char_indices().nth(STEM_LETTERS).map_or(singular.len(), |(at, _)| at)],
                    Part::Word,
                );
            }
        } else {
            take(run, Part::Number);
        }
    }
}

/// A query's distinct terms.
#[derive(Default)]
pub struct Query {
    numbers: HashMap<String, usize>,
    weights: Vec<f32>,
}

/// How often a text has each of a query's terms.
#[derive(Default)]
pub struct Matches {
    counts: BTreeMap<usize, u32>,
    /// All its terms.
    length: usize,
}

impl Matches {
    pub fn add(&mut self, other: &Self) {
        self.length += other.length;
        for (&term, count) in &other.counts {
            *self.counts.entry(term).or_default() += count;
        }
    }
}

impl Query {
    pub fn new(text: &str) -> Self {
        let mut query = Self::default();
        for_each_term(text, |term, part| {
            let number = *query.numbers.entry(term.to_owned()).or_insert(query.weights.len());
            query.weights.resize(query.numbers.len(), 0.0);
            query.weights[number] = query.weights[number].max(part.weight());
        });
        query
    }

    pub fn find_in(&self, text: &str) -> Matches {
        let mut matches = Matches::default();
        for_each_term(text, |term, _| {
            matches.length += 1;
            if let Some(&number) = self.numbers.get(term) {
                *matches.counts.entry(number).or_default() += 1;
            }
        });
        matches
    }

    /// A score from 0 to 1 for each text. The best one's is 1 only if it has about the whole query or many of its rare
    /// terms, so that a chance match among texts with little in common counts for little.
    pub fn scores(&self, texts: &[Matches]) -> Vec<f32> {
        let count = texts.len() as f32;
        let mut holders = vec![0.0f32; self.weights.len()];
        for &term in texts.iter().flat_map(|text| text.counts.keys()) {
            holders[term] += 1.0;
        }
        let idf = |holders: f32| ((count + 1.0) / (holders.max(1.0) + 0.5)).ln();
        let worth: Vec<_> = holders.iter().zip(&self.weights).map(|(&holders, weight)| weight * idf(holders)).collect();
        let mean_length = texts.iter().map(|text| text.length as f32).sum::<f32>() / count;
        let score = |text: &Matches| {
            let damping = K1 * (1.0 - B + B * text.length as f32 / mean_length);
            let terms = text.counts.iter().map(|(&term, &count)| (worth[term], count as f32));
            terms.fold(0.0, |sum, (worth, count)| sum + worth * count * (K1 + 1.0) / (count + damping))
        };
        let scores: Vec<_> = texts.iter().map(score).collect();
        let best = scores.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
        let scale = best.max(worth.iter().sum::<f32>().min(SURE_TERMS * idf(1.0)));
        scores.into_iter().map(|score| score / scale).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_matches_under_any_particle_case_or_normal_form() {
        let mut terms = Vec::new();
        for_each_term(
            &"팀을ㆍ결\u{200b}제가 Payments, Ｃ++ EC2 APIs Java17 3년".nfd().collect::<String>(),
            |term, _| terms.push(term.to_owned()),
        );
        assert_eq!(
            terms,
            ["팀", "팀을", "결", "결제", "제가", "paymen", "c++", "ec2", "api", "java17", "java", "3", "년"]
        );
    }

    #[test]
    fn a_rare_term_counts_for_more_and_a_chance_match_for_little() {
        let scores = |query, texts: &[&str]| {
            let query = Query::new(query);
            query.scores(&texts.iter().map(|text| query.find_in(text)).collect::<Vec<_>>())
        };
        let found = scores("kafka java", &["java go", "kafka go", "java c", "", "kafka java", "java"]);
        assert!(
            (found[4] - 2.2 / 2.5).abs() < 1e-6 && found[4] > found[1] && found[1] > found[0] && found[3] == 0.0,
            "{found:?}"
        );
        assert!(scores("1 2 3 4 5 6 7 8 9 10 11 12", &["1 x", "y z"])[0] < 0.21);
        let found = scores("정산을 담당했습니다", &["정\n산 배치", "청소했습니다", "서버 운영"]);
        assert!(found[0] > found[1] && found[1] > 0.0, "{found:?}");
        assert_eq!(scores("a?", &["", "A"]), [0.0; 2]);
    }
}
