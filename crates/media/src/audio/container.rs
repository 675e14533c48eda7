//! A container's audio track, packet by packet.

use super::{AudioError, Chunk};
use opus_pure::OpusMSDecoder;
use symphonia::core::{
    codecs::audio::{
        AudioCodecParameters, AudioDecoder,
        well_known::{CODEC_ID_AAC, CODEC_ID_OPUS},
    },
    errors::Error,
    formats::{FormatReader, TrackType, probe::Hint},
    io::{MediaSource, MediaSourceStream},
    packet::Packet,
};

const OPUS_RATE: u32 = 48_000;
/// 120 ms, the longest packet.
const OPUS_FRAMES: usize = 5760;

pub(super) struct Container {
    format: Box<dyn FormatReader>,
    track: u32,
    codec: Codec,
    decoded: bool,
    /// Damaged packets are skipped. This is reported only if there is no sound one.
    damage: Option<AudioError>,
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
    pub fn open(source: impl MediaSource + 'static) -> Result<Self, AudioError> {
        let stream = MediaSourceStream::new(Box::new(source), Default::default());
        let format =
            symphonia::default::get_probe().probe(&Hint::new(), stream, Default::default(), Default::default());
        let format = format.map_err(|error| match error {
            Error::DecodeError(cause) | Error::LimitError(cause) => AudioError::Damaged(cause),
            _ => AudioError::UnknownFormat,
        })?;
        let (track, codec) = Codec::of_track(&*format)?;
        Ok(Self { format, track, codec, decoded: false, damage: None })
    }

    pub fn read(&mut self) -> Result<Option<Chunk>, AudioError> {
        loop {
            match self.format.next_packet() {
                Ok(Some(packet)) if packet.track_id != self.track => {}
                Ok(Some(packet)) => match self.codec.decode(&packet) {
                    Err(damage @ (AudioError::Damaged(_) | AudioError::Codec)) => self.damage = Some(damage),
                    chunk => {
                        self.decoded = true;
                        return chunk.map(Some);
                    }
                },
                // A chained Ogg file.
                Err(Error::ResetRequired) => (self.track, self.codec) = Codec::of_track(&*self.format)?,
                // Files of unknown length, and cut-off ones, end in an I/O error.
                Ok(None) | Err(Error::IoError(_)) => {
                    return self.damage.take().filter(|_| !self.decoded).map_or(Ok(None), Err);
                }
                Err(error) => return Err(cause(error)),
            }
        }
    }
}

impl Codec {
    fn of_track(format: &dyn FormatReader) -> Result<(u32, Self), AudioError> {
        let track = format.default_track(TrackType::Audio).ok_or(AudioError::NoTrack)?;
        let parameters =
            track.codec_params.as_ref().and_then(|parameters| parameters.audio()).ok_or(AudioError::Codec)?;
        let codec = match parameters.codec {
            CODEC_ID_OPUS => Self::opus(parameters),
            _ => symphonia::default::get_codecs()
                .make_audio_decoder(parameters, &Default::default())
                .ok()
                .map(|decoder| Self::Symphonia { decoder, priming: parameters.codec == CODEC_ID_AAC }),
        };
        Ok((track.id, codec.ok_or(AudioError::Codec)?))
    }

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
                Chunk::mix(&samples, buffer.spec().channels().count(), buffer.spec().rate())
            }
            Self::Opus { decoder, skip } => {
                let channels = decoder.channels();
                samples.resize(OPUS_FRAMES * channels, 0.0);
                let frames = decoder.decode(&packet.data, OPUS_FRAMES, &mut samples);
                let frames = frames.map_err(|_| AudioError::Damaged("its Opus packets cannot be decoded"))?;
                let skipped = frames.min(*skip);
                *skip -= skipped;
                Chunk::mix(&samples[skipped * channels..frames * channels], channels, OPUS_RATE)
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
