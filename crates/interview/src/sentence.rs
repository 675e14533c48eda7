//! What a transcript's last words say of whether the speaker has finished.

/// Korean sentences end in these. `니까` does only after a ㅂ, as in `합니까`, since `하니까` means "because". `ㄹ까` is as
/// often followed by more, as in `않을까 걱정했다`, so it needs Whisper's question mark.
const ENDINGS: [&str; 5] = ["다", "요", "죠", "시오", "쇼"];
/// Connectives and particles that end as a sentence does, such as a polite `요` in mid-sentence.
const GOES_ON: [&str; 14] =
    ["보다", "마다", "고요", "구요", "서요", "면요", "데요", "만요", "는요", "은요", "를요", "을요", "도요", "니까요"];
/// Whisper takes the rising tone of a phrase that goes on for a question's.
const PARTICLES: [char; 10] = ['은', '는', '을', '를', '의', '에', '도', '로', '고', '면'];
/// Nouns and adverbs that do.
const NOUNS: [&str; 19] = [
    "다",
    "요",
    "쇼",
    "바다",
    "캐나다",
    "죄다",
    "최다",
    "과다",
    "람다",
    "아젠다",
    "하다",
    "필요",
    "중요",
    "주요",
    "수요",
    "소요",
    "개요",
    "강요",
    "동요",
];
/// Whisper often puts a full stop where the audio ends, even after one of these.
const ENGLISH_GOES_ON: [&str; 16] =
    ["um", "uh", "er", "erm", "hmm", "and", "but", "or", "so", "because", "the", "a", "an", "of", "my", "if"];
const YES_OR_NO: [&str; 6] = ["네", "예", "넵", "네네", "예예", "아뇨"];
/// A word of only these syllables, or one of these words, shows that someone listens.
const LISTENING_SYLLABLES: &str = "네내넵예에응음으어엄아오흠";
const LISTENING_WORDS: [&str; 14] =
    ["mm", "mmm", "hm", "hmm", "mhm", "uh", "um", "huh", "ah", "oh", "yeah", "yes", "ok", "okay"];

fn words(text: &str) -> impl DoubleEndedIterator<Item = String> {
    text.split(|c: char| !c.is_alphanumeric() && c != '\'').filter(|word| !word.is_empty()).map(str::to_lowercase)
}

fn is_hangul(c: char) -> bool {
    ('가'..='힣').contains(&c)
}

pub fn is_finished(text: &str) -> bool {
    let Some(last) = words(text).next_back() else { return false };
    let text = text.trim_end_matches(|c: char| c.is_whitespace() || "\"'”’」』)".contains(c));
    if text.ends_with("...") || text.ends_with('…') {
        return false;
    }
    if !last.ends_with(is_hangul) {
        return text.ends_with(['.', '?', '!', '。', '？', '！', '؟', '।'])
            && !ENGLISH_GOES_ON.contains(&last.as_str());
    }
    if is_backchannel(&last) {
        return YES_OR_NO.contains(&last.as_str());
    }
    if GOES_ON.iter().any(|ending| last.ends_with(ending)) || NOUNS.contains(&last.as_str()) {
        return false;
    }
    let ends_in_bieup = |c: char| is_hangul(c) && (c as u32 - '가' as u32) % 28 == 17;
    YES_OR_NO.contains(&last.as_str())
        || (text.ends_with('?') && !last.ends_with(PARTICLES))
        || ENDINGS.iter().any(|ending| last.ends_with(ending))
        || last.strip_suffix("니까").is_some_and(|stem| stem.ends_with(ends_in_bieup))
}

/// Whether the text is only "네", "음" or the like.
pub fn is_backchannel(text: &str) -> bool {
    words(text)
        .all(|word| word.chars().all(|c| LISTENING_SYLLABLES.contains(c)) || LISTENING_WORDS.contains(&word.as_str()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_korean_sentence_ends_by_its_ending_whatever_whisper_punctuates() {
        for text in [
            "3년 일했습니다",
            "제가 했어요.",
            "그렇죠",
            "맞습니까",
            "어디 있을까?",
            "“하십시오.”",
            "네.",
            "아, 네",
            "아니요",
            "그게 뭐지?",
        ] {
            assert!(is_finished(text), "{text}");
        }
        for text in [
            "저는 3년 동안.",
            "그 사람은?",
            "바빴으니까.",
            "늦지 않을까",
            "그것보다",
            "저는요.",
            "했고요",
            "그게 중요",
            "했습니다. 음",
            "했습니다...",
            "",
        ] {
            assert!(!is_finished(text), "{text}");
        }
    }

    #[test]
    fn other_languages_end_by_their_punctuation() {
        assert!(["I led the team.", "Why not?", "そうです。", "Ja!"].into_iter().all(is_finished));
        assert!(
            !["I led the", "I led it and.", "Well, um.", "I think...", "そうですが、"].into_iter().any(is_finished)
        );
    }

    #[test]
    fn only_listening_sounds_are_a_backchannel() {
        assert!(["네.", "음...", "아, 네네", "Mm-hmm.", "Okay."].into_iter().all(is_backchannel));
        assert!(!["아니요", "네, 그리고", "잠깐만요", "No.", "3"].into_iter().any(is_backchannel));
    }
}
