//! Times a small and a large step of each kind, which also warms the device up.

use anyhow::Result;
use std::time::Instant;
use vivad_models::{
    engines::{ImageEncoder, TextEncoder, Transcriber},
    llm, whisper,
};
use vivad_ops::{BLOCK_TOKENS, Device, KernelPath, Lora, LoraWeights};
use vivad_scheduler::{Cost, Costs, FULL_WINDOW_S, Load, SEGMENT_S, TOKENS_PER_SECOND};

/// A CPU gets smaller steps than a card, and times each once, so that it starts in seconds.
#[derive(Clone, Copy)]
pub struct Calibration {
    on_card: bool,
}

impl Calibration {
    pub fn of(device: &Device) -> Self {
        Self { on_card: device.card().is_some() }
    }

    fn sizes(self, cpu: [usize; 2], card: [usize; 2]) -> [usize; 2] {
        if self.on_card { card } else { cpu }
    }

    /// A GPU's first run of a shape loads kernels and grows buffers, so it gets more than one.
    fn time<T>(self, mut step: impl FnMut() -> Result<T>) -> Result<f64> {
        (0..if self.on_card { 3 } else { 1 }).try_fold(f64::INFINITY, |best, _| {
            let start = Instant::now();
            step()?;
            Ok(best.min(start.elapsed().as_secs_f64() * 1000.0))
        })
    }

    fn line<T>(self, [few, many]: [usize; 2], mut step: impl FnMut(usize) -> Result<T>) -> Result<Cost> {
        step(few)?;
        let long = self.time(|| step(many))?;
        let short = self.time(|| step(few))?;
        let average = long / many as f64;
        let unit_ms = ((long - short) / (many - few) as f64).clamp(average / 10.0, average);
        Ok(Cost { fixed_ms: long - unit_ms * many as f64, unit_ms, pair_ms: 0.0 })
    }

    pub fn speech(self, model: &whisper::Whisper, cache: &mut whisper::Cache, costs: &mut Costs) -> Result<()> {
        const POSITIONS_A_SECOND: usize = 50;
        let config = model.config();
        let second = POSITIONS_A_SECOND * whisper::FRAMES_PER_POSITION * config.num_mel_bins;
        let [few, many] = self.sizes([1, 3], [10, 30]);
        let mut encode =
            self.line([few, many], |seconds| model.encode_into(cache, &[(0, &vec![0.0; seconds * second])]))?;
        // Attention's share of the arithmetic grows with the window, by this much for each second of it.
        let growth = POSITIONS_A_SECOND as f64 / (6 * config.d_model) as f64;
        encode.unit_ms /= 1.0 + growth * (few + many) as f64;
        encode.pair_ms = encode.unit_ms * growth;
        costs.speech_encode = encode;

        let sequence = |slot| whisper::Sequence::new(slot, config.max_source_positions, 0, &[0]);
        costs.speech_decode = self.line(self.sizes([1, 3], [1, 8]), |count| {
            model.decode(cache, &(0..count).map(sequence).collect::<Vec<_>>())
        })?;
        Ok(())
    }

    /// The cost of speech on an external engine. A window's cost includes decoding an average segment token by token,
    /// so that admission and step sizes count that too.
    pub fn external_speech(self, model: &mut dyn Transcriber) -> Result<Cost> {
        let window_ms = self.time(|| model.encode(&[0.0; vivad_media::SAMPLE_RATE]))?;
        model.decode(0, 0)?;
        let token_ms = self.time(|| (1..=4).try_for_each(|past| model.decode(0, past).map(drop)))? / 4.0;
        Ok(Cost {
            unit_ms: (window_ms + SEGMENT_S * TOKENS_PER_SECOND * token_ms) / FULL_WINDOW_S as f64,
            ..Cost::default()
        })
    }

    pub fn vision(self, model: &mut dyn ImageEncoder) -> Result<Cost> {
        let image = vec![0.0; 3 * model.config().image_size.pow(2)];
        self.line(self.sizes([1, 2], [1, 16]), |count| model.encode(&vec![&image[..]; count]))
    }

    pub fn embedding(self, model: &mut dyn TextEncoder) -> Result<Cost> {
        self.line(self.sizes([16, 128], [64, 2048]), |tokens| model.encode(&vec![&[0; 16][..]; tokens / 16]))
    }

    /// Measures prefill and decode. It overwrites KV blocks, so no generation may hold one yet.
    pub fn llm(
        self,
        model: &llm::Llm,
        cache: &mut llm::Cache,
        blocks: usize,
        device: &Device,
        costs: &mut Costs,
    ) -> Result<()> {
        let past = 1024.min(model.config().context / 2);
        let mut step = |sequences: usize, tokens: usize, past: usize, adapter: Option<&Lora>| {
            let tables = block_tables(sequences, past + tokens, blocks);
            let outputs = &[tokens - 1];
            let tokens = &vec![0; tokens];
            let sequences = tables.iter().map(|blocks| llm::Sequence { tokens, past, blocks, adapter, outputs });
            model.greedy(cache, &sequences.collect::<Vec<_>>())
        };
        let batches = self.sizes([1, 4], [1, 8]);
        let prompts = self.sizes([8, 32], [64, 256]);
        let mut decode = self.line(batches, |count| step(count, 1, 0, None))?;
        let mut prefill = self.line(prompts, |tokens| step(1, tokens, 0, None))?;
        // On a CPU adapters add a few percent, which the corrections after each step cover.
        if self.on_card && model.options().max_lora_rank > 0 {
            let adapter = Some(&blank_adapter(model.config(), device)?);
            let one_ms = self.time(|| step(1, 1, 0, adapter))? - decode.of(Load::units(1));
            let many_ms = self.time(|| step(1, prompts[0], 0, adapter))? - prefill.of(Load::units(prompts[0]));
            let fixed_ms = one_ms.max(0.0);
            costs.adapters =
                Cost { fixed_ms, unit_ms: (many_ms - fixed_ms).max(0.0) / prompts[0] as f64, pair_ms: 0.0 };
        }
        for (cost, sequences, tokens) in [(&mut decode, batches[1], 1), (&mut prefill, 1, prompts[1])] {
            let extra = self.time(|| step(sequences, tokens, past, None))? - cost.of(Load::units(sequences * tokens));
            cost.pair_ms = extra.max(0.0) / (sequences * tokens * past) as f64;
        }
        costs.decode = decode;
        costs.prefill = prefill;
        costs.pads_tokens = model.options().kernels != KernelPath::Plain;
        Ok(())
    }
}

/// An adapter of zeros on every projection. Its rank is 1, so that it needs no slot. It takes as many launches as any,
/// and on the fused path as much arithmetic as a rank of 16.
fn blank_adapter(config: &llm::Config, device: &Device) -> Result<Lora> {
    let blank = |[outputs, inputs]: [usize; 2]| {
        Some(LoraWeights { rank: 1, lora_a: vec![0.0; inputs], lora_b: vec![0.0; outputs] })
    };
    Ok(Lora::new(config.shapes().repeat(config.layers).into_iter().map(blank).collect(), device)?)
}

/// Gives each sequence KV blocks of its own, as far as the pool has them. Where it has too few, no two tables start
/// alike, because cascade attention would read a shared prefix only once.
pub fn block_tables(sequences: usize, tokens: usize, pool: usize) -> Vec<Vec<u32>> {
    let each = tokens.div_ceil(BLOCK_TOKENS);
    let table = |sequence| (0..each).map(|block| ((block * sequences + sequence) % pool) as u32).collect();
    (0..sequences).map(table).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_scheduler_pads_a_step_as_the_fused_path_does() {
        for tokens in 1..=vivad_scheduler::MAX_LLM_TOKENS {
            assert_eq!(vivad_scheduler::padded_tokens(tokens), vivad_ops::padded_tokens(tokens), "{tokens}");
        }
    }

    #[test]
    fn calibrated_sequences_share_no_prefix() {
        assert_eq!(super::block_tables(2, 40, 100), [[0, 2, 4], [1, 3, 5]]);
        assert_eq!(super::block_tables(2, 40, 4), [[0, 2, 0], [1, 3, 1]]);
    }
}
