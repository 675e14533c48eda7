use super::{speech, vision};
use std::sync::Arc;
use vivad_engine::{
    AnswerStart, Checkpoint, DeliveredAnswer, EndedAnswer, Levels, Rejected, Transcript, TurnDetection, UnfinishedReply,
};
use vivad_proto::{
    self as proto,
    checkpoint::{self as own, Frames},
};

/// More than any stream has.
const MAX_SPEAKERS: usize = 64;

pub fn read(wire: proto::Checkpoint) -> Checkpoint {
    let proto::Checkpoint { audio_offset, requests_read, pending_requests, header, skip_s, ended_at_offset, .. } = wire;
    let frames = |Frames { answer_index, summary, dropped }| {
        (answer_index, (vision::read_summary(summary.unwrap_or_default()), dropped))
    };
    let reply = |own::UnfinishedReply { request, answer_index, segments, has_unheard_sound, is_written }| {
        let segments = segments.into_iter().map(speech::read_segment).collect();
        let answer = DeliveredAnswer { index: answer_index, segments, has_unheard_sound };
        (request, UnfinishedReply { answer, is_written })
    };
    let ended = wire.ended_answer.map(|ended| EndedAnswer {
        id: ended.id,
        detection: turn_detection(ended.turn_detection),
        transcript: Arc::new(transcript(ended.transcript.unwrap_or_default())),
        is_reopened: ended.is_reopened,
    });
    let levels = |own::Levels { speaker_db, background_db }| Levels { speaker_db, background_db };
    let levels = wire.levels.into_iter().map(levels).collect();
    Checkpoint {
        audio_offset,
        requests_read,
        pending_requests,
        open_answer: AnswerStart {
            index: wire.answer_index,
            time_s: wire.start_s,
            header,
            skip_s,
            ended_at_offset,
            ended,
            levels,
        },
        told_until_s: wire.told_until_s,
        settled_until_s: wire.settled_until_s,
        frames: wire.frames.into_iter().map(frames).collect(),
        unfinished_replies: wire.unfinished_replies.into_iter().map(reply).collect(),
    }
}

pub fn turn_detection(wire: Option<proto::TurnDetection>) -> TurnDetection {
    let proto::TurnDetection { finished_ms, unfinished_ms, no_speech_ms } = wire.unwrap_or_default();
    TurnDetection { finished_ms, unfinished_ms, no_speech_ms }
}

/// As much of a transcript as a longer one is made from.
fn transcript(wire: proto::Transcript) -> Transcript {
    let mut segments: Vec<_> = wire.segments.into_iter().map(speech::read_segment).collect();
    // The wire has the speech by channel, and not by segment. Each interval goes to the segment in which it begins.
    for speaker in wire.speakers.into_iter().take(MAX_SPEAKERS) {
        let mut own = segments.iter_mut().filter(|one| one.channel == speaker.channel as usize).peekable();
        for interval in speaker.speech {
            while own.next_if(|one| one.time_s.end <= interval.start_s).is_some() {}
            own.peek_mut().into_iter().for_each(|one| one.intervals_s.push(interval.start_s..interval.end_s));
        }
    }
    let rejected =
        |one: proto::transcript::Rejected| Rejected { channel: one.channel as usize, time_s: one.start_s..one.end_s };
    Transcript {
        segments,
        rejected: wire.rejected.into_iter().map(rejected).collect(),
        background: wire.background.into_iter().map(speech::read_segment).collect(),
        duration_s: wire.duration_s,
        unread_s: wire.unread_s,
        ..Transcript::default()
    }
}

pub fn write(checkpoint: Checkpoint) -> proto::Checkpoint {
    let AnswerStart { index, time_s, header, skip_s, ended_at_offset, ended, levels } = checkpoint.open_answer;
    let frames = |(answer_index, (summary, dropped))| {
        let summary = proto::FeatureSummary { labels: Vec::new(), ..vision::summary(&summary) };
        Frames { answer_index, summary: Some(summary), dropped }
    };
    let reply = |(request, UnfinishedReply { answer, is_written })| {
        let DeliveredAnswer { index, segments, has_unheard_sound } = answer;
        let segments = segments.iter().cloned().map(speech::segment).collect();
        own::UnfinishedReply { request, answer_index: index, segments, has_unheard_sound, is_written }
    };
    let ended_answer = ended.map(|EndedAnswer { id, detection, transcript, is_reopened }| {
        let TurnDetection { finished_ms, unfinished_ms, no_speech_ms } = detection;
        let turn_detection = Some(proto::TurnDetection { finished_ms, unfinished_ms, no_speech_ms });
        let transcript = Some(speech::transcript(Arc::unwrap_or_clone(transcript)));
        own::EndedAnswer { id, turn_detection, transcript, is_reopened }
    });
    let levels =
        levels.into_iter().map(|Levels { speaker_db, background_db }| own::Levels { speaker_db, background_db });
    proto::Checkpoint {
        audio_offset: checkpoint.audio_offset,
        requests_read: checkpoint.requests_read,
        pending_requests: checkpoint.pending_requests,
        answer_index: index,
        start_s: time_s,
        header,
        skip_s,
        ended_at_offset,
        ended_answer,
        levels: levels.collect(),
        told_until_s: checkpoint.told_until_s,
        settled_until_s: checkpoint.settled_until_s,
        frames: checkpoint.frames.into_iter().map(frames).collect(),
        unfinished_replies: checkpoint.unfinished_replies.into_iter().map(reply).collect(),
    }
}
