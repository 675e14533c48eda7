//! What a transcript lacks or is unsure of. Every format tells, though OpenAI's have no field for it.

use serde_json::{Value, json};
use std::ops::Range;
use vivad_engine::Transcript;

pub fn rounded(value: f32) -> f64 {
    (f64::from(value) * 1000.0).round() / 1000.0
}

/// A channel, and a time in it.
type Part<'a> = (usize, &'a Range<f32>);

fn parts(transcript: &Transcript) -> [(&'static str, Vec<Part<'_>>); 2] {
    [
        ("rejected", transcript.rejected.iter().map(|one| (one.channel, &one.time_s)).collect()),
        ("doubtful", transcript.doubtful().map(|one| (one.channel, &one.time_s)).collect()),
    ]
}

fn seconds(parts: &[Part]) -> f64 {
    rounded(parts.iter().fold(0.0, |sum, (_, time_s)| sum + time_s.end - time_s.start))
}

pub fn add_to(reply: &mut Value, transcript: &Transcript) {
    reply["unread_seconds"] = rounded(transcript.unread_s).into();
    reply["prompt_truncated"] = transcript.prompt_truncated.into();
    for (name, parts) in parts(transcript) {
        reply[format!("{name}_seconds")] = seconds(&parts).into();
        let part = |(channel, time_s): Part| json!({"start": rounded(time_s.start), "end": rounded(time_s.end), "channel": channel});
        reply[name] = parts.into_iter().map(part).collect();
    }
}

/// Plain text and subtitles have no other place for it.
pub fn headers(transcript: &Transcript) -> [(&'static str, String); 4] {
    let [rejected, doubtful] = parts(transcript).map(|(_, parts)| seconds(&parts).to_string());
    [
        ("x-vivad-unread-seconds", rounded(transcript.unread_s).to_string()),
        ("x-vivad-rejected-seconds", rejected),
        ("x-vivad-doubtful-seconds", doubtful),
        ("x-vivad-prompt-truncated", transcript.prompt_truncated.to_string()),
    ]
}
