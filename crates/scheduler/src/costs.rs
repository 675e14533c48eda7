//! How long a step takes, and so how much goes into one.

use crate::{FULL_WINDOW_S, SEGMENT_S, SPEECH_SLOTS, TOKENS_PER_SECOND};
use serde::{Deserialize, Serialize};

/// The share of the device that live interviews may take.
const LIVE_SHARE: f64 = 0.8;

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Work {
    Crops,
    /// Whisper's encoder.
    Encode,
    /// One step of Whisper's decoder.
    Decode,
    Texts,
    Llm,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    /// The step's size: seconds of audio for `Encode`, sequences for `Decode`, crops for `Crops`, and otherwise tokens.
    pub units: f64,
    /// Attention's arithmetic: a window's seconds squared, or the LLM's pairs of a new token and an earlier one.
    pub pairs: f64,
    /// The LLM's rows of logits.
    pub logit_rows: f64,
    /// The tokens of KV cache that the LLM reads.
    pub context: f64,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Cost {
    pub fixed_ms: f64,
    pub unit_ms: f64,
    pub pair_ms: f64,
}

impl Cost {
    pub fn of(&self, load: Load) -> f64 {
        self.line(load.units) + self.pair_ms * load.pairs
    }

    fn line(&self, units: f64) -> f64 {
        self.fixed_ms + self.unit_ms * units
    }
}

/// The cost model of each kind of step. `bench --json` saves it, so the names in JSON must stay as they are.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Costs {
    /// Work is split into steps of about this length, which is the longest that live speech waits for its turn.
    pub step_ms: f64,
    #[serde(rename = "listen")]
    pub speech_encode: Cost,
    #[serde(rename = "spell")]
    pub speech_decode: Cost,
    pub crops: Cost,
    pub texts: Cost,
    /// The cost of a memory-bound LLM step. Its units are rows of logits, and its pairs are tokens of context.
    pub decode: Cost,
    /// The cost of a compute-bound LLM step, whose units are tokens. A step's matmuls take the longer of this and
    /// `decode`, and the attention terms of both are added.
    pub prefill: Cost,
}

impl Costs {
    /// The estimated bytes of KV cache that attention reads in a millisecond on a T4.
    pub const T4_KV_BYTES_A_MS: f64 = 240e6;

    /// The t4 profile on a T4, on the fused step. These costs were computed, not measured; `docs/performance.md` says
    /// how.
    pub const T4_ESTIMATE: Self = Self {
        step_ms: 120.0,
        speech_encode: Cost { fixed_ms: 0.0, unit_ms: 3.2, pair_ms: 0.0211 },
        speech_decode: Cost { fixed_ms: 2.0, unit_ms: 0.2, pair_ms: 0.0 },
        crops: Cost { fixed_ms: 1.7, unit_ms: 1.7, pair_ms: 0.0 },
        texts: Cost { fixed_ms: 1.7, unit_ms: 0.009, pair_ms: 0.0 },
        // 4.67 GB of weights at 250 GB/s, and 363 kernels that each idle the memory for 6 µs. A token of int8 cache
        // has 78,336 bytes.
        decode: Cost { fixed_ms: 21.0, unit_ms: 0.05, pair_ms: 78_336.0 / Self::T4_KV_BYTES_A_MS },
        // A token is 13.9 GFLOP at a throttled 22 TFLOP/s, and dequantising adds an eighth. A query-key pair is 0.59
        // MFLOP at 12 TFLOP/s.
        prefill: Cost { fixed_ms: 7.0, unit_ms: 0.72, pair_ms: 0.000_049 },
    };

    pub fn of(&self, work: Work, load: Load) -> f64 {
        match work {
            Work::Encode => self.speech_encode.of(load),
            Work::Decode => self.speech_decode.of(load),
            Work::Crops => self.crops.of(load),
            Work::Texts => self.texts.of(load),
            Work::Llm => {
                self.decode.line(load.logit_rows).max(self.prefill.line(load.units)) + self.llm_attention(load)
            }
        }
    }

    /// The most that the load can add to an LLM step, whatever else is in it.
    pub(crate) fn most_added_by(&self, load: Load) -> f64 {
        let matmuls = (self.decode.unit_ms * load.logit_rows).max(self.prefill.unit_ms * load.units);
        matmuls + self.llm_attention(load)
    }

    fn llm_attention(&self, load: Load) -> f64 {
        self.decode.pair_ms * load.context + self.prefill.pair_ms * load.pairs
    }

    /// Corrects the costs from a measured step, to follow the device as it warms up or throttles. One odd step moves
    /// the estimate by 7% at most.
    pub(crate) fn observe(&mut self, work: Work, load: Load, milliseconds: f64) {
        let factor = (milliseconds / self.of(work, load).max(1e-6)).clamp(0.5, 2.0).powf(0.1);
        let costs = match work {
            Work::Encode => vec![&mut self.speech_encode],
            Work::Decode => vec![&mut self.speech_decode],
            Work::Crops => vec![&mut self.crops],
            Work::Texts => vec![&mut self.texts],
            Work::Llm => vec![&mut self.decode, &mut self.prefill],
        };
        for cost in costs {
            cost.fixed_ms *= factor;
            cost.unit_ms *= factor;
            cost.pair_ms *= factor;
        }
    }

    /// The most interviews whose work the device can keep up with. `replying` is the share of them that ask for
    /// replies, each of which is assumed to cost as much as a turn in the simulation.
    pub fn interview_capacity(&self, replying: f64) -> usize {
        ((LIVE_SHARE / self.interview_load(replying)) as usize).max(1)
    }

    /// The most interviews for which draft transcripts are worth running. With more, drafts would be encoded and never
    /// finished, and each such window could delay an answer that has ended.
    pub fn draft_capacity(&self, replying: f64) -> usize {
        /// A draft is due about this often, for about this much speech.
        const DRAFT_PERIOD_S: f64 = 5.0;
        const DRAFT_S: f64 = 10.0;
        let draft_load = self.transcription_ms(DRAFT_S) / (1000.0 * DRAFT_PERIOD_S);
        ((LIVE_SHARE / (self.interview_load(replying) + draft_load)) as usize).max(1)
    }

    /// The device time to transcribe a segment of `seconds`, when decode steps are fully batched.
    fn transcription_ms(&self, seconds: f64) -> f64 {
        let token_ms = self.speech_decode.fixed_ms / SPEECH_SLOTS as f64 + self.speech_decode.unit_ms;
        self.speech_encode.of(Load::window(FULL_WINDOW_S)) + seconds * TOKENS_PER_SECOND * token_ms
    }

    /// The share of the device's time that one interview takes.
    fn interview_load(&self, replying: f64) -> f64 {
        const TURN_S: f64 = 40.0;
        const PROMPT_TOKENS: usize = 400;
        const REPLY_TOKENS: f64 = 60.0;
        const CONTEXT: usize = 3000;
        /// A busy device has about this many replies in a step.
        const BATCH: f64 = 8.0;
        let step = Load { units: BATCH, logit_rows: BATCH, context: BATCH * CONTEXT as f64, pairs: 0.0 };
        let turn_ms = self.of(Work::Llm, Load::more_tokens(CONTEXT, PROMPT_TOKENS))
            + REPLY_TOKENS * self.of(Work::Llm, step) / BATCH;
        (self.transcription_ms(SEGMENT_S) / SEGMENT_S + replying * turn_ms / TURN_S) / 1000.0
    }

    pub(crate) fn budget(&self, work: Work) -> Budget {
        // On a slow device a step runs over its length rather than spend most of it on the fixed part.
        let limit_ms = self.step_ms.max(2.0 * self.of(work, Load::default()));
        Budget { costs: *self, work, limit_ms, load: Load::default() }
    }
}

impl Load {
    pub fn units(units: usize) -> Self {
        Self { units: units as f64, ..Self::default() }
    }

    pub fn window(seconds: usize) -> Self {
        Self { pairs: seconds.pow(2) as f64, ..Self::units(seconds) }
    }

    /// The load of a sequence's first token in a step, which pays for reading `context` tokens of KV cache.
    pub fn first_token(context: usize) -> Self {
        Self { context: context as f64, ..Self::units(1) }
    }

    /// The load of `count` more tokens of a sequence in the same step, which attend to `past` earlier tokens.
    pub fn more_tokens(past: usize, count: usize) -> Self {
        Self { pairs: count as f64 * (past as f64 + count as f64 / 2.0), ..Self::units(count) }
    }

    pub fn with_logits(self) -> Self {
        Self { logit_rows: self.logit_rows + 1.0, ..self }
    }
}

impl std::ops::Add for Load {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            units: self.units + other.units,
            pairs: self.pairs + other.pairs,
            logit_rows: self.logit_rows + other.logit_rows,
            context: self.context + other.context,
        }
    }
}

/// The time budget of a step that is being filled.
pub(crate) struct Budget {
    pub costs: Costs,
    work: Work,
    pub limit_ms: f64,
    pub load: Load,
}

impl Budget {
    pub fn milliseconds_with(&self, load: Load) -> f64 {
        self.costs.of(self.work, self.load + load)
    }

    pub fn fits(&self, load: Load) -> bool {
        self.milliseconds_with(load) <= self.limit_ms
    }

    pub fn spend(&mut self, load: Load) {
        self.load = self.load + load;
    }

    /// Adds the load if it fits the budget or the step is still empty. Returns whether it was added.
    pub fn offer(&mut self, load: Load) -> bool {
        let taken = self.load.units == 0.0 || self.fits(load);
        if taken {
            self.spend(load);
        }
        taken
    }
}
