//! How long a step takes, and so how much goes into one.

use crate::{FULL_WINDOW_S, JobId, Part, SEGMENT_S, SPEECH_SLOTS, TOKENS_PER_SECOND};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Work {
    Crops,
    /// Whisper's encoder.
    Listen,
    /// One step of Whisper's decoder.
    Spell,
    Texts,
    Decode,
    Prefill,
}

#[derive(Clone, Copy, Default)]
pub struct Load {
    /// Seconds of window, sequences, crops or tokens.
    pub units: f64,
    /// Attention: a window's seconds squared, or a generation's new tokens times its length.
    pub pairs: f64,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Cost {
    pub fixed_ms: f64,
    pub unit_ms: f64,
    pub pair_ms: f64,
}

impl Cost {
    pub fn of(&self, load: Load) -> f64 {
        self.fixed_ms + self.unit_ms * load.units + self.pair_ms * load.pairs
    }

    /// Follows the device as it warms up or throttles. One odd step moves the estimate by 7% at most.
    pub(crate) fn observe(&mut self, load: Load, milliseconds: f64) {
        let factor = (milliseconds / self.of(load).max(1e-6)).clamp(0.5, 2.0).powf(0.1);
        *self =
            Self { fixed_ms: self.fixed_ms * factor, unit_ms: self.unit_ms * factor, pair_ms: self.pair_ms * factor };
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Costs {
    /// Work is split into steps of about this length, which is the longest that live speech waits for its turn.
    pub step_ms: f64,
    pub listen: Cost,
    pub spell: Cost,
    pub crops: Cost,
    pub texts: Cost,
    pub decode: Cost,
    pub prefill: Cost,
}

impl Costs {
    /// The t4 profile on a T4, computed from the card's arithmetic and bandwidth. They were not measured.
    pub const T4_ESTIMATE: Self = Self {
        step_ms: 120.0,
        listen: Cost { fixed_ms: 0.0, unit_ms: 3.2, pair_ms: 0.0211 },
        spell: Cost { fixed_ms: 2.0, unit_ms: 0.2, pair_ms: 0.0 },
        crops: Cost { fixed_ms: 1.7, unit_ms: 1.7, pair_ms: 0.0 },
        texts: Cost { fixed_ms: 1.7, unit_ms: 0.009, pair_ms: 0.0 },
        // 144 KiB of cache for each token of context, read at 240 GB/s.
        decode: Cost { fixed_ms: 27.5, unit_ms: 2.5, pair_ms: 0.000_614 },
        // 0.59 MFLOP for each pair of tokens, at 15 TFLOP/s.
        prefill: Cost { fixed_ms: 20.0, unit_ms: 0.9, pair_ms: 0.000_039 },
    };

    pub fn of(mut self, work: Work) -> Cost {
        *self.of_mut(work)
    }

    pub fn of_mut(&mut self, work: Work) -> &mut Cost {
        match work {
            Work::Listen => &mut self.listen,
            Work::Spell => &mut self.spell,
            Work::Crops => &mut self.crops,
            Work::Texts => &mut self.texts,
            Work::Decode => &mut self.decode,
            Work::Prefill => &mut self.prefill,
        }
    }

    /// With more interviews than this, speech would come in faster than the device can transcribe it.
    pub fn interview_capacity(&self) -> usize {
        /// The share of the device that live speech may take.
        const SHARE: f64 = 0.8;
        let token_ms = self.spell.fixed_ms / SPEECH_SLOTS as f64 + self.spell.unit_ms;
        let segment_ms = self.listen.of(Load::window(FULL_WINDOW_S)) + SEGMENT_S * TOKENS_PER_SECOND * token_ms;
        ((SHARE * SEGMENT_S * 1000.0 / segment_ms) as usize).max(1)
    }

    pub(crate) fn batch(&self, work: Work) -> Batch {
        let cost = self.of(work);
        // On a slow device a step runs over its length rather than spend most of it on the fixed part.
        Batch { cost, budget_ms: self.step_ms.max(2.0 * cost.fixed_ms), parts: Vec::new(), load: Load::default() }
    }
}

impl Load {
    pub fn units(units: usize) -> Self {
        Self { units: units as f64, pairs: 0.0 }
    }

    pub fn window(seconds: usize) -> Self {
        Self { units: seconds as f64, pairs: seconds.pow(2) as f64 }
    }

    pub fn tokens(past: usize, count: usize) -> Self {
        Self { units: count as f64, pairs: count as f64 * (past as f64 + count as f64 / 2.0) }
    }

    fn plus(self, other: Self) -> Self {
        Self { units: self.units + other.units, pairs: self.pairs + other.pairs }
    }
}

/// A step being filled.
pub(crate) struct Batch {
    cost: Cost,
    budget_ms: f64,
    pub parts: Vec<Part>,
    pub load: Load,
}

impl Batch {
    pub fn fits(&self, load: Load) -> bool {
        self.cost.of(self.load.plus(load)) <= self.budget_ms
    }

    /// Adds the part if it fits, or is the first.
    pub fn offer(&mut self, job: JobId, value: usize, load: Load) -> bool {
        let taken = self.parts.is_empty() || self.fits(load);
        if taken {
            self.parts.push(Part { job, value });
            self.load = self.load.plus(load);
        }
        taken
    }
}
