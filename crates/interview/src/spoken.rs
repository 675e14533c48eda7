//! An answer's settled text so far, which its reply watches in order to prefill.

use crate::{Checkpoint, DeliveredAnswer, Said};
use std::{ops::Range, time::Instant};
use vivad_roles::Segment;
use vivad_scheduler::policy::Stage;

#[derive(Clone, Default)]
pub struct Spoken {
    /// In the transcript's order.
    pub segments: Vec<Segment>,
    /// During a pause, the segments that would follow if it proved to be the end.
    pub tails: Option<Vec<Segment>>,
    /// Set once the answer has ended and all of its segments are here.
    pub end: Option<End>,
    /// Whether the caller has been sent the answer, which also waits for its last frames.
    pub is_delivered: bool,
    /// Whether it has ended, and is not final yet.
    pub can_reopen: bool,
    pub reopenings: u32,
}

#[derive(Clone, Copy)]
pub struct End {
    pub at: Instant,
    pub stage: Stage,
    /// Whether it had sound that gave no text, or audio that could not be read.
    pub has_unheard_sound: bool,
}

impl From<DeliveredAnswer> for Spoken {
    fn from(DeliveredAnswer { segments, has_unheard_sound, .. }: DeliveredAnswer) -> Self {
        Self {
            segments: segments.to_vec(),
            end: Some(End { at: Instant::now(), stage: Stage::Ended, has_unheard_sound }),
            is_delivered: true,
            ..Self::default()
        }
    }
}

impl Spoken {
    pub fn of_the_open_answer(checkpoint: &Checkpoint) -> Self {
        let Some(ended) = &checkpoint.open_answer.ended else { return Self::default() };
        // A reply's copy has the words' times.
        let mut answers = checkpoint.unfinished_replies.values().map(|reply| &reply.answer);
        let answer = answers.find(|answer| answer.index == checkpoint.open_answer.index).cloned();
        let mut this = Self { can_reopen: true, ..answer.unwrap_or_default().into() };
        if ended.is_reopened {
            this.reopen();
        }
        this
    }

    pub fn reopen(&mut self) {
        self.tails = None;
        self.end = None;
        self.is_delivered = false;
        self.reopenings += 1;
    }

    /// The whole text, if the present pause proves to be the end.
    pub fn guess(&self) -> Option<String> {
        let mut whole = Self { segments: self.segments.clone(), ..Self::default() };
        self.tails.clone()?.into_iter().for_each(|segment| whole.add(segment));
        Some(whole.text()).filter(|text| !text.is_empty())
    }

    /// Adds settled segments, which take the place of their channel's tail.
    pub fn settle(&mut self, segments: &[Segment]) {
        for segment in segments {
            self.add(segment.clone());
            self.tails.iter_mut().for_each(|tails| tails.retain(|tail| tail.channel != segment.channel));
        }
    }

    fn add(&mut self, segment: Segment) {
        self.segments
            .insert(self.segments.partition_point(|other| other.time_s.start <= segment.time_s.start), segment);
    }

    pub fn text(&self) -> String {
        self.segments.iter().map(|segment| segment.text.as_str()).collect::<Vec<_>>().join(" ")
    }

    /// When these code points of the text were said: to the word, or to the segment where words have no times.
    pub fn find(&self, points: &Range<usize>) -> Option<Said> {
        let mut timed = Vec::new();
        let mut start = 0;
        for segment in &self.segments {
            let end = start + segment.text.chars().count();
            let mut rest = segment.text.as_str();
            for word in &segment.words {
                let Some((_, after)) = rest.split_once(&word.text) else { continue };
                let word_end = end - after.chars().count();
                timed.push((word_end - word.text.chars().count()..word_end, &word.time_s, segment.doubtful));
                rest = after;
            }
            timed.extend(segment.words.is_empty().then_some((start..end, &segment.time_s, segment.doubtful)));
            start = end + 1;
        }
        let overlapping = timed.into_iter().filter(|(own, ..)| own.start < points.end && points.start < own.end);
        overlapping.map(|(_, time_s, doubtful)| Said { time_s: time_s.clone(), doubtful }).reduce(|a, b| Said {
            time_s: a.time_s.start.min(b.time_s.start)..a.time_s.end.max(b.time_s.end),
            doubtful: a.doubtful || b.doubtful,
        })
    }
}
