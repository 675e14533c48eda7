//! SubRip and WebVTT, with a cue for each segment.

use vivad_engine::Segment;

pub fn srt(segments: &[Segment]) -> String {
    // SubRip has no escapes, so what would read as a tag or a time becomes its full-width form.
    let plain = |segment| line(segment).replace('<', "＜").replace('>', "＞");
    segments.iter().zip(1..).map(|(one, number)| format!("{number}\n{}\n{}\n\n", times(one, ','), plain(one))).collect()
}

pub fn vtt(segments: &[Segment]) -> String {
    let escaped = |segment| line(segment).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    segments.iter().fold("WEBVTT\n\n".into(), |text, one| text + &format!("{}\n{}\n\n", times(one, '.'), escaped(one)))
}

/// A blank line would end the cue.
fn line(segment: &Segment) -> String {
    segment.text.split_whitespace().collect::<Vec<_>>().join(" ")
}

fn times(segment: &Segment, point: char) -> String {
    let clock = |seconds: f32| {
        let ms = (f64::from(seconds) * 1000.0).round() as u64;
        format!("{:02}:{:02}:{:02}{point}{:03}", ms / 3_600_000, ms / 60_000 % 60, ms / 1000 % 60, ms % 1000)
    };
    format!("{} --> {}", clock(segment.time_s.start), clock(segment.time_s.end))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spoken_text_stays_text_in_a_cue() {
        let (text, time_s) = ("R&D\n\n<b> -->".into(), 59.9996..3725.5);
        let segments = [Segment { text, time_s, avg_logprob: 0.0, words: Vec::new(), tokens: Default::default() }];
        assert_eq!(srt(&segments), "1\n00:01:00,000 --> 01:02:05,500\nR&D ＜b＞ --＞\n\n");
        assert_eq!(vtt(&segments), "WEBVTT\n\n00:01:00.000 --> 01:02:05.500\nR&amp;D &lt;b&gt; --&gt;\n\n");
    }
}
