//! Random weights, seeded by each tensor's name, for checks and benchmarks that need no download.

use anyhow::Result;
use vivad_ops::{Weight, WeightType};

pub struct Seeded {
    pub matrices: WeightType,
    pub layers: usize,
    pub has_qkv_biases: bool,
    /// Tensors whose names end in one of these are multiplied by its factor.
    pub gains: Vec<(&'static str, f32)>,
}

impl Seeded {
    pub fn has_optional(&self, name: &str) -> bool {
        self.has_qkv_biases && ["q_proj.bias", "k_proj.bias", "v_proj.bias"].iter().any(|bias| name.ends_with(bias))
    }

    pub fn dtype(&self, name: &str, [rows, _]: [usize; 2]) -> WeightType {
        match self.matrices {
            _ if rows == 1 => WeightType::F32,
            WeightType::Q4K if self.gets_more_bits(name) => WeightType::Q6K,
            dtype => dtype,
        }
    }

    /// Q4_K_M uses Q6_K for the LM head, and for `v_proj` and `down_proj` in the first and last eighth of the layers
    /// and in every third layer between.
    fn gets_more_bits(&self, name: &str) -> bool {
        let eighth = self.layers / 8;
        match name.split('.').find_map(|part| part.parse::<usize>().ok()) {
            Some(layer) => {
                (name.contains("v_proj") || name.contains("down_proj"))
                    && (layer < eighth || layer >= 7 * self.layers / 8 || (layer - eighth) % 3 == 2)
            }
            None => name.starts_with("lm_head"),
        }
    }

    pub fn get(&self, name: &str, shape: [usize; 2]) -> Result<Weight> {
        if name.ends_with("encoder.embed_positions.weight") {
            return sinusoids(shape);
        }
        let seed = name.bytes().fold(17u64, |seed, byte| seed.wrapping_mul(1_000_003).wrapping_add(byte.into()));
        let (mean, spread) = match shape {
            [1, _] if name.ends_with("weight") => (1.0, 0.1),
            [1, _] => (0.0, 0.1),
            [_, columns] => (0.0, (columns as f32).sqrt().recip()),
        };
        let gain: f32 = self.gains.iter().filter(|(end, _)| name.ends_with(end)).map(|(_, gain)| gain).product();
        Ok(Weight::seeded(seed, self.dtype(name, shape), shape, gain * mean, gain * spread)?)
    }
}

/// Whisper's audio positions are not learnt, and some implementations compute them instead of reading them.
fn sinusoids([rows, columns]: [usize; 2]) -> Result<Weight> {
    let half = columns / 2;
    let value = |index: usize| {
        let angle = (index / columns) as f32 * 10_000f32.powf(-((index % half) as f32) / (half - 1) as f32);
        if index % columns < half { angle.sin() } else { angle.cos() }
    };
    Ok(Weight::from_values((0..rows * columns).map(value).collect(), columns, WeightType::F32)?)
}
