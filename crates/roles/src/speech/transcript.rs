//! The whole text of a recording or an answer.

use super::{
    front::{Settings, Speech},
    segment::{Rejected, Segment, in_seconds},
    speakers::Speaker,
    timeline::joined,
};
use std::{collections::BTreeMap, ops::Range};

#[derive(Clone, Debug, Default)]
pub struct Transcript {
    pub text: String,
    pub language: String,
    pub segments: Vec<Segment>,
    pub speakers: Vec<Speaker>,
    pub rejected: Vec<Rejected>,
    /// Words that a live answer lists apart, because they are not the speaker's answer.
    pub background: Vec<Segment>,
    pub duration_s: f32,
    pub unread_s: f32,
    pub prompt_truncated: bool,
}

impl Transcript {
    /// Fills in the segments and what derives from them. The language becomes that of most of the speech, and is
    /// unchanged if there is no speech. `dropouts` are the samples of digital silence.
    pub fn fill(&mut self, mut segments: Vec<Segment>, mut rejected: Vec<Rejected>, dropouts: &[Range<usize>]) {
        // Channels settle their segments independently.
        segments.sort_by(|a, b| a.time_s.start.total_cmp(&b.time_s.start));
        rejected.sort_by(|a, b| a.time_s.start.total_cmp(&b.time_s.start));
        let mut spoken: BTreeMap<&str, f32> = BTreeMap::new();
        for segment in &segments {
            *spoken.entry(&segment.language).or_default() += segment.time_s.end - segment.time_s.start;
        }
        if let Some((language, _)) = spoken.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)) {
            self.language = language.into();
        }
        self.text = joined(&segments);
        let lost_s = if self.unread_s > 0.0 { dropouts.iter().map(in_seconds).collect() } else { Vec::new() };
        self.speakers = Speaker::of(&segments, &lost_s);
        self.segments = segments;
        self.rejected = rejected;
    }

    pub fn doubtful(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(|segment| segment.doubtful)
    }
}

impl Speech {
    /// A transcript with no text yet. Its language is empty if that is to be detected.
    pub fn empty_transcript(&self, settings: &Settings, duration_s: f32) -> Transcript {
        let language = self.tokens.code(settings.language);
        Transcript { language, duration_s, prompt_truncated: settings.prompt_truncated, ..Transcript::default() }
    }
}
