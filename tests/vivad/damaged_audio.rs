//! Damage costs only the damaged part, live and in an upload.

use crate::audio::{decode, file, live_audio, stream};
use bytes::Bytes;
use vivad_media::{AudioFormat, Mixing, Recording, seconds};

const BROWSERS: [&str; 3] = ["live.webm", "live_aac.mp4", "live_opus.mp4"];

fn length_s(name: &str) -> f32 {
    seconds(decode(file(name)).unwrap().len())
}

/// The seconds of samples and the seconds unread, live and uploaded.
fn both_ways(bytes: Vec<u8>) -> [(f32, f32); 2] {
    let bytes = Bytes::from(bytes);
    let mut audio = live_audio();
    let live = seconds(stream(&mut audio, &bytes, 1001).unwrap().len());
    let upload = Recording::open(bytes, AudioFormat::File, Mixing::Mono, 7200).unwrap();
    let unread_s = upload.unread_s();
    [(live, audio.take_unread_s()), (seconds(upload.read_all().unwrap().len()), unread_s)]
}

#[test]
fn a_second_file_may_begin_anywhere() {
    for (first, second) in BROWSERS.into_iter().flat_map(|first| BROWSERS.map(|second| (first, second))) {
        let whole = length_s(first) + length_s(second);
        for (read_s, unread_s) in both_ways([file(first), file(second)].concat()) {
            assert!((read_s - whole).abs() < 0.15 && unread_s == 0.0, "{first} {second}: {read_s} {unread_s}");
        }
        let cut = file(first).slice(..file(first).len() * 4 / 5);
        for (read_s, _) in both_ways([cut, file(second)].concat()) {
            assert!(read_s > length_s(second) + 0.4 * length_s(first), "{first} {second}: {read_s}");
        }
    }
}

#[test]
fn what_follows_missing_bytes_is_read_and_the_loss_is_counted() {
    let bytes = file("live.webm");
    let whole = length_s("live.webm");
    let third = bytes.len() / 3;
    for (read_s, unread_s) in both_ways([&bytes[..third], &bytes[third + 700..]].concat()) {
        assert!(read_s > 0.7 * whole && unread_s > 0.0 && unread_s < 0.5 * whole, "{read_s} {unread_s} of {whole}");
    }
}

/// Where each box or element with this name starts.
fn places(bytes: &[u8], name: &[u8]) -> Vec<usize> {
    (0..bytes.len()).filter(|&at| bytes[at..].starts_with(name)).collect()
}

#[test]
fn a_hole_anywhere_in_an_mp4_fragment_costs_no_later_one() {
    for name in ["live_aac.mp4", "live_opus.mp4"] {
        let bytes = file(name);
        let whole = length_s(name);
        let moofs = places(&bytes, b"moof");
        let second = moofs[1] - 4;
        let third = moofs[2] - 4;
        // The whole fragment, some of its table of sizes, and some of its audio.
        for hole in [second..third, second + 100..second + 600, second + 700..second + 1200] {
            for (read_s, unread_s) in both_ways([&bytes[..hole.start], &bytes[hole.end..]].concat()) {
                let is_counted = unread_s > 0.0 && unread_s < 0.35;
                assert!(read_s > whole - 0.25 && is_counted, "{name} {hole:?}: {read_s} {unread_s} of {whole}");
            }
        }
    }
}

#[test]
fn audio_that_is_missing_right_after_a_webm_header_is_counted() {
    let bytes = file("live.webm");
    let whole = length_s("live.webm");
    let cluster = places(&bytes, &[0x1f, 0x43, 0xb6, 0x75])[0];
    for (read_s, unread_s) in both_ways([&bytes[..cluster], &bytes[cluster + bytes.len() / 3..]].concat()) {
        assert!(read_s > 0.5 * whole && unread_s > 0.1 * whole, "{read_s} {unread_s} of {whole}");
    }
}

#[test]
fn a_header_alone_or_an_old_files_last_piece_does_not_end_the_stream() {
    for name in BROWSERS {
        let bytes = file(name);
        let mut audio = live_audio();
        assert!(stream(&mut audio, &bytes.slice(..200), 100).unwrap().is_empty(), "{name}");
        let most = bytes.slice(..bytes.len() - 900);
        let last = bytes.slice(bytes.len() - 900..);
        let first = stream(&mut audio, &most, 1001).unwrap();
        let second = stream(&mut audio, &[last, bytes].concat().into(), 1001).unwrap();
        let read_s = seconds(first.len() + second.len());
        assert!((read_s - 2.0 * length_s(name)).abs() < 0.15, "{name}: {read_s}");
    }
}

#[test]
fn a_jump_in_the_timestamps_is_silence() {
    let bytes = crate::fixtures::read(crate::fixtures::fixture("10_s_gap.webm"));
    for (read_s, unread_s) in both_ways(bytes.into()) {
        assert!((read_s - length_s("live.webm") - 10.0).abs() < 0.15 && unread_s == 0.0, "{read_s} {unread_s}");
    }
}
