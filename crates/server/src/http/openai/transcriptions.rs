//! `/v1/audio/transcriptions`

use super::{
    language_among,
    losses::{self, rounded},
    subtitles,
};
use crate::http::{
    Failure, Result, Served,
    body::Upload,
    stream::{Events, Framing, stream},
};
use axum::{Json, extract::State, http::header::CONTENT_TYPE, response::IntoResponse};
use serde_json::{Value, json};
use std::ops::Range;
use vivad_engine::{
    AudioFormat, Done, Segment, Speaker, Speech, SpeechOptions, Transcript, compression_ratio, language_name,
};

const GRANULARITIES: &str = "timestamp_granularities";

pub async fn create(State(engine): Served, Upload(file, mut fields, held): Upload) -> Result {
    let format = fields.one_of("response_format", &["json", "text", "verbose_json", "diarized_json", "srt", "vtt"])?;
    let granularities = fields.strings(GRANULARITIES)?;
    if granularities.iter().any(|one| one != "word" && one != "segment") {
        return Err(fields.refuse(GRANULARITIES, "takes `word` and `segment`"));
    }
    let with_words = granularities.iter().any(|one| one == "word");
    if with_words && format != "verbose_json" {
        return Err(fields.refuse(GRANULARITIES, "needs the `response_format` verbose_json"));
    }
    let options = SpeechOptions {
        language: language_among(&mut fields)?.or(fields.optional("language")?).unwrap_or_default(),
        prompt: fields.or_default("prompt")?,
        keywords: fields.strings("keywords")?,
        word_times: with_words
            || (matches!(format, "srt" | "vtt") && engine.front::<Speech>()?.abilities.has_word_times),
        separate_channels: fields.one_of("separate_channels", &["false", "true"])? == "true"
            || format == "diarized_json",
    };
    let streamed = ["true", "True"].contains(&fields.one_of("stream", &["false", "true", "False", "True"])?);
    if streamed && !["json", "text", "diarized_json"].contains(&format) {
        return Err(fields.refuse("stream", "needs the `response_format` json, text or diarized_json"));
    }
    // Decoding is greedy whatever the temperature is, and vivad's own VAD cuts the audio.
    let temperature = fields.optional::<String>("temperature")?.map(|text| text.trim().parse());
    if temperature.is_some_and(|parsed| !parsed.is_ok_and(|value: f32| (0.0..=1.0).contains(&value))) {
        return Err(fields.refuse("temperature", "must be a number from 0 to 1"));
    }
    fields.ignore_all("chunking_strategy");
    fields.finish("model", &Value::Null)?;
    let upload = engine.front::<Speech>()?.upload(file, AudioFormat::File, &options).await?;
    if streamed {
        let events = TranscriptEvents { with_segments: format == "diarized_json" };
        return Ok(stream(events, async |deltas| (upload.run(Some(deltas)).await, held).0));
    }
    let done = upload.run(None).await?;
    let transcript = &done.value;
    let losses = losses::headers(transcript);
    let mut reply = match format {
        "text" => return Ok((losses, format!("{}\n", transcript.text)).into_response()),
        "srt" => return Ok((losses, subtitles::srt(&transcript.segments)).into_response()),
        "vtt" => {
            let kind = [(CONTENT_TYPE, "text/vtt; charset=utf-8")];
            return Ok((losses, kind, subtitles::vtt(&transcript.segments)).into_response());
        }
        "json" => json!({"text": transcript.text}),
        "diarized_json" => with_voices(detailed(transcript, diarized_segment), transcript),
        _ => detailed(transcript, verbose_segment),
    };
    if with_words {
        reply["words"] = transcript.segments.iter().flat_map(words).collect();
    }
    reply["usage"] = json!({"type": "duration", "seconds": transcript.duration_s.ceil() as u64});
    add_origin(&mut reply, &done);
    Ok((losses, Json(reply)).into_response())
}

/// Adds vivad's own fields to OpenAI's reply.
fn add_origin(reply: &mut Value, Done { value: transcript, provenance, .. }: &Done<Transcript>) {
    losses::add_to(reply, transcript);
    reply["model"] = json!(provenance.model);
    reply["provenance"] = json!(provenance);
}

/// Speakers are told apart by channel alone, so all that is said in one channel is one speaker's.
fn with_voices(mut reply: Value, transcript: &Transcript) -> Value {
    reply["voices_told_apart"] = (transcript.speakers.len() > 1).into();
    reply
}

struct TranscriptEvents {
    with_segments: bool,
}

impl Events for TranscriptEvents {
    type Piece = String;
    type Done = Done<Transcript>;
    const FRAMING: Framing = Framing::ServerSent;

    fn piece(&mut self, delta: String) -> Vec<Value> {
        vec![json!({"type": "transcript.text.delta", "delta": delta})]
    }

    fn closing(&mut self, done: &Done<Transcript>) -> Vec<Value> {
        let segments = done.value.segments.iter().enumerate().filter(|_| self.with_segments);
        let mut last = json!({"type": "transcript.text.done", "text": done.value.text});
        add_origin(&mut last, done);
        if self.with_segments {
            last = with_voices(last, &done.value);
        }
        segments.map(|(id, segment)| diarized_segment(id, segment)).chain([last, "[DONE]".into()]).collect()
    }

    fn failure(&mut self, failure: Failure) -> Value {
        failure.as_openai()
    }
}

fn detailed(transcript: &Transcript, segment: fn(usize, &Segment) -> Value) -> Value {
    json!({
        "task": "transcribe", "language": language_name(&transcript.language), "duration": rounded(transcript.duration_s),
        "text": transcript.text,
        "segments": transcript.segments.iter().enumerate().map(|(id, one)| segment(id, one)).collect::<Value>(),
        "speakers": transcript.speakers.iter().map(speaker).collect::<Value>(),
    })
}

/// `no_speech_prob` is always 0, because a sound that is not speech gives no segment.
fn verbose_segment(
    id: usize,
    Segment { text, channel, time_s, avg_logprob, doubtful, tokens, language, .. }: &Segment,
) -> Value {
    json!({
        "id": id, "seek": (time_s.start * 100.0) as u64, "start": rounded(time_s.start), "end": rounded(time_s.end),
        "text": text, "tokens": &tokens[..], "temperature": 0.0, "avg_logprob": rounded(*avg_logprob),
        "compression_ratio": rounded(compression_ratio(text)), "no_speech_prob": 0.0,
        "channel": channel, "doubtful": doubtful, "language": language,
    })
}

/// OpenAI names speakers A, B and so on.
fn diarized_segment(id: usize, Segment { text, channel, time_s, doubtful, language, .. }: &Segment) -> Value {
    json!({
        "type": "transcript.text.segment", "id": format!("seg_{id}"), "start": rounded(time_s.start), "end": rounded(time_s.end),
        "text": text, "speaker": char::from(b'A' + *channel as u8), "channel": channel, "doubtful": doubtful, "language": language,
    })
}

fn words(segment: &Segment) -> impl Iterator<Item = Value> {
    segment.words.iter().map(|word| {
        json!({
            "word": word.text, "start": rounded(word.time_s.start), "end": rounded(word.time_s.end),
            "probability": rounded(word.probability), "channel": segment.channel,
        })
    })
}

fn speaker(speaker: &Speaker) -> Value {
    let intervals = |all: &[Range<f32>]| {
        all.iter().map(|one| json!({"start": rounded(one.start), "end": rounded(one.end)})).collect::<Value>()
    };
    json!({
        "channel": speaker.channel, "speech": intervals(&speaker.speech_s), "pauses": intervals(&speaker.pauses_s),
        "syllables_per_minute": rounded(speaker.syllables_per_minute), "words_per_minute": rounded(speaker.words_per_minute),
    })
}
