//! `/v1/audio/transcriptions`

use super::subtitles;
use crate::http::{Result, Served, body::Upload};
use axum::{Json, extract::State, http::header::CONTENT_TYPE, response::IntoResponse};
use serde_json::{Value, json};
use vivad_engine::{AudioFormat, Done, Segment, SpeechOptions, Transcript, language_name};

const GRANULARITIES: &str = "timestamp_granularities";

pub async fn create(State(engine): Served, Upload(file, mut fields, _held): Upload) -> Result {
    let format = fields.one_of("response_format", &["json", "text", "verbose_json", "srt", "vtt"])?;
    let granularities = fields.strings(GRANULARITIES)?;
    if granularities.iter().any(|one| one != "word" && one != "segment") {
        return Err(fields.refuse(GRANULARITIES, "takes `word` and `segment`"));
    }
    let word_times = granularities.iter().any(|one| one == "word");
    if word_times && format != "verbose_json" {
        return Err(fields.refuse(GRANULARITIES, "needs the `response_format` verbose_json"));
    }
    let options =
        SpeechOptions { language: fields.or_default("language")?, prompt: fields.or_default("prompt")?, word_times };
    fields.finish("model", &json!({"temperature": 0, "stream": false, "chunking_strategy": "auto"}))?;
    let Done { value: transcript, provenance, .. } = engine.transcribe(file, AudioFormat::File, &options).await?;
    let mut reply = match format {
        "text" => return Ok((transcript.text + "\n").into_response()),
        "srt" => return Ok(subtitles::srt(&transcript.segments).into_response()),
        "vtt" => {
            return Ok(
                ([(CONTENT_TYPE, "text/vtt; charset=utf-8")], subtitles::vtt(&transcript.segments)).into_response()
            );
        }
        "json" => json!({"text": transcript.text}),
        _ => verbose(&transcript, word_times),
    };
    reply["usage"] = json!({"type": "duration", "seconds": transcript.duration_s.ceil() as u64});
    (reply["model"], reply["provenance"]) = (json!(provenance.model), json!(provenance));
    Ok(Json(reply).into_response())
}

fn rounded(value: f32) -> f64 {
    (f64::from(value) * 1000.0).round() / 1000.0
}

fn verbose(transcript: &Transcript, with_words: bool) -> Value {
    let mut reply = json!({
        "task": "transcribe", "language": language_name(&transcript.language), "duration": rounded(transcript.duration_s),
        "text": transcript.text, "segments": transcript.segments.iter().enumerate().map(segment).collect::<Value>(),
    });
    if with_words {
        let words = transcript.segments.iter().flat_map(|segment| &segment.words);
        reply["words"] = words
            .map(
                |word| json!({"word": word.text, "start": rounded(word.time_s.start), "end": rounded(word.time_s.end)}),
            )
            .collect();
    }
    reply
}

/// Only audio that was found to be speech reaches the model, hence `no_speech_prob`.
fn segment((id, Segment { text, time_s, avg_logprob, tokens, .. }): (usize, &Segment)) -> Value {
    let compressed = miniz_oxide::deflate::compress_to_vec_zlib(text.as_bytes(), 6);
    json!({
        "id": id, "seek": (time_s.start * 100.0) as u64, "start": rounded(time_s.start), "end": rounded(time_s.end),
        "text": text, "tokens": &tokens[..], "temperature": 0.0, "avg_logprob": rounded(*avg_logprob),
        "compression_ratio": rounded(text.len() as f32 / compressed.len() as f32), "no_speech_prob": 0.0,
    })
}
