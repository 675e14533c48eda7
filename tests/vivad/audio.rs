use crate::fixtures::*;
use bytes::Bytes;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use vivad_media::{AudioError, AudioFormat, LiveAudio, LogMel, Mixing, Pcm, Recording, SampleType, Segment, Segmenter};

const LIVE: [&str; 4] = ["live.wav", "live.webm", "live_aac.mp4", "live_opus.mp4"];

pub fn file(name: &str) -> Bytes {
    read(fixture(&format!("audio/{name}")))
}

pub fn decode(bytes: impl Into<Bytes>) -> Result<Vec<f32>, AudioError> {
    Recording::open(bytes.into(), AudioFormat::File, Mixing::Mono, 7200)?.read_all()
}

fn phrase() -> Vec<f32> {
    decode(file("phrase.wav")).unwrap()
}

pub fn live_audio() -> LiveAudio {
    LiveAudio::new(AudioFormat::File, Mixing::Mono).unwrap()
}

/// One answer's samples.
pub fn stream(audio: &mut LiveAudio, bytes: &Bytes, piece: usize) -> Result<Vec<f32>, AudioError> {
    let mut samples = Vec::new();
    for piece in bytes.chunks(piece).map(Some).chain([None]) {
        match piece {
            Some(piece) => audio.feed(bytes.slice_ref(piece)),
            None => audio.end_answer(),
        }
        while let Some(channels) = audio.read()? {
            samples.extend(channels.concat());
        }
    }
    Ok(samples)
}

#[test]
fn a_stream_that_is_sent_again_from_a_cut_lacks_just_the_samples_before_it() {
    let pcm = AudioFormat::Pcm(Pcm { sample: SampleType::S16Le, rate: 44_100, channels: 2 });
    for (format, bytes) in [(AudioFormat::File, file("live.webm")), (pcm, vec![1; 400_000].into())] {
        let open = || LiveAudio::new(format, Mixing::Mono).unwrap();
        let whole = stream(&mut open(), &bytes, 999).unwrap().len();
        let mut audio = open();
        let mut cuts = Vec::new();
        for piece in bytes.chunks(999) {
            audio.feed(bytes.slice_ref(piece));
            while audio.read().unwrap().is_some() {
                assert!(audio.place().cut.samples <= audio.place().samples);
                cuts.push(audio.place().cut.clone());
            }
        }
        cuts.dedup_by_key(|cut| cut.offset);
        assert!(cuts.last().unwrap().samples > whole / 3, "{cuts:?}");
        for cut in cuts {
            let again = [&cut.header[..], &bytes[cut.offset as usize..]].concat();
            let rest = stream(&mut open(), &again.into(), 999).unwrap().len();
            // Opus drops its first 6.5 ms wherever it starts.
            assert!((cut.samples + rest).abs_diff(whole) <= 110, "{} and {rest} of {whole}", cut.samples);
        }
    }
}

fn segments(samples: &[f32]) -> Vec<Segment> {
    let mut segmenter = Segmenter::default();
    segmenter.push(samples).into_iter().chain(segmenter.finish()).collect()
}

#[test]
fn every_format_gives_the_same_sound_and_duration() {
    let phrase = phrase();
    for entry in fixture("audio").read_dir().unwrap() {
        let path = entry.unwrap().path();
        let decoded = decode(read(path.clone())).unwrap_or_else(|error| panic!("{path:?}: {error}"));
        assert!(decoded.len().abs_diff(phrase.len()) < 1000, "{path:?}: {} of {}", decoded.len(), phrase.len());
        let likeness = cosine(&phrase[..10_000], &decoded[..10_000]);
        assert!(likeness > 0.95, "{path:?}: {likeness}");
    }
}

#[test]
fn a_wav_with_wrong_lengths_is_read_whole() {
    for (riff, data) in [(0, 0), (36, 0), (1036, 1000), (u32::MAX, u32::MAX), (1 << 30, 1 << 30)] {
        let mut bytes = file("phrase.wav").to_vec();
        assert_eq!(&bytes[36..40], b"data");
        bytes[4..8].copy_from_slice(&riff.to_le_bytes());
        bytes[40..44].copy_from_slice(&data.to_le_bytes());
        assert!(decode(bytes).unwrap() == phrase(), "{riff} {data}");
    }
    assert!(decode([&file("phrase.wav")[..], b"LIST\x04\0\0\0INFO"].concat()).unwrap() == phrase());
}

#[test]
fn a_cut_off_file_gives_what_is_there() {
    for name in LIVE.into_iter().chain(["tagged.mp3", "96k.flac", "s24_stereo.wav", "index_first.m4a"]) {
        let whole = decode(file(name)).unwrap();
        let cut = decode(file(name).slice(..file(name).len() * 4 / 5 + 1)).unwrap();
        assert!(
            cut.len() > whole.len() * 2 / 5 && cut[..5000] == whole[..5000],
            "{name}: {} of {}",
            cut.len(),
            whole.len()
        );
    }
}

#[test]
fn pieces_cut_anywhere_give_the_files_samples_and_a_new_file_may_follow() {
    for (name, piece) in LIVE.into_iter().flat_map(|name| [(name, 3), (name, 1001), (name, 1 << 20)]) {
        let mut audio = live_audio();
        let whole = decode(file(name)).unwrap();
        for answer in 0..2 {
            let streamed = stream(&mut audio, &file(name), piece).unwrap();
            let common = streamed.len().min(whole.len()) - 200;
            assert!(
                whole.len().abs_diff(streamed.len()) < 1200 && streamed[..common] == whole[..common],
                "{name} {piece} {answer}: {} of {}",
                streamed.len(),
                whole.len()
            );
        }
    }
}

#[test]
fn a_file_may_go_on_after_an_answer() {
    let mut audio = live_audio();
    let bytes = file("live.webm");
    let parts = [bytes.slice(..5001), bytes.slice(5001..)].map(|part| stream(&mut audio, &part, 700).unwrap().len());
    assert!(parts[0] > 3000 && (parts[0] + parts[1]).abs_diff(decode(bytes).unwrap().len()) < 3, "{parts:?}");
}

#[test]
fn unreadable_audio_is_refused_with_its_cause() {
    let pcm = |rate, sample| AudioFormat::Pcm(Pcm { sample, rate, channels: 1 });
    let mut one_hertz = file("phrase.wav").to_vec();
    one_hertz[24..32].copy_from_slice(&[1, 0, 0, 0, 2, 0, 0, 0]);
    for (bytes, format, cause) in [
        (Bytes::new(), AudioFormat::File, "no bytes"),
        ("이력서입니다. ".repeat(500).into(), AudioFormat::File, "not WAV"),
        (f32le(&[0.0, f32::NAN]), pcm(16_000, SampleType::F32Le), "NaN"),
        (file("phrase.wav"), pcm(1, SampleType::S16Le), "1 Hz"),
        (one_hertz.into(), AudioFormat::File, "1 Hz"),
        (file("index_last.m4a").slice(..4000), AudioFormat::File, "index"),
        (read(fixture("3_hours.flac")), AudioFormat::File, "`limits.recording_seconds` is 7200"),
    ] {
        let error = Recording::open(bytes, format, Mixing::Mono, 7200).err().unwrap().to_string();
        assert!(error.contains(cause), "{error} lacks {cause}");
    }
    let live = |bytes| stream(&mut live_audio(), &bytes, 100).err();
    assert!(matches!(live(file("index_last.m4a")), Some(AudioError::NeedsSeeking)));
    assert!(matches!(live("text ".repeat(500).into()), Some(AudioError::UnknownFormat)));
}

#[test]
fn log_mel_frames_match_transformers() {
    for bins in [80, 128] {
        let mel = LogMel::new(bins).compute(&phrase(), 3000);
        for (index, frame) in [0, 20, 55, 2999].into_iter().enumerate() {
            assert!(furthest(&mel[frame * bins..][..bins], &list(&expected("mel")[bins.to_string()][index])) < 1e-3);
        }
    }
}

#[test]
fn silence_hiss_and_hum_are_not_speech() {
    let mut random = StdRng::seed_from_u64(1);
    let tone = |i: usize, hertz: f32| (i as f32 / 16_000.0 * hertz * std::f32::consts::TAU).sin();
    for level in [0.0, 1e-4, 3e-3, 0.05, 0.5] {
        let hiss: Vec<_> = (0..35 * 16_000).map(|_| level * random.random_range(-1.0..1.0f32)).collect();
        let hum: Vec<_> = (0..hiss.len())
            .map(|i| level * (tone(i, 60.0) + tone(i, 120.0) / 2.0 + tone(i, 180.0) / 3.0) / 2.0)
            .collect();
        let rumble: Vec<_> = hiss
            .iter()
            .scan(0.0, |state, sample| {
                *state = 0.98 * *state + 0.1 * sample;
                Some(*state)
            })
            .collect();
        for (name, noise) in [("hiss", hiss), ("hum", hum), ("rumble", rumble)] {
            assert_eq!(segments(&noise).len(), 0, "{name} at {level}");
            assert_eq!(segments(&[silence(1.0), noise].concat()).len(), 0, "{name} at {level}, after silence");
        }
    }
}

#[test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA")]
fn speech_10_db_over_a_hiss_is_kept_whole() {
    let energy = |samples: &[f32]| samples.iter().map(|sample| sample * sample).sum::<f32>();
    let mut random = StdRng::seed_from_u64(1);
    for clip in expected("whisper-small").as_object().unwrap().keys() {
        let speech = samples(data("audio").join(clip));
        let level = (0.3 * energy(&speech) / speech.len() as f32).sqrt();
        let noisy: Vec<_> = speech.iter().map(|sample| sample + level * random.random_range(-1.0..1.0f32)).collect();
        let kept: f32 = segments(&noisy).iter().map(|one| energy(&speech[one.start..][..one.samples.len()])).sum();
        assert!(kept > 0.99 * energy(&speech), "{clip}");
    }
}

#[test]
fn long_speech_is_cut_into_segments_that_lose_and_double_nothing() {
    let energy = |samples: &[f32]| samples.iter().map(|&sample| f64::from(sample).powi(2)).sum::<f64>();
    let words = &phrase()[..12_000];
    for pause in [0.0, 0.7, 4.0] {
        let speech = [words, &silence(pause)].concat().repeat((180.0 / (0.75 + pause)) as usize);
        let segments = segments(&speech);
        assert!(segments.iter().all(|segment| segment.samples.len() <= 28 * 16_000) && segments.len() >= 7);
        assert!(segments.windows(2).all(|pair| pair[0].start + pair[0].samples.len() <= pair[1].start));
        assert!(
            (segments.iter().map(|segment| energy(&segment.samples)).sum::<f64>() / energy(&speech) - 1.0).abs() < 1e-4
        );
    }
}

#[test]
fn a_compressed_file_that_is_sent_as_pcm_is_refused() {
    let pcm = AudioFormat::Pcm(Pcm { sample: SampleType::S16Le, rate: 16_000, channels: 1 });
    for name in ["live.webm", "live_aac.mp4"] {
        let streamed = stream(&mut LiveAudio::new(pcm, Mixing::Mono).unwrap(), &file(name), 999);
        let uploaded = Recording::open(file(name), pcm, Mixing::Mono, 7200).and_then(Recording::read_all);
        assert!(matches!([streamed, uploaded], [Err(AudioError::NotPcm), Err(AudioError::NotPcm)]), "{name}");
    }
}
