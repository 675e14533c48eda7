//! Which sound is taken for the speaker's, by level alone.

use crate::fixtures::*;
use vivad_media::{Foreground, SAMPLE_RATE, Segmenter, seconds};

/// The 90th percentile of the amplitude of each 20 ms.
fn level(audio: &[f32]) -> f32 {
    let energy = |frame: &[f32; 320]| frame.iter().map(|sample| sample * sample).sum::<f32>().sqrt();
    let mut levels: Vec<_> = audio.as_chunks().0.iter().map(energy).collect();
    levels.sort_by(f32::total_cmp);
    levels[levels.len() * 9 / 10]
}

/// The share of a second clip's speech that is set aside, when it follows the first so many dB lower.
fn share_set_aside(first: &str, second: &str, db: f32) -> f32 {
    let [first, second] = [first, second].map(|name| samples(data(&format!("audio/{name}"))));
    let gain = level(&first) / level(&second) * 10f32.powf(-db / 20.0);
    share_after(&first, &scaled(&second, gain))
}

fn scaled(audio: &[f32], gain: f32) -> Vec<f32> {
    audio.iter().map(|sample| sample * gain).collect()
}

fn share_after(first: &[f32], second: &[f32]) -> f32 {
    let audio = [first, second, &silence(1.0)].concat();
    let (mut segmenter, mut foreground) = (Segmenter::default(), Foreground::default());
    let (mut kept, mut aside) = (Vec::new(), Vec::new());
    for piece in audio.chunks(SAMPLE_RATE / 20) {
        kept.extend(segmenter.push(piece).into_iter().inspect(|segment| foreground.remember(segment)));
        let is_over = segmenter.is_about_to_settle() || segmenter.silence().is_some_and(|pause| seconds(pause) > 0.9);
        while let Some(stretch) = foreground.next_stretch(&segmenter, is_over) {
            if stretch.is_background {
                aside.extend(foreground.set_aside(&stretch, &mut segmenter));
            }
        }
    }
    kept.extend(segmenter.finish());
    assert!(aside.iter().all(|sound| sound.speech().start >= first.len() - SAMPLE_RATE), "the speaker was set aside");
    let [kept, aside] =
        [kept, aside].map(|all| all.iter().map(|one| one.voiced(first.len()..audio.len())).sum::<usize>());
    aside as f32 / (kept + aside) as f32
}

#[test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA")]
fn a_far_voice_is_set_aside_and_a_speaker_who_leans_back_is_not() {
    let [speaker, later, stranger] = ["ko/104_003_0019.flac", "ko/104_003_0193.flac", "en_jfk.flac"];
    assert_eq!([0.0, 6.0, 12.0].map(|db| share_set_aside(speaker, later, db)), [0.0; 3]);
    assert_eq!([20.0, 26.0, 35.0].map(|db| share_set_aside(speaker, stranger, db)), [1.0; 3]);
}

#[test]
#[cfg_attr(not(outside_data), ignore = "needs VIVAD_TEST_DATA")]
fn neither_a_shout_nor_a_change_of_microphone_silences_the_speaker_for_good() {
    let voice = samples(data("audio/ko/104_003_0019.flac"));
    let soft = scaled(&voice, 0.05);
    let shout = &voice[2 * SAMPLE_RATE..3 * SAMPLE_RATE];
    assert_eq!(share_after(&[&soft, shout].concat(), &soft), 0.0);
    assert!((0.2..0.6).contains(&share_after(&voice, &soft.repeat(12))));
}
