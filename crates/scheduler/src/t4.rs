//! What the t4 profile's steps should cost on a T4. These are estimates: no card has run them.
//!
//! The cards' figures come from tracing the sm_75 machine code through a cycle model of one multiprocessor. Each saving
//! that is taken off them names the count that it rests on. `benches/machine_code.py` gives those counts.

use crate::{Cost, Costs};

/// A T4 under load sits at its power cap, so its clock depends on its cooling.
#[derive(Clone, Copy, Debug)]
pub struct T4 {
    pub name: &'static str,
    pub clock_mhz: f64,
    pub gigabytes_a_second: f64,
    /// An LLM step that only reads the weights.
    weights_ms: f64,
    /// An LLM step that is bound by arithmetic: its fixed part, and what each token adds.
    arithmetic_ms: [f64; 2],
    /// Attention of three replies that share 1,500 tokens of an int8 cache.
    three_replies_ms: f64,
    /// Attention of 128 prompt tokens after 3,000, in the kernel for few tokens.
    prompt_attention_ms: f64,
    /// A full window in Whisper's encoder, in f16 and in W8A8.
    window_ms: [f64; 2],
    /// Eight crops in the ViT, in f16 and in W8A8.
    eight_crops_ms: [f64; 2],
}

/// The settings of a config that change what its steps cost.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct T4Settings {
    pub speech_is_w8a8: bool,
    pub vision_is_w8a8: bool,
    pub kv_token_bytes: u64,
}

impl T4Settings {
    pub const PROFILE: Self = Self { speech_is_w8a8: true, vision_is_w8a8: true, kv_token_bytes: 78_336 };
}

/// The device thread's own work, as `cargo bench --bench host` measures it on a Xeon at 2.6 GHz. The card waits for it.
/// Costs that are measured on a card include it already.
const HOST_STEP_MS: f64 = 0.05;
const HOST_TOKEN_MS: f64 = 0.01;
const HOST_WINDOW_MS: f64 = 0.3;
const HOST_CROP_MS: f64 = 0.3;

/// A kernel's launch leaves the memory idle for this long.
const LAUNCH_MS: f64 = 0.006;
const LAYERS: f64 = 36.0;

impl T4 {
    pub const HOT: Self = Self {
        name: "hot",
        clock_mhz: 650.0,
        gigabytes_a_second: 235.0,
        weights_ms: 23.6,
        arithmetic_ms: [10.5, 0.75],
        three_replies_ms: 2.75,
        prompt_attention_ms: 29.0,
        window_ms: [137.0, 92.0],
        eight_crops_ms: [20.3, 14.1],
    };
    pub const TYPICAL: Self = Self {
        name: "typical",
        clock_mhz: 800.0,
        gigabytes_a_second: 260.0,
        weights_ms: 21.0,
        arithmetic_ms: [9.0, 0.62],
        three_replies_ms: 2.35,
        prompt_attention_ms: 24.0,
        window_ms: [112.0, 75.0],
        eight_crops_ms: [16.6, 11.7],
    };
    pub const COOL: Self = Self {
        name: "cool",
        clock_mhz: 1100.0,
        gigabytes_a_second: 276.0,
        weights_ms: 19.2,
        arithmetic_ms: [8.6, 0.42],
        three_replies_ms: 2.05,
        prompt_attention_ms: 17.0,
        window_ms: [81.0, 57.0],
        eight_crops_ms: [12.3, 9.0],
    };

    #[allow(clippy::needless_update, reason = "a role that no turn uses needs no estimate")]
    pub const fn costs(&self, settings: T4Settings) -> Costs {
        let slower_clock = Self::TYPICAL.clock_mhz / self.clock_mhz;
        let slower_memory = Self::TYPICAL.gigabytes_a_second / self.gigabytes_a_second;
        let crop_ms = self.eight_crops_ms[settings.vision_is_w8a8 as usize] / 9.0;
        let decode_ms = if settings.speech_is_w8a8 { 1.45 } else { 1.8 };
        let [decode, prefill] = self.llm(settings.kv_token_bytes);
        Costs {
            step_ms: Costs::GPU_STEP_MS,
            speech_encode: self.speech_encode(settings.speech_is_w8a8),
            speech_decode: Cost {
                fixed_ms: decode_ms * slower_memory + HOST_STEP_MS,
                unit_ms: 0.16 * slower_memory,
                pair_ms: 0.0,
            },
            crops: Cost { fixed_ms: crop_ms, unit_ms: crop_ms + HOST_CROP_MS, pair_ms: 0.0 },
            texts: Cost { fixed_ms: 1.7 * slower_clock, unit_ms: 0.009 * slower_clock, pair_ms: 0.0 },
            decode,
            prefill,
            // Adapters add no kernel, so what is fixed is to read three of 87 MB.
            adapters: Cost {
                fixed_ms: 3.0 * 87.0 / self.gigabytes_a_second,
                unit_ms: 0.04 * slower_clock,
                pair_ms: 0.0,
            },
            pads_tokens: true,
            ..Costs::FREE
        }
    }

    const fn speech_encode(&self, is_w8a8: bool) -> Cost {
        // The trace had 1,186 issue cycles in a stage of the int8 matmul, 6,164 in its epilogue with GELU, and 1,713 in
        // a tile of attention. They now have 1,131, 2,971 and 1,561, which takes 8% off a layer. In f16 they cancel.
        let window_ms = if is_w8a8 { 0.92 * self.window_ms[1] } else { self.window_ms[0] };
        // Attention is a sixth of a full window's arithmetic, and a quarter of its time beside int8 matmuls.
        let attention = if is_w8a8 { 0.25 } else { 1.0 / 6.0 };
        Cost {
            fixed_ms: HOST_WINDOW_MS,
            unit_ms: window_ms * (1.0 - attention) / 30.0,
            pair_ms: window_ms * attention / 900.0,
        }
    }

    /// The costs of a step that is bound by memory, and of one that is bound by arithmetic.
    const fn llm(&self, kv_token_bytes: u64) -> [Cost; 2] {
        // A scheduler takes 5,300 tiles of weights in a step. The trace had 5,012 issue cycles in a Q4_K tile of 64
        // tokens, and there are now 4,870. Finishing the norm takes about 25 of those back. Smaller tiles save more.
        let saved_ms = 5300.0 * 117.0 / (1000.0 * self.clock_mhz);
        // The trace had no `prefill_attention`, which is one more launch in each layer.
        let fixed_ms = LAYERS * LAUNCH_MS + HOST_STEP_MS;
        // The three replies read as much as 7,000 tokens of context would.
        let context_ms = self.three_replies_ms / 7000.0 * kv_token_bytes as f64 / 78_336.0;
        // The trace had 2,576 issue cycles for 16 rows and 32 keys. `prefill_attention` has 1,605.
        let pair_ms = self.prompt_attention_ms / (128.0 * 3064.0) * 1605.0 / 2576.0;
        [
            Cost { fixed_ms: self.weights_ms + fixed_ms, unit_ms: 0.05, pair_ms: context_ms },
            Cost {
                fixed_ms: self.arithmetic_ms[0] - saved_ms + fixed_ms,
                unit_ms: self.arithmetic_ms[1] + HOST_TOKEN_MS,
                pair_ms,
            },
        ]
    }
}

impl Costs {
    /// The t4 profile on a typical T4.
    pub const T4_ESTIMATE: Self = T4::TYPICAL.costs(T4Settings::PROFILE);
}
