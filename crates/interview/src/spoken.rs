//! An answer's settled text so far, which its reply watches in order to prefill.

use crate::{Checkpoint, DeliveredAnswer};
use std::time::Instant;
use vivad_roles::{Segment, joined};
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
        joined(&self.segments)
    }
}
