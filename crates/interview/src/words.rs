//! What the open part has said, as far as that decides when it ends.

use crate::{audio::samples, hearing::Hearing, sentence, tail::Transcription};
use vivad_roles::{Segment, Word};
use vivad_runtime::Urgency;
use vivad_scheduler::policy::Need;

/// A last word with a probability under this is not trusted to end a sentence.
const SURE_ENDING: f32 = 0.5;

#[derive(Clone, Copy)]
pub struct Words {
    /// From the start of the first to the end of the last, in samples.
    pub start: usize,
    pub end: usize,
    /// The start of the first that is no backchannel, where there is one.
    pub start_in_earnest: usize,
    pub letters: usize,
    pub is_finished: bool,
    pub is_backchannel: bool,
}

impl Words {
    fn of(segment: &Segment) -> Self {
        let end_s = segment.intervals_s.last().map_or(segment.time_s.end, |last| last.end);
        let is_backchannel = sentence::is_backchannel(&segment.text);
        let is_likely = segment.words.last().is_none_or(|last| last.probability >= SURE_ENDING);
        let is_sure = is_backchannel || (is_likely && !segment.has_unheard_ending);
        let start_of =
            |word: Option<&Word>| samples(word.map_or(segment.time_s.start, |word| word.time_s.start).into());
        Self {
            start: start_of(segment.words.first()),
            start_in_earnest: start_of(segment.words.iter().find(|word| !sentence::is_backchannel(&word.text))),
            end: samples(end_s.into()),
            letters: segment.text.chars().filter(|c| c.is_alphanumeric()).count(),
            is_finished: is_sure && sentence::is_finished(&segment.text),
            is_backchannel,
        }
    }

    /// Stands for words whose text is not known.
    fn unknown(at: usize) -> Self {
        Self { start: at, start_in_earnest: at, end: at, letters: 0, is_finished: false, is_backchannel: false }
    }

    fn and(self, other: Self) -> Self {
        let first_in_earnest =
            std::cmp::min_by_key(self, other, |words| (words.is_backchannel, words.start_in_earnest));
        Self {
            start: self.start.min(other.start),
            start_in_earnest: first_in_earnest.start_in_earnest,
            letters: self.letters + other.letters,
            is_backchannel: self.is_backchannel && other.is_backchannel,
            ..if other.end >= self.end { other } else { self }
        }
    }
}

/// Reads the open part's transcriptions.
#[derive(Default)]
pub struct WordReader {
    settled: Option<Words>,
    unread: Vec<Transcription>,
}

impl WordReader {
    /// Takes note of the segments that are about to be handed on.
    pub fn note_settled(&mut self, hearing: &Hearing) {
        self.unread.extend(own_settled(hearing));
    }

    /// Waits for the text of all the part's speech.
    pub async fn read(&mut self, hearing: &mut Hearing) -> Option<Words> {
        let tails = hearing.transcribe_tails();
        self.settled = add(self.settled, std::mem::take(&mut self.unread), hearing).await;
        add(self.settled, own_settled(hearing).chain(tails).collect(), hearing).await
    }
}

fn own_settled(hearing: &Hearing) -> impl Iterator<Item = Transcription> {
    hearing.settled.iter().filter(|settled| !settled.is_background).map(|settled| settled.transcription.clone())
}

/// Where the model fails, the sound counts as words, so that the answer ends and the reporter meets the failure.
async fn add(mut words: Option<Words>, transcriptions: Vec<Transcription>, hearing: &mut Hearing) -> Option<Words> {
    for transcription in transcriptions {
        let urgency = Urgency::new(Need::Segment.priority(hearing.awaited_stage()));
        let more = match async { hearing.language.apply(transcription.await?, urgency).await }.await {
            Ok(heard) => heard.segments.iter().map(Words::of).collect(),
            Err(_) => vec![Words::unknown(hearing.position())],
        };
        words = words.into_iter().chain(more).reduce(Words::and);
    }
    words
}
