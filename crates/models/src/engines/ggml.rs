//! Reads and validates the header and the vocabulary of a whisper.cpp model file.
//!
//! The file is walked to its end here, because whisper.cpp runs a file that is cut off in its last tensor or before its
//! first, and aborts the process on a type that it does not know.

use anyhow::{Context, Result, ensure};
use bytes::{Buf, Bytes};

const FILE_TYPES: [(u32, &str); 12] = [
    (0, "f32"),
    (1, "f16"),
    (2, "Q4_0"),
    (3, "Q4_1"),
    (7, "Q8_0"),
    (8, "Q5_0"),
    (9, "Q5_1"),
    (10, "Q2_K"),
    (11, "Q3_K"),
    (12, "Q4_K"),
    (13, "Q5_K"),
    (14, "Q6_K"),
];

/// One quantisation block of a tensor type.
struct Block {
    tensor_type: usize,
    values: usize,
    bytes: usize,
}

const BLOCKS: [Block; 12] = [
    Block { tensor_type: 0, values: 1, bytes: 4 },
    Block { tensor_type: 1, values: 1, bytes: 2 },
    Block { tensor_type: 2, values: 32, bytes: 18 },
    Block { tensor_type: 3, values: 32, bytes: 20 },
    Block { tensor_type: 6, values: 32, bytes: 22 },
    Block { tensor_type: 7, values: 32, bytes: 24 },
    Block { tensor_type: 8, values: 32, bytes: 34 },
    Block { tensor_type: 10, values: 256, bytes: 84 },
    Block { tensor_type: 11, values: 256, bytes: 110 },
    Block { tensor_type: 12, values: 256, bytes: 144 },
    Block { tensor_type: 13, values: 256, bytes: 176 },
    Block { tensor_type: 14, values: 256, bytes: 210 },
];
const CUT_OFF: &str = "it is cut off or damaged; download it again";

#[derive(Clone)]
pub struct Ggml {
    pub vocab_size: usize,
    pub audio_positions: usize,
    pub text_positions: usize,
    pub width: usize,
    pub heads: usize,
    pub encoder_layers: usize,
    pub decoder_layers: usize,
    pub precision: &'static str,
    /// Each token's bytes. The special tokens, whose ids follow these, are not stored in the file.
    pub pieces: Vec<Bytes>,
    pub bytes: usize,
}

struct Reader(Bytes);

impl Reader {
    fn numbers<const N: usize>(&mut self) -> Result<[usize; N]> {
        let mut bytes = self.take(4 * N)?;
        Ok([(); N].map(|()| bytes.get_u32_le() as usize))
    }

    fn take(&mut self, bytes: usize) -> Result<Bytes> {
        ensure!(bytes <= self.0.len(), CUT_OFF);
        Ok(self.0.split_to(bytes))
    }

    fn skip_tensor(&mut self) -> Result<()> {
        let [dimensions, name_bytes, kind] = self.numbers()?;
        ensure!(dimensions <= 4, CUT_OFF);
        let values =
            (0..dimensions).try_fold(1, |values, _| anyhow::Ok(self.numbers::<1>()?[0].saturating_mul(values)))?;
        let block = BLOCKS.into_iter().find(|block| block.tensor_type == kind).context(CUT_OFF)?;
        self.take((values / block.values).saturating_mul(block.bytes).saturating_add(name_bytes)).map(drop)
    }
}

impl Ggml {
    pub fn read(file: Bytes) -> Result<Self> {
        let bytes = file.len();
        let mut reader = Reader(file);
        let [_magic, vocab_size, audio_positions, width, heads, encoder_layers] = reader.numbers()?;
        let [text_positions, text_width, text_heads, decoder_layers, bins, file_type] = reader.numbers()?;
        let [filters, frequencies] = reader.numbers()?;
        ensure!(
            (width, heads, bins, frequencies) == (text_width, text_heads, filters, 201)
                && heads > 0
                && width % heads == 0,
            "it is a ggml file, but not of a Whisper model"
        );
        reader.take(4 * filters * frequencies)?;
        // `file_type / 1000` is the version of the quantisation format.
        let precision = FILE_TYPES.iter().find(|known| known.0 as usize == file_type % 1000);
        let precision = precision.with_context(|| format!("its type {file_type} is not one that whisper.cpp runs"))?.1;
        let [count] = reader.numbers()?;
        let piece = |_| reader.numbers().and_then(|[length]| reader.take(length));
        let pieces = (0..count).map(piece).collect::<Result<_>>()?;
        let mut tensors = 0;
        while !reader.0.is_empty() {
            reader.skip_tensor()?;
            tensors += 1;
        }
        ensure!(tensors == 11 + 15 * encoder_layers + 24 * decoder_layers, CUT_OFF);
        Ok(Self {
            vocab_size,
            audio_positions,
            text_positions,
            width,
            heads,
            encoder_layers,
            decoder_layers,
            precision,
            pieces,
            bytes,
        })
    }

    pub fn is_multilingual(&self) -> bool {
        self.vocab_size >= 51_865
    }

    /// whisper.cpp's caches in f16, its compute buffers, and the scratch for word times.
    pub fn workspace_bytes(&self) -> usize {
        let audio = self.audio_positions.next_multiple_of(256);
        let text = self.text_positions.next_multiple_of(256);
        let caches = 4 * self.width * (self.decoder_layers * (audio + text) + audio);
        let encoder = 4 * audio * (self.heads * audio + (16 + self.decoder_layers) * self.width);
        caches + encoder + 4 * text * (self.vocab_size + 24 * audio) + (128 << 20)
    }
}
