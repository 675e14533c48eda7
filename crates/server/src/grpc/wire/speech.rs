use super::{known, unless_zero};
use vivad_engine::{AudioFormat, Pcm, Result, SampleType, Segment, SpeechOptions, Transcript, Word};
use vivad_proto::{self as proto, audio_format::Encoding, transcript};

pub fn format(format: Option<proto::AudioFormat>) -> Result<AudioFormat> {
    let format = format.unwrap_or_default();
    let sample = match known(format.encoding, "encoding")? {
        Encoding::Unspecified => return Ok(AudioFormat::File),
        Encoding::PcmS16le => SampleType::S16Le,
        Encoding::PcmF32le => SampleType::F32Le,
    };
    let rate = if format.sample_rate == 0 { 16_000 } else { format.sample_rate };
    Ok(AudioFormat::Pcm(Pcm { sample, rate, channels: unless_zero(format.channels).unwrap_or(1) }))
}

pub fn options(options: Option<proto::SpeechOptions>) -> SpeechOptions {
    let proto::SpeechOptions { language, prompt, word_timestamps } = options.unwrap_or_default();
    SpeechOptions { language, prompt, word_times: word_timestamps }
}

pub fn transcript(Transcript { text, language, segments, duration_s }: Transcript) -> proto::Transcript {
    proto::Transcript { text, language, segments: segments.into_iter().map(segment).collect(), duration_s }
}

pub fn segment(Segment { text, time_s, avg_logprob, words, .. }: Segment) -> transcript::Segment {
    let word = |Word { text, time_s }| transcript::Word { text, start_s: time_s.start, end_s: time_s.end };
    transcript::Segment {
        text,
        start_s: time_s.start,
        end_s: time_s.end,
        avg_logprob,
        words: words.into_iter().map(word).collect(),
    }
}
