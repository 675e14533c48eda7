//! A container's audio track, packet by packet.

use super::{
    AudioError, Chunk, LONGEST_GAP_S, headers,
    movie::{AudioTrack, Index, Movie},
    repair::repaired,
    unread::Unread,
};
use bytes::Bytes;
use opus_pure::OpusMSDecoder;
use std::io::{self, Cursor, Read};
use symphonia::core::{
    codecs::audio::{
        AudioCodecParameters, AudioDecoder,
        well_known::{CODEC_ID_AAC, CODEC_ID_OPUS},
    },
    errors::Error,
    formats::{self, FormatReader, TrackType, probe::Hint},
    io::{MediaSource, MediaSourceStream, ReadOnlySource},
    packet::Packet,
    units::TimeBase,
};

const OPUS_RATE: u32 = 48_000;
/// The frames in the longest Opus packet, which lasts 120 ms.
const OPUS_FRAMES: usize = 5760;
/// A packet that starts this much later than the last one ended comes after a gap, which is given as silence.
const MIN_GAP_S: f64 = 0.2;
/// The demuxer is given up after this many errors in a row.
const MAX_ERRORS: usize = 1000;

pub(super) struct Container {
    format: Box<dyn FormatReader>,
    track: Track,
    /// Which of the file's audio tracks this is, from 0.
    number: usize,
    index: Index,
    /// The track in an MP4 file's index.
    indexed: Option<AudioTrack>,
    packets: u64,
    /// What an MP4 file's fragments add to the demuxer's times, which close up where one is missing.
    shift_s: f64,
    /// Where the last packet ended, in seconds.
    end_s: Option<f64>,
    /// A decoded chunk that is held back until the silence before it has been returned.
    delayed: Option<Chunk>,
    gap_s: f64,
    /// The bytes of the packets that failed to decode since the last good one.
    failed_bytes: usize,
    is_webm: bool,
    unread: Unread,
    decoded: bool,
    /// The latest decoding error. Damaged packets are skipped, so it is reported only if no packet can be decoded.
    damage: Option<AudioError>,
}

struct Track {
    id: u32,
    time_base: Option<TimeBase>,
    codec: Codec,
}

enum Codec {
    Symphonia {
        decoder: Box<dyn AudioDecoder>,
        /// The first packet of AAC is only the encoder's delay.
        priming: bool,
    },
    Opus {
        decoder: OpusMSDecoder,
        skip: usize,
    },
}

impl Container {
    /// Opens an audio track of a whole file. Beside a video or another track, times count from the file's start and not
    /// from the track's.
    pub fn open_file(file: Bytes, number: usize, unread: &Unread) -> Result<Self, AudioError> {
        // Seeking is offered only where it is needed: with it, the demuxer loses the end of a cut-off file.
        let mut this = if headers::has_index_last(&file) == Some(true) {
            let index = Index::default();
            index.known().movie = Movie::read(&file);
            Self::open(Cursor::new(file), number, index, unread).map_err(|error| match error {
                AudioError::UnknownFormat => AudioError::Damaged("the MP4 file ends before its index"),
                other => other,
            })?
        } else {
            Self::open_stream(&file.clone(), Cursor::new(file), number, unread)?
        };
        let has_video = this.index.known().movie.as_ref().is_some_and(|movie| movie.has_video);
        if has_video || this.tracks() > 1 || this.format.tracks().len() > 1 {
            this.end_s = Some(0.0);
        }
        Ok(this)
    }

    /// For a source that cannot seek. `start` is its first bytes.
    pub fn open_stream(
        start: &[u8],
        source: impl Read + Send + Sync + 'static,
        number: usize,
        unread: &Unread,
    ) -> Result<Self, AudioError> {
        let index = Index::default();
        let source = ReadOnlySource::new(repaired(start, source, number, &index, unread));
        Ok(Self { is_webm: headers::is_webm(start), ..Self::open(source, number, index, unread)? })
    }

    fn open(
        source: impl MediaSource + 'static,
        number: usize,
        index: Index,
        unread: &Unread,
    ) -> Result<Self, AudioError> {
        let stream = MediaSourceStream::new(Box::new(source), Default::default());
        let format =
            symphonia::default::get_probe().probe(&Hint::new(), stream, Default::default(), Default::default());
        let format = format.map_err(|error| match error {
            Error::DecodeError(cause) | Error::LimitError(cause) => AudioError::Damaged(cause),
            Error::Unsupported(cause) if cause.starts_with("wav:") => AudioError::Codec,
            _ => AudioError::UnknownFormat,
        })?;
        let indexed = index.known().movie.as_ref().and_then(|movie| movie.audio.get(number).cloned());
        Ok(Self {
            track: Track::of(&*format, number, indexed.as_ref())?,
            format,
            number,
            index,
            indexed,
            packets: 0,
            shift_s: 0.0,
            end_s: None,
            delayed: None,
            gap_s: 0.0,
            failed_bytes: 0,
            is_webm: false,
            unread: unread.clone(),
            decoded: false,
            damage: None,
        })
    }

    /// The file's audio tracks.
    pub fn tracks(&self) -> usize {
        let indexed = self.index.known().movie.as_ref().map(|movie| movie.audio.len());
        indexed.unwrap_or_else(|| audio_tracks(&*self.format).count())
    }

    pub fn read(&mut self) -> Result<Option<Chunk>, AudioError> {
        if self.delayed.is_none() {
            self.delayed = self.decode()?;
        }
        let Some(&Chunk { channels, rate, .. }) = self.delayed.as_ref().filter(|_| self.gap_s > 0.0) else {
            return Ok(self.delayed.take());
        };
        let seconds = self.gap_s.min(0.25);
        self.gap_s -= seconds;
        Chunk::new(vec![0.0; (seconds * f64::from(rate)) as usize * channels], channels, rate).map(Some)
    }

    /// The offsets of the first cluster and of the last chunk's, unless that was the silence before one.
    pub fn clusters(&self) -> Option<[u64; 2]> {
        if self.delayed.is_some() { None } else { self.index.known().clusters }
    }

    pub fn is_webm(&self) -> bool {
        self.is_webm
    }

    /// Consumes the rest of the file, and returns how many bytes that was.
    pub fn skip_rest(self: Box<Self>) -> usize {
        io::copy(&mut self.format.into_inner(), &mut io::sink()).unwrap_or(0) as usize
    }

    fn decode(&mut self) -> Result<Option<Chunk>, AudioError> {
        let mut errors = 0;
        loop {
            match self.format.next_packet() {
                Ok(Some(packet)) if packet.track_id != self.track.id => {}
                Ok(Some(packet)) => {
                    let start_s = self.time_of(&packet);
                    let shown_at_s = match (&self.indexed, start_s) {
                        (Some(track), Some(start_s)) => track.shown_at(start_s),
                        _ => start_s,
                    };
                    match self.track.codec.decode(&packet) {
                        // A packet that was edited out is still decoded, because the next depends on it.
                        _ if start_s.is_some() && shown_at_s.is_none() => {}
                        Err(damage @ (AudioError::Damaged(_) | AudioError::Codec)) => {
                            self.damage = Some(damage);
                            self.failed_bytes += packet.data.len();
                        }
                        chunk => return Ok(Some(self.place(&packet, shown_at_s, chunk?))),
                    }
                }
                // A chained Ogg file.
                Err(Error::ResetRequired) => {
                    self.track = Track::of(&*self.format, self.number, None)?;
                    self.end_s = None;
                }
                // Files of unknown length, and cut-off ones, end in an I/O error.
                Ok(None) | Err(Error::IoError(_)) => {
                    self.unread.add_bytes(std::mem::take(&mut self.failed_bytes));
                    return self.damage.take().filter(|_| !self.decoded).map_or(Ok(None), Err);
                }
                Err(_) if self.decoded && errors < MAX_ERRORS => errors += 1,
                Err(_) if self.decoded => return Err(AudioError::Damaged("its packets cannot be found")),
                Err(error) => return Err(cause(error)),
            }
        }
    }

    /// The time of the track's next packet, before any edit.
    fn time_of(&mut self, packet: &Packet) -> Option<f64> {
        let time_s = self.track.time_base?.calc_time_saturating(packet.pts).as_secs_f64();
        while let Some((_, start_s)) = self.index.known().fragments.pop_front_if(|(first, _)| *first <= self.packets) {
            self.shift_s = start_s - time_s;
        }
        self.packets += 1;
        Some(time_s + self.shift_s)
    }

    /// Notes any gap between the last packet and this one.
    fn place(&mut self, packet: &Packet, start_s: Option<f64>, chunk: Chunk) -> Chunk {
        // The repair counts what WebM and MP4 files have lost. Their other gaps are a muted microphone, or an edit.
        let gap_is_a_loss = std::mem::replace(&mut self.decoded, true) && !self.is_webm && self.indexed.is_none();
        self.unread.note_read(packet.data.len(), chunk.seconds());
        let jump_s = start_s.zip(self.end_s).map(|(start, end)| start - end);
        self.gap_s = jump_s.filter(|jump| (MIN_GAP_S..=LONGEST_GAP_S).contains(jump)).unwrap_or(0.0);
        let failed_bytes = std::mem::take(&mut self.failed_bytes);
        if self.gap_s > 0.0 && gap_is_a_loss {
            self.unread.add_seconds(self.gap_s);
        } else {
            self.unread.add_bytes(failed_bytes);
        }
        // A first packet may be only the encoder's delay, and so tells nothing of where the next starts.
        self.end_s = start_s.filter(|_| !chunk.samples.is_empty()).map(|start| start + chunk.seconds());
        chunk
    }
}

fn audio_tracks(format: &dyn FormatReader) -> impl Iterator<Item = &formats::Track> {
    format.tracks().iter().filter(|track| track.track_type() == Some(TrackType::Audio))
}

impl Track {
    /// The demuxer does not know a track of an unknown codec for audio, but an MP4 file's index does.
    fn of(format: &dyn FormatReader, number: usize, indexed: Option<&AudioTrack>) -> Result<Self, AudioError> {
        let track = match indexed {
            Some(indexed) => format.tracks().iter().find(|track| track.id == indexed.id),
            None => audio_tracks(format).nth(number),
        };
        let track = track.ok_or(AudioError::NoTrack)?;
        let parameters =
            track.codec_params.as_ref().and_then(|parameters| parameters.audio()).ok_or(AudioError::Codec)?;
        let channels = parameters.channels.as_ref().map_or(0, |channels| channels.count());
        if parameters.codec == CODEC_ID_AAC && channels > 2 {
            return Err(AudioError::AacChannels(channels));
        }
        let codec = match parameters.codec {
            CODEC_ID_OPUS => Codec::opus(parameters),
            _ => symphonia::default::get_codecs()
                .make_audio_decoder(parameters, &Default::default())
                .ok()
                .map(|decoder| Codec::Symphonia { decoder, priming: parameters.codec == CODEC_ID_AAC }),
        };
        Ok(Self { id: track.id, time_base: track.time_base, codec: codec.ok_or(AudioError::Codec)? })
    }
}

impl Codec {
    fn opus(parameters: &AudioCodecParameters) -> Option<Self> {
        let head: &[u8; 19] = parameters.extra_data.as_ref()?.first_chunk()?;
        // MP4 stores the header as version 0, in big-endian order.
        let skip = if head[8] == 0 { u16::from_be_bytes } else { u16::from_le_bytes }([head[10], head[11]]);
        Some(Self::Opus {
            decoder: OpusMSDecoder::new(OPUS_RATE as i32, head[9].into(), head[18]).ok()?,
            skip: skip.into(),
        })
    }

    fn decode(&mut self, packet: &Packet) -> Result<Chunk, AudioError> {
        let mut samples = Vec::new();
        match self {
            Self::Symphonia { decoder, priming } => {
                let buffer = decoder.decode(packet).map_err(cause)?;
                if !std::mem::take(priming) {
                    buffer.copy_to_vec_interleaved(&mut samples);
                }
                Chunk::new(samples, buffer.spec().channels().count(), buffer.spec().rate())
            }
            Self::Opus { decoder, skip } => {
                let channels = decoder.channels();
                samples.resize(OPUS_FRAMES * channels, 0.0);
                let frames = decoder.decode(&packet.data, OPUS_FRAMES, &mut samples);
                let frames = frames.map_err(|_| AudioError::Damaged("its Opus packets cannot be decoded"))?;
                let skipped = frames.min(*skip);
                *skip -= skipped;
                Chunk::new(samples[skipped * channels..frames * channels].to_vec(), channels, OPUS_RATE)
            }
        }
    }
}

fn cause(error: Error) -> AudioError {
    match error {
        Error::DecodeError(cause) | Error::LimitError(cause) => AudioError::Damaged(cause),
        Error::Unsupported(_) => AudioError::Codec,
        _ => AudioError::Damaged("a packet cannot be read"),
    }
}
