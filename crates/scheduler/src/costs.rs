//! How long a step takes, and so how much goes into one.

use serde::{Deserialize, Serialize};

pub const SPEECH_SLOTS: usize = 8;
pub const FULL_WINDOW_S: usize = 30;
/// The seconds of speech in an average segment.
pub const SEGMENT_S: f64 = 18.0;
/// The tokens that Whisper outputs for each second of Korean speech.
pub const TOKENS_PER_SECOND: f64 = 5.0;

/// The most crops and the most tokens of text in one step, whatever they cost. The memory plan sizes the workspace for
/// them.
pub const MAX_CROPS: usize = 32;
pub const MAX_TEXT_TOKENS: usize = 8192;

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

impl Work {
    /// The most units in a step of jobs that finish in one.
    pub(crate) fn max_units(self) -> usize {
        match self {
            Self::Crops => MAX_CROPS,
            Self::Texts => MAX_TEXT_TOKENS,
            Self::Encode | Self::Decode | Self::Llm => usize::MAX,
        }
    }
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
    /// The LLM's tokens that run on a LoRA adapter.
    pub adapter_tokens: f64,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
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

/// The cost model of each kind of step. `bench --json` saves it, and the aliases read what 0.1.0 saved.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Costs {
    /// Work is split into steps of about this length, which is the longest that live speech waits for its turn.
    pub step_ms: f64,
    #[serde(alias = "listen")]
    pub speech_encode: Cost,
    #[serde(alias = "spell")]
    pub speech_decode: Cost,
    pub crops: Cost,
    pub texts: Cost,
    /// The cost of a memory-bound LLM step. Its units are rows of logits, and its pairs are tokens of context.
    pub decode: Cost,
    /// The cost of a compute-bound LLM step, whose units are tokens. A step's matmuls take the longer of this and
    /// `decode`, and the attention terms of both are added.
    pub prefill: Cost,
    /// What LoRA adds to a step that has any adapter. Its units are the tokens that run on one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub adapters: Cost,
    /// Whether an LLM step computes [`padded_tokens`], as the fused step does.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pads_tokens: bool,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// The tokens that the fused step computes for a step of `tokens`: as few equal blocks of up to 64 as hold them, each a
/// multiple of 8. `vivad-ops` has the same rule.
pub fn padded_tokens(tokens: usize) -> usize {
    tokens.next_multiple_of(8 * tokens.div_ceil(64).max(1))
}

impl Costs {
    pub(crate) const FREE: Self = {
        let free = Cost { fixed_ms: 0.0, unit_ms: 0.0, pair_ms: 0.0 };
        Self {
            step_ms: 0.0,
            speech_encode: free,
            speech_decode: free,
            crops: free,
            texts: free,
            decode: free,
            prefill: free,
            adapters: free,
            pads_tokens: false,
        }
    };
    pub const GPU_STEP_MS: f64 = 120.0;
    /// The share of the device that live interviews may take.
    pub(crate) const LIVE_SHARE: f64 = 0.8;

    /// The tokens that the device computes for an LLM step of `tokens`.
    pub fn computed_tokens(&self, tokens: usize) -> usize {
        if self.pads_tokens { padded_tokens(tokens) } else { tokens }
    }

    pub fn of(&self, work: Work, load: Load) -> f64 {
        match work {
            Work::Encode => self.speech_encode.of(load),
            Work::Decode => self.speech_decode.of(load),
            Work::Crops => self.crops.of(load),
            Work::Texts => self.texts.of(load),
            Work::Llm => {
                let tokens = self.computed_tokens(load.units as usize) as f64;
                self.decode.line(load.logit_rows).max(self.prefill.line(tokens)) + self.beside_matmuls(load)
            }
        }
    }

    /// The most that the load can add to an LLM step, whatever else is in it.
    pub(crate) fn most_added_by(&self, load: Load) -> f64 {
        let matmuls = (self.decode.unit_ms * load.logit_rows).max(self.prefill.unit_ms * load.units);
        matmuls + self.beside_matmuls(load)
    }

    /// An LLM step's attention and LoRA.
    fn beside_matmuls(&self, load: Load) -> f64 {
        let lora = if load.adapter_tokens > 0.0 { self.adapters.line(load.adapter_tokens) } else { 0.0 };
        self.decode.pair_ms * load.context + self.prefill.pair_ms * load.pairs + lora
    }

    /// Corrects the costs from a measured step, to follow the device as it warms up or throttles. One odd step moves
    /// the estimate by 7% at most.
    pub(crate) fn observe(&mut self, work: Work, load: Load, milliseconds: f64) {
        let factor = (milliseconds / self.of(work, load).max(1e-6)).clamp(0.5, 2.0).powf(0.1);
        let costs: &mut [&mut Cost] = match work {
            Work::Encode => &mut [&mut self.speech_encode],
            Work::Decode => &mut [&mut self.speech_decode],
            Work::Crops => &mut [&mut self.crops],
            Work::Texts => &mut [&mut self.texts],
            Work::Llm => &mut [&mut self.decode, &mut self.prefill, &mut self.adapters],
        };
        for cost in costs {
            cost.fixed_ms *= factor;
            cost.unit_ms *= factor;
            cost.pair_ms *= factor;
        }
    }

    /// The most interviews whose work the device can keep up with. `replying` is the share of them that ask for
    /// replies, each of which is assumed to cost as much as a turn in the simulation.
    pub(crate) fn interviews_kept_up_with(&self, replying: f64) -> f64 {
        Self::LIVE_SHARE / self.interview_load(replying)
    }

    /// The device time to transcribe a segment of `seconds`, when decode steps are fully batched.
    pub(crate) fn transcription_ms(&self, seconds: f64) -> f64 {
        let token_ms = self.speech_decode.fixed_ms / SPEECH_SLOTS as f64 + self.speech_decode.unit_ms;
        self.speech_encode.of(Load::window(FULL_WINDOW_S)) + seconds * TOKENS_PER_SECOND * token_ms
    }

    /// The share of the device's time that one interview takes.
    pub fn interview_load(&self, replying: f64) -> f64 {
        const TURN_S: f64 = 40.0;
        const PROMPT_TOKENS: usize = 400;
        const REPLY_TOKENS: f64 = 60.0;
        const CONTEXT: usize = 3000;
        /// A busy device has about this many replies in a step.
        const BATCH: f64 = 8.0;
        let step = Load { units: BATCH, logit_rows: BATCH, context: BATCH * CONTEXT as f64, ..Load::default() };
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
            adapter_tokens: self.adapter_tokens + other.adapter_tokens,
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
