//! What the words on both sides of a space say of whether a sentence ends there.

use super::korean;

const STOPS: [char; 4] = ['.', ',', '?', '!'];
const CLOSERS: [char; 9] = ['"', '\'', '”', '’', '」', '』', ')', ']', '*'];
const SPOKEN_ENDINGS: [&str; 16] = [
    "니다", "어요", "아요", "해요", "예요", "에요", "네요", "세요", "라요", "워요", "려요", "져요", "봐요", "돼요",
    "게요", "죠",
];
/// These are also parts of longer forms, so they count only at the end of a line.
const WRITTEN_ENDINGS: [&str; 14] =
    ["했다", "였다", "었다", "았다", "있다", "없다", "한다", "된다", "이다", "있음", "없음", "했음", "함", "됨"];
/// Particles and connectives that few nouns end in.
const GOES_ON: [&str; 22] = [
    "은", "는", "을", "를", "에", "에서", "에게", "으로", "와", "하고", "했고", "이고", "지만", "는데", "으며", "하며",
    "하여", "해서", "면서", "하면", "으나", "및",
];
/// These begin a negation, or the rest of a clause.
const COMPLETIONS: [&str; 11] = ["않", "없", "못", "아니", "아닙", "아님", "고는", "라고", "라곤", "거나", "기보다"];
const ENGLISH_GOES_ON: [&str; 7] = ["not", "no", "never", "cannot", "without", "and", "or"];
const QUOTING: [&str; 7] = ["라는", "라며", "이라고", "이라는", "고", "며", "는"];
const ABBREVIATIONS: [&str; 14] =
    ["Mr", "Mrs", "Ms", "Dr", "Prof", "Inc", "Ltd", "Co", "Corp", "St", "Sr", "Jr", "No", "vs"];
const MONTHS: [&str; 12] = ["Jan", "Feb", "Mar", "Apr", "Jun", "Jul", "Aug", "Sep", "Sept", "Oct", "Nov", "Dec"];

fn ends_with_any(word: &str, endings: &[&str]) -> bool {
    endings.iter().any(|ending| word.ends_with(ending))
}

/// `next` is empty at the end of the text.
pub fn ends_a_sentence(word: &str, next: &str, ends_a_line: bool) -> bool {
    let is_quoted = word.ends_with(CLOSERS) && !ends_a_line;
    let word = word.trim_end_matches(CLOSERS);
    if completes_the_last(next) || word.ends_with("..") {
        return false;
    }
    let Some(stem) = word.strip_suffix('.') else {
        let has_ending = ends_with_any(word, &SPOKEN_ENDINGS) || (ends_a_line && ends_with_any(word, &WRITTEN_ENDINGS));
        let has_ending = has_ending && !is_quoted;
        return word.ends_with(['?', '!', '。', '？', '！']) || (has_ending && !is_the_rest_of_a_word(next));
    };
    if stem.is_empty() || stem.ends_with(korean::is_syllable) {
        // Whisper puts a full stop at a pause, too.
        return !goes_on(stem) && (stem.ends_with(['다', '요']) || !korean::is_verb_ending(next));
    }
    // Dates are written `2019. 3. 1.`
    if !stem.contains(char::is_alphabetic) {
        return next.is_empty() || next.starts_with(char::is_uppercase);
    }
    let stem = stem.trim_start_matches('(');
    let is_initials = stem.split('.').all(|part| part.len() <= 2) && (stem.len() == 1 || stem.contains('.'));
    let is_abbreviation = is_initials || ABBREVIATIONS.contains(&stem) || MONTHS.contains(&stem);
    next.is_empty() || !(is_abbreviation || next.starts_with(char::is_lowercase))
}

/// Whether the sentence needs more words after this one.
pub fn goes_on(word: &str) -> bool {
    let is_english =
        ends_with_any(word, &["n't", "n’t"]) || ENGLISH_GOES_ON.iter().any(|one| one.eq_ignore_ascii_case(word));
    is_english || word.ends_with([',', '(']) || ends_with_any(word, &GOES_ON)
}

/// Whether the word belongs to what came before it, however that ended. `(주)` begins a company's name.
pub fn completes_the_last(word: &str) -> bool {
    let is_a_remark = word.starts_with('(') && !word.starts_with("(주)");
    let is_a_stop = !word.is_empty() && word.trim_matches(STOPS).is_empty();
    is_a_remark
        || is_a_stop
        || word == "안"
        || QUOTING.contains(&word)
        || COMPLETIONS.iter().any(|start| word.starts_with(start))
}

/// A PDF breaks a line of Korean between any two syllables. A lone `이` more often means "this".
pub fn is_the_rest_of_a_word(word: &str) -> bool {
    let stem = word.trim_end_matches(STOPS);
    !stem.is_empty() && stem != "이" && (korean::is_ending(stem) || korean::is_verb_ending(stem))
}
