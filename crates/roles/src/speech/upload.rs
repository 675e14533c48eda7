//! A whole recording to its transcript.

use super::{
    front::{SEGMENT_BYTES, Settings, Speech, SpeechOptions},
    language::RunningLanguage,
    transcript::Transcript,
};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use std::{
    collections::VecDeque,
    sync::{Arc, LazyLock, OnceLock},
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use vivad_media::{self as media, AudioError, AudioFormat, Recording, Segmenters};
use vivad_runtime::{Done, Reservation, Result, Timing, Urgency, cores, prepare_cancellable};

/// An upload is decoded only this many segments ahead of its transcript.
const SEGMENTS_AHEAD: usize = 4;
const UPLOAD_BYTES: usize = (SEGMENTS_AHEAD + 1) * SEGMENT_BYTES;

/// Permits for decoding uploads. A long file takes seconds, so uploads leave half of the preparation threads to prompts
/// and images.
static READING: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(cores()));

/// A recording that has been accepted. Dropping it, or the future of [`Self::run`], stops the work on it.
pub struct Upload {
    speech: Arc<Speech>,
    recording: Recording,
    settings: Settings,
    has_separate_channels: bool,
    timing: Timing,
    _permits: (OwnedSemaphorePermit, Reservation),
}

impl Speech {
    /// Accepts a recording. An invalid recording or option fails here, before any text is produced.
    pub async fn upload(self: Arc<Self>, audio: Bytes, format: AudioFormat, options: &SpeechOptions) -> Result<Upload> {
        let timing = Timing::start();
        // Each of up to eight channels holds its own unsettled speech.
        let bytes = UPLOAD_BYTES * if options.separate_channels { 2 } else { 1 };
        let permits = (self.inbox.permit()?, self.inbox.runtime.host_memory.reserve(bytes)?);
        let settings = self.settings(options)?;
        let mixing = options.mixing();
        let max_seconds = self.inbox.runtime.config.limits.recording_seconds;
        let _reading = READING.acquire().await;
        let recording = prepare_cancellable(move |cancelled| {
            Ok(Recording::open_unless(audio, format, mixing, max_seconds, || cancelled.is_cancelled())?)
        });
        Ok(Upload {
            speech: self,
            recording: recording.await?,
            settings,
            has_separate_channels: options.separate_channels,
            timing,
            _permits: permits,
        })
    }
}

impl Upload {
    /// Transcribes the recording, and streams the text to `deltas`. Separate channels settle out of order, so their
    /// text is sent in one piece at the end.
    pub async fn run(self, deltas: Option<mpsc::Sender<String>>) -> Result<Done<Transcript>> {
        let Self { speech, recording, settings, has_separate_channels, mut timing, _permits } = self;
        let unread_s = recording.unread_s();
        speech.inbox.runtime.metrics.unread_audio_seconds.inc_by(unread_s.into());
        let reader = Reader { recording: Some(recording), segmenters: Segmenters::default(), settled: VecDeque::new() };
        let at_the_end = &OnceLock::new();
        let audio = stream::try_unfold(reader, |mut reader| async move {
            // As a task, it gives its permit up even while this stream is not polled.
            let reading = AbortOnDropHandle::new(tokio::spawn(async move {
                let _reading = READING.acquire().await;
                prepare_cancellable(move |cancelled| Ok((reader.next(cancelled)?, reader))).await
            }));
            let (segment, mut reader) = reading.await??;
            let Some(segment) = segment else {
                at_the_end.get_or_init(|| (reader.segmenters.position(), reader.segmenters.take_dropouts()));
                return Ok(None);
            };
            Ok(Some((Arc::new(segment), reader)))
        });
        let transcription = audio.map_ok(|segment| {
            speech.clone().transcribe_segment(segment, settings.clone(), Urgency::default(), Arc::default())
        });
        let mut language = RunningLanguage::new(speech.clone());
        let mut transcription = transcription.try_buffered(SEGMENTS_AHEAD).boxed();
        let mut segments = Vec::new();
        let mut rejected = Vec::new();
        let mut unsent = String::new();
        while let Some(heard) = transcription.try_next().await? {
            let heard = language.apply(heard, Urgency::default()).await?;
            if let Some(span) = heard.compute_span {
                timing.add(span);
            }
            rejected.extend(heard.rejected);
            for segment in heard.segments {
                unsent.extend([if segments.is_empty() { "" } else { " " }, &segment.text]);
                segments.push(segment);
            }
            // A slow client gets its text in larger pieces, and holds nothing up.
            if let Some(deltas) = deltas.as_ref().filter(|_| !has_separate_channels && !unsent.is_empty())
                && let Ok(permit) = deltas.try_reserve()
            {
                permit.send(std::mem::take(&mut unsent));
            }
        }
        let (samples, dropouts) = at_the_end.get().cloned().unwrap_or_default();
        let duration_s = media::seconds(samples);
        let mut transcript = Transcript { unread_s, ..speech.empty_transcript(&settings, duration_s) };
        transcript.fill(segments, rejected, &dropouts);
        let last = if has_separate_channels { transcript.text.clone() } else { unsent };
        if let Some(deltas) = deltas.filter(|_| !last.is_empty()) {
            deltas.send(last).await.ok();
        }
        Ok(Done { value: transcript, provenance: speech.provenance.clone(), timing })
    }
}

struct Reader {
    recording: Option<Recording>,
    segmenters: Segmenters,
    settled: VecDeque<media::Segment>,
}

impl Reader {
    fn next(&mut self, cancelled: &CancellationToken) -> Result<Option<media::Segment>> {
        while let Some(recording) = self.recording.as_mut().filter(|_| self.settled.is_empty()) {
            match recording.read()? {
                _ if cancelled.is_cancelled() => return Err(AudioError::Cancelled.into()),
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
