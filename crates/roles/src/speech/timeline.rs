//! When each part of a transcript's text was said.

use super::segment::Segment;
use std::ops::Range;
use vivad_text::Said;

/// A transcript's text.
pub fn joined(segments: &[Segment]) -> String {
    segments.iter().map(|segment| segment.text.as_str()).collect::<Vec<_>>().join(" ")
}

/// Ranges of the text's code points, in order: words, or segments where the words have no times.
pub struct Timeline(Vec<(Range<usize>, Said)>);

impl Timeline {
    pub fn of(segments: &[Segment]) -> Self {
        let mut timed = Vec::new();
        let mut start = 0;
        for segment in segments {
            let end = start + segment.text.chars().count();
            let said = |time_s: &Range<f32>| Said { time_s: time_s.clone(), doubtful: segment.doubtful };
            match word_points(segment, start) {
                Some(points) => {
                    timed.extend(points.into_iter().zip(segment.words.iter().map(|word| said(&word.time_s))))
                }
                None => timed.push((start..end, said(&segment.time_s))),
            }
            start = end + 1;
        }
        Self(timed)
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.0[..])
    }

    pub fn find(&self, points: &Range<usize>) -> Option<Said> {
        let first = self.0.partition_point(|(own, _)| own.end <= points.start);
        let overlapping = self.0[first..].iter().take_while(|(own, _)| own.start < points.end);
        overlapping.map(|(_, said)| said.clone()).reduce(|a, b| Said {
            time_s: a.time_s.start.min(b.time_s.start)..a.time_s.end.max(b.time_s.end),
            doubtful: a.doubtful || b.doubtful,
        })
    }
}

/// `None` unless its words, in their order, reach the end of its text.
fn word_points(segment: &Segment, mut point: usize) -> Option<Vec<Range<usize>>> {
    let mut rest = segment.text.as_str();
    let mut points = Vec::new();
    for word in &segment.words {
        let (before, after) = rest.split_once(&word.text)?;
        let start = point + before.chars().count();
        point = start + word.text.chars().count();
        points.push(start..point);
        rest = after;
    }
    (!points.is_empty() && !rest.contains(char::is_alphanumeric)).then_some(points)
}
