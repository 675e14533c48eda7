//! vivad's own fields, in the requests and replies of every API.

use super::{Result, fields::Fields, openai::rounded};
use serde_json::{Value, json};
use vivad_engine::{Citation, Done, GenerateRequest, Generated, Priority, Segment, Span, Word};

/// OpenAI's `flex` is background work. Its other tiers, and Anthropic's, are all the same here.
pub fn priority(fields: &mut Fields) -> Result<Priority> {
    let tiers = ["auto", "default", "flex", "scale", "priority", "standard_only"];
    Ok(if fields.one_of("service_tier", &tiers)? == "flex" { Priority::Background } else { Priority::Normal })
}

pub fn read(fields: &mut Fields, mut request: GenerateRequest) -> Result<GenerateRequest> {
    request.priority = priority(fields)?;
    request.cache_salt = fields.or_default("cache_salt")?;
    request.expected_adapter_digest =
        fields.optional::<String>("expected_adapter_digest")?.filter(|one| !one.is_empty());
    let mut sources = fields.object("sources")?;
    for (name, source) in std::mem::take(&mut sources.map) {
        match source {
            Value::String(text) => drop(request.rules.sources.insert(name, text)),
            Value::Object(map) => {
                let mut transcript =
                    Fields { map, path: format!("{}{}.", sources.path, &name[..name.floor_char_boundary(64)]) };
                request.add_transcript(
                    name,
                    transcript.or_default::<String>("text")?.trim(),
                    &segments(transcript)?,
                )?;
            }
            _ => return Err(sources.refuse(&name, "must be a string, or a transcription in `verbose_json`")),
        }
    }
    Ok(request)
}

/// `verbose_json` lists the words apart, in the order of their segments.
fn segments(mut transcript: Fields) -> Result<Vec<Segment>> {
    let mut segments = transcript.each("segments", |mut segment| {
        Ok(Segment {
            text: segment.required::<String>("text")?.trim().into(),
            time_s: segment.required("start")?..segment.required("end")?,
            doubtful: segment.or_default("doubtful")?,
            ..Segment::default()
        })
    })?;
    let words = transcript.each("words", |mut word| {
        Ok(Word {
            text: word.required("word")?,
            time_s: word.required("start")?..word.required("end")?,
            probability: 0.0,
        })
    })?;
    let mut words = words.into_iter().peekable();
    for segment in &mut segments {
        // OpenAI's words have no punctuation.
        let is_a_mark = |c: char| !c.is_alphanumeric();
        let mut rest = segment.text.trim_start_matches(is_a_mark);
        while let Some(after) =
            (words.peek()).and_then(|word| rest.strip_prefix(word.text.trim_start_matches(is_a_mark)))
        {
            rest = after.trim_start_matches(is_a_mark);
            segment.words.extend(words.next());
        }
    }
    Ok(segments)
}

/// Adds the fields `start`, `end`, `start_utf16` and `end_utf16` to an object, each after the prefix.
pub fn add_offsets(object: &mut Value, prefix: &str, Span { points, utf16 }: &Span) {
    let offsets =
        [("start", points.start), ("end", points.end), ("start_utf16", utf16.start), ("end_utf16", utf16.end)];
    for (name, offset) in offsets {
        object[format!("{prefix}{name}")] = offset.into();
    }
}

fn citation(Citation { pointer, source, span, sentence, said }: &Citation) -> Value {
    let mut citation = json!({"pointer": pointer, "source": source});
    add_offsets(&mut citation, "", span);
    add_offsets(&mut citation, "sentence_", sentence);
    if let Some(said) = said {
        citation["time"] = json!({"start_s": rounded(said.time_s.start), "end_s": rounded(said.time_s.end)});
        citation["doubtful"] = said.doubtful.into();
    }
    citation
}

/// Adds `citations` and `provenance` to a reply.
pub fn add_origin(reply: &mut Value, done: &Done<Generated>) {
    reply["citations"] = done.value.outcome.citations.iter().map(citation).collect();
    reply["provenance"] = json!(done.provenance);
}
