//! When each channel spoke and paused, and how fast. These are measurements, and say nothing about why.

use super::{judge::syllables, segment::Segment};
use std::{collections::BTreeMap, ops::Range};
use vivad_media::{SHORTEST_PAUSE, seconds};

#[derive(Clone, Debug, Default)]
pub struct Speaker {
    pub channel: usize,
    pub speech_s: Vec<Range<f32>>,
    /// The pauses between the first speech and the last. Another channel's turn is no pause, and nor is lost audio.
    pub pauses_s: Vec<Range<f32>>,
    /// This and `words_per_minute` are per minute of speech, not counting pauses.
    pub syllables_per_minute: f32,
    pub words_per_minute: f32,
}

impl Speaker {
    /// One for each channel that has text. The segments are in order of time, and so are the losses.
    pub(super) fn of(segments: &[Segment], lost_s: &[Range<f32>]) -> Vec<Self> {
        let mut channels: BTreeMap<usize, Vec<&Segment>> = BTreeMap::new();
        for segment in segments {
            channels.entry(segment.channel).or_default().push(segment);
        }
        let mut speakers: Vec<_> = channels.into_iter().map(|(channel, own)| Self::new(channel, &own)).collect();
        let speech: Vec<_> = speakers.iter().map(|speaker| speaker.speech_s.clone()).collect();
        for speaker in &mut speakers {
            speaker.pauses_s.retain(|pause| {
                let is_a_turn = |speech_s: &Vec<Range<f32>>| overlap(speech_s, pause) >= seconds(SHORTEST_PAUSE);
                overlap(lost_s, pause) == 0.0 && !speech.iter().any(is_a_turn)
            });
        }
        speakers
    }

    fn new(channel: usize, segments: &[&Segment]) -> Self {
        let mut speech_s: Vec<Range<f32>> = Vec::new();
        for interval in segments.iter().flat_map(|segment| &segment.intervals_s) {
            // A segment may have been cut in mid-speech.
            match speech_s.last_mut().filter(|last| interval.start - last.end < 0.999 * seconds(SHORTEST_PAUSE)) {
                Some(last) => last.end = last.end.max(interval.end),
                None => speech_s.push(interval.clone()),
            }
        }
        let pauses_s = speech_s.iter().zip(speech_s.iter().skip(1)).map(|(a, b)| a.end..b.start).collect();
        let mut this = Self { channel, speech_s, pauses_s, ..Self::default() };
        let minutes = this.seconds().max(0.1) / 60.0;
        let words = segments.iter().flat_map(|segment| segment.text.split_whitespace());
        let counts: Vec<_> = words.map(syllables).filter(|&count| count > 0).collect();
        this.words_per_minute = counts.len() as f32 / minutes;
        this.syllables_per_minute = counts.iter().sum::<usize>() as f32 / minutes;
        this
    }

    pub fn seconds(&self) -> f32 {
        self.speech_s.iter().map(|interval| interval.end - interval.start).sum()
    }
}

/// The seconds of `range` that the sorted intervals cover.
fn overlap(intervals: &[Range<f32>], range: &Range<f32>) -> f32 {
    let later = &intervals[intervals.partition_point(|interval| interval.end <= range.start)..];
    let within = later.iter().take_while(|interval| interval.start < range.end);
    within.map(|interval| interval.end.min(range.end) - interval.start.max(range.start)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn syllables_are_counted_as_a_dictionary_has_them() {
        let words = ["만들었습니다.", "3년", "Kafka를", "the", "table", "worked", "wanted", "times", "American", "-"];
        assert_eq!(words.map(syllables), [6, 2, 3, 1, 2, 1, 2, 1, 4, 0]);
    }

    #[test]
    fn pace_leaves_pauses_out_and_a_cut_in_mid_speech_is_no_pause() {
        let segment = |intervals_s: &[Range<f32>]| Segment {
            text: "가나 다".into(),
            intervals_s: intervals_s.into(),
            ..Segment::default()
        };
        let speaker = Speaker::of(&[segment(&[1.0..2.0, 4.0..5.0]), segment(&[5.0..5.5, 9.0..9.5])], &[]).remove(0);
        assert_eq!(
            (speaker.speech_s, speaker.pauses_s),
            (vec![1.0..2.0, 4.0..5.5, 9.0..9.5], vec![2.0..4.0, 5.5..9.0])
        );
        assert_eq!([speaker.syllables_per_minute, speaker.words_per_minute].map(f32::round), [120.0, 80.0]);
    }

    #[test]
    fn neither_lost_audio_nor_the_others_turn_is_a_pause() {
        let segment = |channel, intervals_s: &[Range<f32>]| Segment {
            channel,
            intervals_s: intervals_s.into(),
            ..Segment::default()
        };
        let answers = segment(0, &[0.0..1.0, 2.0..3.0, 6.0..7.0, 9.0..10.0, 11.0..12.0]);
        let question_and_a_nod = segment(1, &[3.5..5.5, 10.3..10.5]);
        let speakers = Speaker::of(&[answers, question_and_a_nod], &[7.0..8.5, 20.0..21.0]);
        assert_eq!(speakers[0].pauses_s, [1.0..2.0, 10.0..11.0]);
        assert!(speakers[1].pauses_s.is_empty());
    }
}
