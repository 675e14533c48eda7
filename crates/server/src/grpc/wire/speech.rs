use super::{known, unless_zero};
use std::ops::Range;
use vivad_engine::{AudioFormat, Pcm, Rejected, Result, SampleType, Segment, Speaker, SpeechOptions, Transcript, Word};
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
    let proto::SpeechOptions { language, prompt, word_timestamps, keywords, separate_channels } =
        options.unwrap_or_default();
    SpeechOptions { language, prompt, keywords, word_times: word_timestamps, separate_channels }
}

pub fn transcript(transcript: Transcript) -> proto::Transcript {
    let Transcript { text, language, segments, speakers, rejected, background, duration_s, unread_s, prompt_truncated } =
        transcript;
    let segments = segments.into_iter().map(segment).collect();
    let background = background.into_iter().map(segment).collect();
    let speakers = speakers.into_iter().map(speaker).collect();
    let rejected = rejected.into_iter().map(rejected_sound).collect();
    proto::Transcript {
        text,
        language,
        segments,
        duration_s,
        speakers,
        unread_s,
        prompt_truncated,
        rejected,
        background,
    }
}

fn rejected_sound(Rejected { channel, time_s }: Rejected) -> transcript::Rejected {
    transcript::Rejected { start_s: time_s.start, end_s: time_s.end, channel: channel as u32 }
}

pub fn segment(
    Segment { text, channel, time_s, avg_logprob, doubtful, words, language, .. }: Segment,
) -> transcript::Segment {
    let channel = channel as u32;
    let word = |Word { text, time_s, probability }| transcript::Word {
        text,
        start_s: time_s.start,
        end_s: time_s.end,
        probability,
        channel,
    };
    let words = words.into_iter().map(word).collect();
    transcript::Segment {
        text,
        start_s: time_s.start,
        end_s: time_s.end,
        avg_logprob,
        words,
        channel,
        doubtful,
        language,
    }
}

pub fn read_segment(wire: transcript::Segment) -> Segment {
    let transcript::Segment { text, start_s, end_s, avg_logprob, words, channel, doubtful, language } = wire;
    let word = |word: transcript::Word| Word {
        text: word.text,
        time_s: word.start_s..word.end_s,
        probability: word.probability,
    };
    Segment {
        text,
        time_s: start_s..end_s,
        words: words.into_iter().map(word).collect(),
        doubtful,
        avg_logprob,
        language,
        channel: channel as usize,
        ..Segment::default()
    }
}

fn speaker(speaker: Speaker) -> transcript::Speaker {
    let interval = |time_s: Range<f32>| transcript::Interval { start_s: time_s.start, end_s: time_s.end };
    transcript::Speaker {
        channel: speaker.channel as u32,
        speech: speaker.speech_s.into_iter().map(interval).collect(),
        pauses: speaker.pauses_s.into_iter().map(interval).collect(),
        syllables_per_minute: speaker.syllables_per_minute,
        words_per_minute: speaker.words_per_minute,
    }
}
