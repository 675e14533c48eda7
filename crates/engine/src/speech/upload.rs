//! A whole recording to its transcript.

use super::{SEGMENT_BYTES, Speech, SpeechOptions, Transcript, Urgency};
use crate::{AudioFormat, Done, Priority, Result, Timing, role::prepare};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};
use vivad_media::{self as media, Recording, Segmenters};

/// An upload is decoded only this many segments ahead of its transcript.
const SEGMENTS_AHEAD: usize = 4;
pub const UPLOAD_BYTES: usize = (SEGMENTS_AHEAD + 1) * SEGMENT_BYTES;

impl Speech {
    pub async fn transcribe(
        self: &Arc<Self>,
        audio: Bytes,
        format: AudioFormat,
        options: &SpeechOptions,
    ) -> Result<Done<Transcript>> {
        let mut timing = Timing::start();
        let settings = self.settings(options)?;
        let mixing = options.mixing();
        let max_seconds = self.max_seconds;
        let recording = prepare(move || Ok(Recording::open(audio, format, mixing, max_seconds)?)).await?;
        let unread_s = recording.unread_s();
        let upload = Upload { recording: Some(recording), segmenters: Segmenters::default(), settled: VecDeque::new() };
        let samples = &AtomicUsize::new(0);
        let segments = stream::try_unfold(upload, |mut upload| async move {
            let (segment, upload) = prepare(move || Ok((upload.next()?, upload))).await?;
            samples.store(upload.segmenters.position(), Relaxed);
            Ok(segment.map(|segment| (segment, upload)))
        });
        let urgency = Urgency { priority: Priority::Normal, awaited: None, draft: Arc::default() };
        let hearing = segments.map_ok(|segment| self.clone().hear(segment, settings.clone(), urgency.clone()));
        let heard: Vec<_> = hearing.try_buffered(SEGMENTS_AHEAD).boxed().try_collect().await?;
        heard.iter().for_each(|heard| timing.add(heard.worked.clone()));
        let mut transcript =
            Transcript { unread_s, ..self.empty_transcript(&settings, media::seconds(samples.load(Relaxed))) };
        let rejected = heard.iter().flat_map(|heard| heard.rejected.clone()).collect();
        transcript.fill(heard.into_iter().flat_map(|heard| heard.segments).collect(), rejected);
        Ok(Done { value: transcript, provenance: self.provenance.clone(), timing })
    }
}

struct Upload {
    recording: Option<Recording>,
    segmenters: Segmenters,
    settled: VecDeque<media::Segment>,
}

impl Upload {
    fn next(&mut self) -> Result<Option<media::Segment>> {
        while let Some(recording) = self.recording.as_mut().filter(|_| self.settled.is_empty()) {
            match recording.read()? {
                Some(channels) => self.settled.extend(self.segmenters.push_all(&channels)),
                None => {
                    self.settled.extend(self.segmenters.finish());
                    self.recording = None;
                }
            }
        }
        Ok(self.settled.pop_front())
    }
}
