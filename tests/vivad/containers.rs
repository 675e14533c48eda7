//! Files as cameras, editors and careless uploads make them. ffmpeg writes each from the outside data.

use crate::{
    audio::{decode, live_audio, stream},
    fixtures::*,
};
use bytes::Bytes;
use std::process::Command;
use vivad_media::{AudioFormat, Channels, Mixing, Recording, SAMPLE_RATE, Segment, Segmenters, seconds};

const WUDALE: &str = "ko_wudale.wav";
const LEOPARD: &str = "ko_leopard.wav";
const VIDEO: &str = "-f lavfi -i testsrc2=size=320x240:rate=25,noise=alls=60:allf=t";

fn clip(name: &str) -> Vec<f32> {
    samples(data("audio").join(name))
}

fn run_ffmpeg(arguments: &str, output: &std::path::Path) {
    let mut command = Command::new("ffmpeg");
    command.current_dir(data("audio")).args(["-v", "error", "-y"]).args(arguments.split(' ')).arg(output);
    assert!(command.status().unwrap().success(), "{arguments}");
}

fn ffmpeg(arguments: &str, name: &str) -> Bytes {
    let folder = tempfile::tempdir().unwrap();
    run_ffmpeg(arguments, &folder.path().join(name));
    read(folder.path().join(name))
}

/// What ffmpeg does with a file, given as `{}`.
fn ffmpeg_on(file: &Bytes, arguments: &str, name: &str) -> Bytes {
    let input = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&input, file).unwrap();
    ffmpeg(&arguments.replace("{}", input.path().to_str().unwrap()), name)
}

/// The seconds by which `sound` comes late in `samples`. Their loudness must rise and fall together.
#[track_caller]
fn delay_s(samples: &[f32], sound: &[f32]) -> f32 {
    let loudness = |all: &[f32]| Vec::from_iter(all.chunks(320).map(|piece| piece.iter().map(|s| s * s).sum::<f32>()));
    let (mut samples, sound) = (loudness(samples), loudness(sound));
    samples.extend([1e-9; 10]);
    let likeness = samples.windows(sound.len()).map(|window| cosine(window, &sound).max(0.0)).enumerate();
    let (delay, best) = likeness.max_by(|a, b| a.1.total_cmp(&b.1)).expect("the samples are too short");
    assert!(best > 0.85, "{best}");
    delay as f32 / 50.0
}

fn open(file: Bytes, mixing: Mixing) -> Recording {
    Recording::open(file, AudioFormat::File, mixing, 7200).unwrap()
}

fn live(file: &Bytes) -> (Vec<f32>, f32) {
    let mut audio = live_audio();
    (stream(&mut audio, file, 50_001).unwrap(), audio.take_unread_s())
}

fn uploaded(file: &Bytes) -> (Vec<f32>, f32) {
    let recording = open(file.clone(), Mixing::Mono);
    let unread_s = recording.unread_s();
    (recording.read_all().unwrap(), unread_s)
}

#[test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and ffmpeg")]
fn the_sound_of_a_heavy_video_is_read_whole_uploaded_and_live() {
    let heavy =
        |flags| ffmpeg(&format!("{VIDEO} -i {LEOPARD} -shortest -c:v mpeg4 -b:v 3M -movflags {flags}"), "a.mp4");
    for file in [read(data("audio/browser/chromium_video.mp4")), heavy("faststart"), heavy("frag_keyframe+empty_moov")]
    {
        let reference = decode(ffmpeg_on(&file, "-i {} -ac 1 -ar 16000", "a.wav")).unwrap();
        for (samples, unread_s) in [uploaded(&file), live(&file)] {
            // ffmpeg keeps the encoder's first, empty frame of a fragmented file, so the two may differ either way.
            let late_s = delay_s(&samples, &reference[3200..reference.len() - 3200]) - 0.2;
            assert!(late_s.abs() < 0.1 && unread_s == 0.0, "{late_s} {unread_s}");
        }
    }
}

#[test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and ffmpeg")]
fn audio_tracks_are_channels() {
    for name in ["a.mov", "a.mkv"] {
        let mut recording = open(ffmpeg(&format!("-i {WUDALE} -i {LEOPARD} -map 0 -map 1"), name), Mixing::Separate);
        let mut channels = [Vec::new(), Vec::new()];
        while let Some(piece) = recording.read().unwrap() {
            channels.iter_mut().zip(piece).for_each(|(channel, samples)| channel.extend(samples));
        }
        assert!(delay_s(&channels[0], &clip(WUDALE)) < 0.1 && delay_s(&channels[1], &clip(LEOPARD)) < 0.1, "{name}");
    }
}

#[test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and ffmpeg")]
fn times_are_those_of_the_video_and_what_was_trimmed_is_not_heard() {
    let speech = clip("en_jfk.flac");
    let whole = ffmpeg(&format!("{VIDEO} -i en_jfk.flac -shortest -c:v mpeg4 -g 250"), "a.mp4");
    let trimmed = decode(ffmpeg_on(&whole, "-ss 4.4 -i {} -c copy", "b.mp4")).unwrap();
    let rest = &speech[70_400..speech.len() - 3200];
    assert!(delay_s(&trimmed, rest) < 0.1 && trimmed.len() < rest.len() + 8000, "{}", trimmed.len());
    for name in ["a.mp4", "a.webm"] {
        let late = ffmpeg(&format!("-f lavfi -i color=size=32x32:duration=12 -itsoffset 5 -i {WUDALE}"), name);
        let (samples, unread_s) = uploaded(&late);
        assert!((delay_s(&samples, &clip(WUDALE)) - 5.0).abs() < 0.1 && unread_s == 0.0, "{name}");
    }
}

/// Where each fragment or cluster starts.
fn starts(file: &[u8], signature: &[u8], before: usize) -> Vec<usize> {
    (before..file.len()).filter(|&at| file[at..].starts_with(signature)).map(|at| at - before).collect()
}

#[test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and ffmpeg")]
fn a_missing_piece_is_counted_and_keeps_its_time_and_a_repeated_one_is_dropped() {
    let speech = clip("en_jfk.flac");
    let mp4 = ffmpeg("-i en_jfk.flac -movflags empty_moov+default_base_moof -frag_duration 1000000", "a.mp4");
    let webm = ffmpeg("-i en_jfk.flac -c:a libopus -live 1 -cluster_time_limit 1000", "a.webm");
    for (file, at) in [(&mp4, starts(&mp4, b"moof", 4)), (&webm, starts(&webm, b"\x1f\x43\xb6\x75", 0))] {
        let lacking = Bytes::from([&file[..at[3]], &file[at[5]..]].concat());
        for (samples, unread_s) in [uploaded(&lacking), live(&lacking)] {
            assert!((delay_s(&samples, &speech[96_000..170_000]) - 6.0).abs() < 0.15);
            assert!((1.5..2.6).contains(&unread_s), "{unread_s}");
        }
        let repeating = Bytes::from([&file[..at[5]], &file[at[3]..]].concat());
        for (samples, unread_s) in [uploaded(&repeating), live(&repeating)] {
            assert!(samples.len().abs_diff(speech.len()) < 3200 && unread_s == 0.0, "{} {unread_s}", samples.len());
        }
    }
}

#[test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and ffmpeg")]
fn joined_files_are_all_read() {
    for name in ["a.mp3", "a.flac"] {
        let joined = decode([WUDALE, LEOPARD].map(|clip| ffmpeg(&format!("-i {clip}"), name)).concat()).unwrap();
        assert!(delay_s(&joined, &clip(WUDALE)) < 0.1);
        assert!((delay_s(&joined, &clip(LEOPARD)) - seconds(clip(WUDALE).len())).abs() < 0.15, "{name}");
    }
}

#[test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and ffmpeg")]
fn alac_is_read_and_a_codec_that_is_not_is_named_as_the_cause() {
    assert!(delay_s(&decode(ffmpeg(&format!("-i {WUDALE} -c:a alac"), "a.m4a")).unwrap(), &clip(WUDALE)) < 0.05);
    for (options, name, cause) in [
        ("-c:a libgsm_ms -ar 8000", "a.wav", "codec is not supported"),
        ("-c:a ac3", "a.mp4", "codec is not supported"),
        ("-c:a aac -ac 6", "a.m4a", "AAC with 6 channels"),
    ] {
        let error = decode(ffmpeg(&format!("-i {WUDALE} {options}"), name)).unwrap_err().to_string();
        assert!(error.contains(cause), "{options}: {error}");
    }
}

fn segments(channels: Channels) -> Vec<Segment> {
    let mut segmenters = Segmenters::default();
    let mut segments = segmenters.push_all(&channels);
    segments.extend(segmenters.finish());
    segments.sort_by_key(|segment| segment.speech().start);
    segments
}

#[test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA and ffmpeg")]
fn a_negated_channel_an_offset_and_huge_floats_lose_no_speech() {
    let voiced = |samples| segments(vec![samples]).iter().map(|one| one.voiced(one.range())).sum::<usize>();
    let clean = voiced(clip(WUDALE));
    for filter in ["pan=stereo|c0=c0|c1=-1*c0", "aeval=0.015*val(0)+0.05", "aeval=32768*val(0)"] {
        let samples = decode(ffmpeg(&format!("-i {WUDALE} -af {filter} -c:a pcm_f32le"), "a.wav")).unwrap();
        let sound = &segments(vec![samples.clone()])[0];
        assert!(cosine(&sound.samples, &clip(WUDALE)[sound.range()]).abs() > 0.95, "{filter}");
        assert!(voiced(samples).abs_diff(clean) < clean / 5, "{filter}");
    }
}

#[test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA")]
fn each_turn_is_one_segment_of_the_channel_where_it_is_loudest() {
    let answer = clip(WUDALE);
    let question = &clip("en_jfk.flac")[..9 * SAMPLE_RATE / 5];
    let quiet = |like: &[f32]| vec![0.0; like.len()];
    let left = [&answer[..], &quiet(question), &answer].concat();
    let right = [&quiet(&answer), question, &quiet(&answer)].concat();
    let with_leak = |own: &[f32], other: &[f32], gain: f32| own.iter().zip(other).map(|(a, b)| a + gain * b).collect();
    for gain in [0.0, 0.03, 0.1] {
        let heard = segments(vec![with_leak(&left, &right, gain), with_leak(&right, &left, gain)]);
        assert_eq!(Vec::from_iter(heard.iter().map(|segment| segment.channel)), [0, 1, 0], "{gain}");
    }
    let equal = segments(vec![answer.clone(), answer]);
    assert_eq!(Vec::from_iter(equal.iter().map(|segment| segment.channel)), [0]);
}
