use super::{
    checkpoint::{self, turn_detection},
    generation, provenance, speech, vision,
};
use crate::{access::Caller, grpc::status::status};
use std::time::Duration;
use vivad_engine::{
    Answer, EndReason, Error, Event, FrameTime, Input, Interview, InterviewOptions, Piece, PutQuestion, ReplyEvent,
    ReplyRequest, Report, Result, ResumePoint, Skipped, Speaker, Vision, Waits,
};
use vivad_proto::{
    self as proto, StreamInterviewRequest, StreamInterviewResponse,
    stream_interview_request::Event as In,
    stream_interview_response::{self as out, Event as Out, answer, reply},
};

pub fn start(first: Option<StreamInterviewRequest>) -> Result<InterviewOptions> {
    let Some(In::Start(start)) = first.and_then(|first| first.event) else {
        return Err(Error::Invalid("an interview's first message must be `start`".into()));
    };
    let end_silence = Duration::from_millis(start.end_silence_ms.unwrap_or(0).into());
    let waits = match (start.turn_detection, end_silence.is_zero()) {
        (None, true) => None,
        (None, false) => Some(Waits::always(end_silence)),
        (detection, true) => Some(Waits::USUAL.with(turn_detection(detection))?),
        (Some(_), false) => {
            return Err(Error::Invalid("set `turn_detection` or `end_silence_ms`, and not both".into()));
        }
    };
    let proto::ResumePoint { answer_index, start_s, skip_s, .. } = start.resume.unwrap_or_default();
    let checkpoint =
        start.checkpoint.unwrap_or(proto::Checkpoint { answer_index, start_s, skip_s, ..Default::default() });
    Ok(InterviewOptions {
        format: speech::format(start.format)?,
        speech: speech::options(start.options),
        waits,
        is_hands_free: start.turn_detection.is_some(),
        partials: start.partials,
        frame_embeddings: start.frame_embeddings,
        find_face: start.find_face,
        voice_events: false,
        needs_words: false,
        without_replies: start.without_replies,
        is_resumable: start.resumable,
        checkpoint: checkpoint::read(checkpoint),
    })
}

pub fn input(request: StreamInterviewRequest, caller: Caller) -> Result<Input> {
    match request.event {
        Some(In::Audio(piece)) => Ok(Input::Audio(piece)),
        Some(In::Frame(frame)) => {
            let time = FrameTime { time_s: frame.time_s, timestamp_s: frame.timestamp_s };
            Ok(Input::Frame { crop: vision::crop(frame.crop.unwrap_or_default()), time })
        }
        Some(In::EndAnswer(end)) => Ok(Input::EndAnswer { id: end.id }),
        Some(In::Options(options)) => Ok(Input::Options(speech::options(Some(options)))),
        Some(In::Reply(reply)) => {
            let request = generation::request(reply.request.unwrap_or_default(), caller);
            let request = request.map(|request| Box::new(ReplyRequest { request, after: reply.after }));
            Ok(Input::Reply { id: reply.id, request })
        }
        Some(In::CancelReply(cancel)) => Ok(Input::CancelReply { answer_index: cancel.answer_index }),
        Some(In::PutQuestion(put)) => {
            let detection = turn_detection(put.turn_detection);
            Ok(Input::PutQuestion(PutQuestion { id: put.id, is_aloud: put.aloud, detection }))
        }
        Some(In::EndQuestion(_)) => Ok(Input::EndQuestion),
        Some(In::Start(_)) => Err(Error::Invalid("`start` may come only once in an interview".into())),
        None => Err(Error::Invalid("a message has no event".into())),
    }
}

pub fn started(interview: &Interview) -> StreamInterviewResponse {
    let (speech, vision) = interview.models();
    let started = out::Started {
        speech: Some(provenance(&speech.provenance)),
        vision: vision.map(|vision| provenance(&vision.provenance)),
        labels: vision.map(|vision| vision.empty_summary().labels.to_vec()).unwrap_or_default(),
        faces: vision.and_then(Vision::faces_provenance).map(provenance),
    };
    let checkpoint = interview.checkpoint().map(checkpoint::write);
    StreamInterviewResponse { event: Some(Out::Started(started)), answer_index: 0, checkpoint, cut_off: false }
}

pub fn event(Report { answer_index, event, checkpoint, is_cut_off }: Report) -> Option<StreamInterviewResponse> {
    let event = match event {
        Event::Partial { text, channel } => Out::Partial(out::Partial { text, channel: channel as u32 }),
        Event::Segment(segment) => Out::Segment(speech::segment(segment)),
        Event::Frame { time: FrameTime { time_s, timestamp_s }, features } => {
            Out::Frame(out::FrameFeatures { time_s, timestamp_s, features: Some(vision::features(features)) })
        }
        Event::Answer(ended) => Out::Answer(answer(*ended)),
        Event::Reply { id, event } => Out::Reply(out::Reply { id, event: Some(reply_event(event)) }),
        Event::SpeechStarted { time_s } => Out::SpeechStarted(out::Moment { time_s }),
        Event::SpeechStopped { time_s } => Out::SpeechStopped(out::Moment { time_s }),
        Event::Reopened { time_s } => Out::Reopened(out::Moment { time_s }),
        Event::NoSpeech { time_s } => Out::NoSpeech(out::Moment { time_s }),
        Event::Ended { .. } => return None,
    };
    let checkpoint = checkpoint.map(|own| checkpoint::write(*own));
    Some(StreamInterviewResponse { event: Some(event), answer_index, checkpoint, cut_off: is_cut_off })
}

fn reply_event(event: ReplyEvent) -> reply::Event {
    match event {
        ReplyEvent::Piece(Piece::Text(text)) => reply::Event::Text(text),
        ReplyEvent::Piece(Piece::Reasoning(text)) => reply::Event::Reasoning(text),
        ReplyEvent::Done(done) => reply::Event::Done(generation::response(*done)),
        ReplyEvent::Failed(error) => {
            let status = status(error);
            reply::Event::Failed(reply::Failure { code: status.code().into(), message: status.message().into() })
        }
        ReplyEvent::Skipped(Skipped::EmptyAnswer) => reply::Event::Skipped(reply::Skipped::EmptyAnswer.into()),
        ReplyEvent::Skipped(Skipped::UnheardAnswer) => reply::Event::Skipped(reply::Skipped::UnheardAnswer.into()),
        ReplyEvent::Skipped(Skipped::Cancelled) => reply::Event::Skipped(reply::Skipped::Cancelled.into()),
        ReplyEvent::Skipped(Skipped::Replaced) => reply::Event::Skipped(reply::Skipped::Replaced.into()),
    }
}

fn answer(
    Answer { id, transcript, features, frames_dropped, reason, end_s, can_reopen, resume }: Answer,
) -> out::Answer {
    let speech_s = transcript.speakers.iter().map(Speaker::seconds).fold(0.0, |sum, seconds| sum + seconds);
    let reason = match reason {
        EndReason::Silence => answer::EndReason::Silence,
        EndReason::EndAnswer => answer::EndReason::EndAnswer,
        EndReason::StreamClosed => answer::EndReason::StreamClosed,
        EndReason::ServerStopping => answer::EndReason::ServerStopping,
        EndReason::ModelFailed => answer::EndReason::ModelFailed,
        EndReason::AudioStopped => answer::EndReason::AudioStopped,
    };
    let transcript = Some(speech::transcript(transcript));
    let features = Some(vision::summary(&features));
    let resume = resume.map(|ResumePoint { answer_index, start_s, file_offset, skip_s }| proto::ResumePoint {
        answer_index,
        start_s,
        file_offset,
        skip_s,
    });
    out::Answer {
        id,
        transcript,
        features,
        frames_dropped,
        end_reason: reason.into(),
        speech_s,
        resume,
        can_reopen,
        end_s,
    }
}
