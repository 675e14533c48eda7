//! Keeps account of what an interview has read and what it has sent, which is what a checkpoint says.
//!
//! A new stream hears the open answer again from its start. So a request stays pending until it would no longer matter
//! to that, and the ledger holds back the events that the caller has had.

use crate::{Answer, AnswerStart, Checkpoint, DeliveredAnswer, Input, UnfinishedReply};
use std::collections::{BTreeMap, VecDeque};
use vivad_media::MAX_HEADER_BYTES;
use vivad_roles::{Segment, Summary};
use vivad_runtime::{Error, Result};

/// Heard again, a segment's start can move by a few packets, and its end by a little more.
const START_SLACK_S: f32 = 0.15;
const END_SLACK_S: f32 = 0.5;
/// Each checkpoint lists them all.
const MAX_PENDING: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Frame,
    /// It ends an answer or puts a question.
    Turn,
    Options,
    Reply,
    Cancel,
}

pub struct Ledger {
    /// All of the checkpoint but its list of pending requests.
    state: Checkpoint,
    /// A reply with its answer, and each other with the part that was open when it was read.
    pending: BTreeMap<u64, (Kind, u32)>,
    /// The pending requests of the stream before, which come first in this one.
    expected: VecDeque<u64>,
    /// For each channel, where this stream's last segment of the open answer ends.
    heard_until_s: Vec<f32>,
    /// Until when an earlier stream has sent the open part's events about speaking.
    told_before_s: Option<f32>,
    /// The first answer that this stream will not give whole.
    cut_off_from: Option<u32>,
    no_frames: Summary,
}

impl Ledger {
    pub fn new(mut state: Checkpoint, no_frames: Summary) -> Result<Self> {
        const A_WEEK_S: f64 = 604_800.0;
        const MAX_ENTRIES: usize = 64;
        let AnswerStart { time_s, skip_s, .. } = state.open_answer;
        if ![time_s, skip_s].iter().all(|seconds| (0.0..=A_WEEK_S).contains(seconds)) {
            return Err(Error::Invalid(format!("`resume` takes a `start_s` and a `skip_s` from 0 to {A_WEEK_S}")));
        }
        let entries = state
            .frames
            .len()
            .max(state.settled_until_s.len())
            .max(state.unfinished_replies.len())
            .max(state.open_answer.levels.len());
        let mut levels = state.open_answer.levels.iter().flat_map(|one| [one.speaker_db, one.background_db]).flatten();
        let mut segments = state.open_answer.ended.iter().flat_map(|ended| &ended.transcript.segments);
        if entries > MAX_ENTRIES
            || segments.any(|segment| segment.channel >= MAX_ENTRIES)
            || !levels.all(f32::is_finite)
            || state.pending_requests.len() > MAX_PENDING
            || state.open_answer.header.len() > MAX_HEADER_BYTES
        {
            return Err(Error::Invalid("`checkpoint` is not one that a server gave".into()));
        }
        for (summary, _) in state.frames.values_mut() {
            *summary = std::mem::take(summary).with_labels(no_frames.labels.clone());
        }
        let expected = std::mem::take(&mut state.pending_requests).into();
        Ok(Self {
            told_before_s: state.told_until_s,
            state,
            pending: BTreeMap::new(),
            expected,
            heard_until_s: Vec::new(),
            cut_off_from: None,
            no_frames,
        })
    }

    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint {
            pending_requests: self.pending.keys().chain(&self.expected).copied().collect(),
            ..self.state.clone()
        }
    }

    /// Gives the request's number. Audio needs none, and nor does what only the Realtime protocol sends.
    pub fn read(&mut self, input: &Input, part: u32, replied_index: u32) -> Result<u64> {
        let kind = match input {
            Input::Frame { .. } => Kind::Frame,
            Input::EndAnswer { .. } | Input::PutQuestion(_) | Input::EndQuestion => Kind::Turn,
            Input::Options(_) => Kind::Options,
            Input::Reply { .. } => Kind::Reply,
            Input::CancelReply { .. } => Kind::Cancel,
            Input::Audio(_) | Input::Clear | Input::Waits { .. } | Input::Format(_) => return Ok(0),
        };
        if self.pending.len() >= MAX_PENDING {
            return Err(Error::Invalid(format!(
                "a resumable stream can have {MAX_PENDING} requests pending, besides audio"
            )));
        }
        let number = self.expected.pop_front().unwrap_or(self.state.requests_read);
        self.state.requests_read = self.state.requests_read.max(number.saturating_add(1));
        self.pending.insert(number, (kind, if kind == Kind::Reply { replied_index } else { part }));
        if kind == Kind::Cancel {
            self.drop_spent_cancels();
        }
        Ok(number)
    }

    /// A reply that the stream before did not finish.
    pub fn unfinished_reply(&self, request: u64) -> Option<UnfinishedReply> {
        self.state.unfinished_replies.get(&request).cloned()
    }

    /// A reply that was written will not be needed again.
    pub fn forget_reply(&mut self, request: u64, answer_index: u32) {
        if !self.is_cut_off(answer_index) {
            self.end_reply(request);
        }
    }

    /// The reply has been sent whole, and stays pending only because its answer can reopen.
    pub fn note_written(&mut self, request: u64, answer_index: u32) {
        let is_cut_off = self.is_cut_off(answer_index);
        if let Some(reply) = self.state.unfinished_replies.get_mut(&request) {
            reply.is_written = !is_cut_off;
        }
    }

    pub fn reopen(&mut self, answer_index: u32) {
        if self.is_cut_off(answer_index) {
            return;
        }
        self.state.open_answer.ended.iter_mut().for_each(|ended| ended.is_reopened = true);
        self.state
            .unfinished_replies
            .values_mut()
            .for_each(|reply| reply.is_written &= reply.answer.index != answer_index);
    }

    /// Returns whether an event about speaking, which was known at this time, is new to the caller.
    pub fn tell(&mut self, answer_index: u32, at_s: f32) -> bool {
        let is_new = self.told_before_s.is_none_or(|before_s| at_s > before_s + START_SLACK_S);
        if is_new && !self.is_cut_off(answer_index) {
            self.state.told_until_s = Some(at_s);
        }
        is_new
    }

    pub fn end_reply(&mut self, request: u64) {
        self.pending.remove(&request);
        self.state.unfinished_replies.remove(&request);
        self.drop_spent_cancels();
    }

    /// A cancel matters only while a reply before it has not ended.
    fn drop_spent_cancels(&mut self) {
        let mut follows_a_reply = false;
        self.pending.retain(|_, (kind, _)| {
            follows_a_reply |= *kind == Kind::Reply;
            follows_a_reply || *kind != Kind::Cancel
        });
    }

    /// Ends a frame's request, and gives its answer's summary and count of dropped frames.
    pub fn end_frame(&mut self, request: u64, answer_index: u32) -> &mut (Summary, u32) {
        self.pending.remove(&request);
        self.state.frames.entry(answer_index).or_insert_with(|| (self.no_frames.clone(), 0))
    }

    pub fn cut_off(&mut self, answer_index: u32) {
        self.cut_off_from = Some(self.cut_off_from.map_or(answer_index, |from| from.min(answer_index)));
    }

    pub fn is_cut_off(&self, answer_index: u32) -> bool {
        self.cut_off_from.is_some_and(|from| answer_index >= from)
    }

    /// Whether the stream is still hearing again what the caller has as settled text.
    pub fn is_behind(&self, channel: usize) -> bool {
        let heard_s = self.heard_until_s.get(channel).copied().unwrap_or(0.0);
        self.state.settled_until_s.get(channel).is_some_and(|until_s| heard_s + END_SLACK_S < *until_s)
    }

    /// Returns whether the segment is new to the caller.
    pub fn settle(&mut self, answer_index: u32, Segment { channel, time_s, .. }: &Segment) -> bool {
        let is_cut_off = self.is_cut_off(answer_index);
        for ends in [&mut self.heard_until_s, &mut self.state.settled_until_s] {
            ends.resize(ends.len().max(channel + 1), 0.0);
        }
        let until_s = &mut self.state.settled_until_s[*channel];
        let is_replay = self.heard_until_s[*channel] < *until_s;
        let is_old = is_replay && time_s.start < *until_s - START_SLACK_S && time_s.end <= *until_s + END_SLACK_S;
        self.heard_until_s[*channel] = time_s.end;
        if !is_cut_off {
            *until_s = until_s.max(time_s.end);
        }
        !is_old
    }

    /// Gives the answer its frames.
    pub fn add_frames(&self, answer_index: u32, answer: &mut Answer) {
        let frames = self.state.frames.get(&answer_index).cloned();
        (answer.features, answer.frames_dropped) = frames.unwrap_or_else(|| (self.no_frames.clone(), 0));
    }

    /// Moves on to the next part, whose audio is needed from `audio_offset` on.
    pub fn deliver(&mut self, answer: &DeliveredAnswer, part: u32, next: AnswerStart, audio_offset: u64) {
        if self.is_cut_off(answer.index) {
            return;
        }
        self.state.frames.retain(|&index, _| index >= next.index);
        let in_force = self.pending.iter().rfind(|(_, (kind, own))| *kind == Kind::Options && *own <= part);
        let in_force = in_force.map(|(&number, _)| number);
        self.pending.retain(|&number, &mut (kind, own)| {
            let earlier = self.state.unfinished_replies.get(&number).map(|reply| reply.answer.index);
            if kind == Kind::Reply && earlier.unwrap_or(own) == answer.index {
                let reply = UnfinishedReply { answer: answer.clone(), is_written: false };
                self.state.unfinished_replies.insert(number, reply);
            }
            matches!(kind, Kind::Reply | Kind::Cancel) || own > part || Some(number) == in_force
        });
        self.told_before_s = None;
        self.state.told_until_s = None;
        self.heard_until_s.clear();
        self.state.settled_until_s.clear();
        self.state.open_answer = next;
        self.state.audio_offset = audio_offset;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn segment(time_s: std::ops::Range<f32>) -> Segment {
        Segment { time_s, ..Segment::default() }
    }

    #[test]
    fn only_what_still_matters_is_pending_and_a_second_stream_keeps_its_numbers() {
        let options = || Input::Options(Default::default());
        let reply = || Input::Reply { id: 0, request: Err(Error::stopping()) };
        let mut first = Ledger::new(Checkpoint::default(), Summary::default()).unwrap();
        let cancel = || Input::CancelReply { answer_index: Some(9) };
        for input in [cancel(), options(), options(), reply(), cancel(), Input::EndAnswer { id: String::new() }] {
            first.read(&input, 0, 0).unwrap();
        }
        first.deliver(&DeliveredAnswer::default(), 0, AnswerStart { index: 1, ..AnswerStart::default() }, 7);
        assert!(first.settle(1, &segment(3.0..9.0)));
        assert_eq!(first.checkpoint().pending_requests, [2, 3, 4]);

        let mut second = Ledger::new(first.checkpoint(), Summary::default()).unwrap();
        assert_eq!(second.read(&options(), 0, 1).unwrap(), 2);
        assert_eq!(second.checkpoint().pending_requests, [2, 3, 4]);
        assert_eq!([reply(), cancel(), reply()].map(|input| second.read(&input, 0, 1).unwrap()), [3, 4, 6]);
        assert!(second.unfinished_reply(3).is_some() && second.unfinished_reply(6).is_none());
        second.end_reply(3);
        assert_eq!(second.checkpoint().pending_requests, [2, 6]);
        assert!(second.is_behind(0) && !second.settle(1, &segment(3.1..9.1)) && second.settle(1, &segment(9.1..9.4)));
        assert!((0..MAX_PENDING).any(|_| second.read(&options(), 0, 1).is_err()));
    }
}
