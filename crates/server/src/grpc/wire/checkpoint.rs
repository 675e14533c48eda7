use super::{speech, vision};
use vivad_engine::{AnswerStart, Checkpoint, DeliveredAnswer, Segment, Summary, Word};
use vivad_proto::{
    self as proto,
    checkpoint::{Frames, UnfinishedReply},
};

pub fn read(wire: proto::Checkpoint) -> Checkpoint {
    let proto::Checkpoint { audio_offset, requests_read, pending_requests, header, skip_s, ended_at_offset, .. } = wire;
    let frames = |Frames { answer_index, summary, dropped }| {
        let proto::FeatureSummary { count, blank_count, mean, std, .. } = summary.unwrap_or_default();
        (answer_index, (Summary::restored(count, blank_count, &mean, &std), dropped))
    };
    let reply = |UnfinishedReply { request, answer_index, segments, has_unheard_sound }| {
        let segments = segments.into_iter().map(segment).collect();
        (request, DeliveredAnswer { index: answer_index, segments, has_unheard_sound })
    };
    Checkpoint {
        audio_offset,
        requests_read,
        pending_requests,
        open_answer: AnswerStart { index: wire.answer_index, time_s: wire.start_s, header, skip_s, ended_at_offset },
        settled_until_s: wire.settled_until_s,
        frames: wire.frames.into_iter().map(frames).collect(),
        unfinished_replies: wire.unfinished_replies.into_iter().map(reply).collect(),
    }
}

/// As much of a segment as a reply and its citations need.
fn segment(
    proto::transcript::Segment { text, start_s, end_s, words, doubtful, .. }: proto::transcript::Segment,
) -> Segment {
    let word = |word: proto::transcript::Word| Word {
        text: word.text,
        time_s: word.start_s..word.end_s,
        probability: word.probability,
    };
    Segment {
        text,
        time_s: start_s..end_s,
        words: words.into_iter().map(word).collect(),
        doubtful,
        ..Segment::default()
    }
}

pub fn write(checkpoint: Checkpoint) -> proto::Checkpoint {
    let AnswerStart { index, time_s, header, skip_s, ended_at_offset } = checkpoint.open_answer;
    let frames = |(answer_index, (summary, dropped))| {
        let summary = proto::FeatureSummary { labels: Vec::new(), ..vision::summary(&summary) };
        Frames { answer_index, summary: Some(summary), dropped }
    };
    let reply = |(request, DeliveredAnswer { index, segments, has_unheard_sound })| {
        let segments = segments.iter().cloned().map(speech::segment).collect();
        UnfinishedReply { request, answer_index: index, segments, has_unheard_sound }
    };
    proto::Checkpoint {
        audio_offset: checkpoint.audio_offset,
        requests_read: checkpoint.requests_read,
        pending_requests: checkpoint.pending_requests,
        answer_index: index,
        start_s: time_s,
        header,
        skip_s,
        ended_at_offset,
        settled_until_s: checkpoint.settled_until_s,
        frames: checkpoint.frames.into_iter().map(frames).collect(),
        unfinished_replies: checkpoint.unfinished_replies.into_iter().map(reply).collect(),
    }
}
