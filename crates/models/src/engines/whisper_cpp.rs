//! Whisper through whisper.cpp.

use super::{Ggml, Source, Speech, Transcriber, Transcription};
use anyhow::{Context, Result, ensure};
use vivad_ops::{Device, Target};
use whisper_rs::{
    DtwMode, DtwModelPreset, DtwParameters, FullParams, SamplingStrategy, WhisperContext, WhisperContextParameters,
    WhisperState, whisper_rs_sys as sys,
};

/// With fewer samples than this, whisper.cpp outputs no text or fails an assertion.
const MIN_SAMPLES: usize = 17_600;
/// At 220 tokens, whisper.cpp counts a text as failed instead of ending it.
const MAX_TOKENS: i32 = 218;

pub struct WhisperCpp {
    state: WhisperState,
    end: i32,
    threads: usize,
}

impl WhisperCpp {
    pub fn load(source: Source, header: &Ggml, device: &Device) -> Result<Self> {
        // With no logging feature, these hooks discard every line. Some lines would contain the transcript.
        whisper_rs::install_logging_hooks();
        let use_gpu = device.target() == Target::Cuda;
        ensure!(!use_gpu || finds_a_gpu(), "whisper.cpp finds no GPU; its CUDA runtime may be newer than the driver");
        let dtw_parameters = DtwParameters { mode: alignment_heads(header), ..DtwParameters::default() };
        // Flash attention does not keep the weights that word times come from.
        let parameters = WhisperContextParameters { use_gpu, flash_attn: false, gpu_device: 0, dtw_parameters };
        let context = match source {
            Source::File(path) => WhisperContext::new_with_params(path, parameters),
            Source::Memory(bytes) => WhisperContext::new_from_buffer_with_params(bytes, parameters),
        };
        let context = context.context("whisper.cpp refuses its tensors, or has no memory for them")?;
        Ok(Self { state: context.create_state()?, end: context.token_eot(), threads: device.cpu_threads() })
    }
}

/// Whether whisper.cpp sees a GPU. Without one, it would fall back to the CPU and only log that.
#[allow(unsafe_code, reason = "whisper-rs has no safe way to ask")]
fn finds_a_gpu() -> bool {
    // SAFETY: it takes a plain number, and the pointer that it returns is not followed.
    !unsafe { sys::ggml_backend_dev_by_type(sys::ggml_backend_dev_type_GGML_BACKEND_DEVICE_TYPE_GPU) }.is_null()
}

/// The model file does not list its alignment heads, so those of OpenAI's model of the same shape are used.
fn alignment_heads(header: &Ggml) -> DtwMode<'static> {
    use DtwModelPreset::*;
    let model_preset = match (header.width, header.decoder_layers, header.vocab_size) {
        (384, 4, 51_864) => TinyEn,
        (384, 4, _) => Tiny,
        (512, 6, 51_864) => BaseEn,
        (512, 6, _) => Base,
        (768, 12, 51_864) => SmallEn,
        (768, 12, _) => Small,
        (1024, 24, 51_864) => MediumEn,
        (1024, 24, _) => Medium,
        (1280, 32, 51_865) => LargeV2,
        (1280, 32, _) => LargeV3,
        (1280, 4, _) => LargeV3Turbo,
        _ => return DtwMode::TopMost { n_top: 1 },
    };
    DtwMode::ModelPreset { model_preset }
}

impl Transcriber for WhisperCpp {
    fn transcribe(&mut self, speech: Speech) -> Result<Transcription> {
        let prompt: Vec<_> = speech.prompt.iter().map(|&token| token as i32).collect();
        let mut params = FullParams::new(SamplingStrategy::Greedy { best_of: 1 });
        params.set_n_threads(self.threads as i32);
        params.set_language(speech.language.and_then(|id| whisper_rs::get_lang_str(id as i32)));
        params.set_tokens(&prompt);
        params.set_audio_ctx(speech.positions as i32);
        params.set_max_tokens(MAX_TOKENS);
        params.set_no_context(true);
        params.set_no_timestamps(true);
        params.set_suppress_nst(true);
        params.set_print_progress(false);
        params.set_print_realtime(false);
        // Temperature fallback and the no-speech check are off: vivad has detected speech already, and cuts repetition
        // loops afterwards.
        params.set_temperature_inc(0.0);
        params.set_entropy_thold(0.0);
        params.set_no_speech_thold(1.0);
        let mut samples = speech.samples.to_vec();
        samples.resize(samples.len().max(MIN_SAMPLES), 0.0);
        self.state.full(params, &samples)?;

        let language = speech.language.unwrap_or(self.state.full_lang_id_from_state() as u32);
        let mut written = Transcription { language, starts: vec![0], ..Transcription::default() };
        for segment in self.state.as_iter() {
            let tokens = (0..segment.n_tokens()).filter_map(|index| Some(segment.get_token(index)?.token_data()));
            for token in tokens.filter(|token| token.id < self.end) {
                written.tokens.push(token.id as u32);
                written.logprobs.push(token.plog);
                // This is the token's end in hundredths of a second, or -1.
                written.starts.extend(usize::try_from(token.t_dtw).map(|end| end / 2));
            }
        }
        Ok(Transcription { is_truncated: written.tokens.len() > MAX_TOKENS as usize, ..written })
    }

    fn encode(&mut self, samples: &[f32]) -> Result<()> {
        self.state.pcm_to_mel(samples, self.threads)?;
        Ok(self.state.encode(0, self.threads)?)
    }

    fn decode(&mut self, token: u32, past: usize) -> Result<Vec<f32>> {
        self.state.decode(&[token as i32], past, self.threads)?;
        Ok(self.state.get_logits()?.to_vec())
    }
}
