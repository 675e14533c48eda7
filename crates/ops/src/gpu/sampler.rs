//! What `kernels/sampler.cuh` reads and writes. The kernel trusts every index, so each is checked here.

use super::{
    Argument::{Int, Optional, Pointer},
    Gpu,
};
use crate::{LogprobOf, Penalty, Sample, SamplerRow};
use candle_core::{
    DType::{F16, U32},
    Result, Tensor, bail,
};
use std::collections::HashMap;

const THREADS: u32 = 512;
const NO_TOKEN: u32 = u32::MAX;
const SAMPLED_TOKEN: u32 = u32::MAX - 1;
/// The size of the kernel's `SamplerRow`.
const ROW_WORDS: usize = 9;

/// The most words that [`requests`] gives for so many rows, each with so many penalties.
pub fn capacity(rows: usize, vocabulary: usize, penalties: usize) -> usize {
    rows * (ROW_WORDS + vocabulary.div_ceil(32) + penalties * size_of::<Penalty>() / size_of::<u32>())
}

/// The rows, followed by their masks and penalties. A mask that many rows share is there once.
pub fn requests(rows: &[SamplerRow], vocabulary: usize) -> Result<Vec<u32>> {
    let mut words = vec![0; rows.len() * ROW_WORDS];
    let mut masks = HashMap::new();
    for (index, row) in rows.iter().enumerate() {
        if row.penalties.iter().any(|penalty| penalty.token as usize >= vocabulary) {
            bail!("a penalty is for a token that the model does not have");
        }
        let allowed = row.allowed.map_or(0, |bits| {
            *masks.entry(std::ptr::from_ref(bits)).or_insert_with(|| {
                let start = words.len();
                words.extend(bits);
                words.resize(start + vocabulary.div_ceil(32), 0);
                start as u32
            })
        });
        let own: [u32; ROW_WORDS] = [
            allowed,
            words.len() as u32,
            row.penalties.len() as u32,
            row.temperature.to_bits(),
            if (row.top_k as usize) < vocabulary { row.top_k } else { 0 },
            row.top_p.to_bits(),
            row.noise_key as u32,
            (row.noise_key >> 32) as u32,
            match row.logprob {
                LogprobOf::Nothing => NO_TOKEN,
                LogprobOf::Sampled => SAMPLED_TOKEN,
                LogprobOf::Token(token) => token,
            },
        ];
        words[index * ROW_WORDS..][..ROW_WORDS].copy_from_slice(&own);
        words.extend(bytemuck::cast_slice::<_, u32>(row.penalties));
    }
    Ok(words)
}

/// Requests of a fixed size, for rows that leave their logits as they are and need no scratch memory.
pub fn greedy_requests(rows: &[SamplerRow], vocabulary: usize) -> Result<Vec<u32>> {
    if rows.iter().any(|row| row.temperature != 0.0 || !row.penalties.is_empty()) {
        bail!("logits that must stay readable take no temperature and no penalty");
    }
    let mut words = requests(rows, vocabulary)?;
    words.resize(capacity(rows.len(), vocabulary, 0), 0);
    Ok(words)
}

/// `words` has the tokens of so many rows, and may go on with their log-probabilities.
pub fn results(words: &[u32], rows: usize) -> Vec<Option<Sample>> {
    let logprob = |row: usize| words.get(rows + row).copied().map_or(0.0, f32::from_bits);
    (0..rows).map(|row| (words[row] != NO_TOKEN).then(|| Sample { token: words[row], logprob: logprob(row) })).collect()
}

impl Gpu {
    /// Samples f16 logits, by what [`greedy_requests`] wrote.
    pub fn sample(&self, logits: &Tensor, requests: &Tensor) -> Result<Tensor> {
        let (rows, vocabulary) = logits.dims2()?;
        if requests.elem_count() != capacity(rows, vocabulary, 0) {
            bail!("the sampler's requests do not fit logits of {:?}", logits.shape());
        }
        // SAFETY: a block for each row reads its request, and writes its two results.
        unsafe {
            let results = self.output(2 * rows, U32)?;
            self.launch_sampler(&results, logits, None, requests, [rows, vocabulary, vocabulary])?;
            Ok(results)
        }
    }

    /// # Safety
    /// The tensors must hold so many rows, `stride` apart. Without `places`, no row may have a temperature.
    pub(super) unsafe fn launch_sampler(
        &self,
        results: &Tensor,
        logits: &Tensor,
        places: Option<&Tensor>,
        requests: &Tensor,
        [rows, vocabulary, stride]: [usize; 3],
    ) -> Result<()> {
        let kernel = if logits.dtype() == F16 { "sample_f16" } else { "sample" };
        let arguments = [
            Pointer(results, U32),
            Pointer(logits, logits.dtype()),
            Optional(places, F16),
            Pointer(requests, U32),
            Int(vocabulary),
            Int(stride),
        ];
        // SAFETY: the caller's promise.
        unsafe { self.launch(kernel, [rows, 1, 1], THREADS, &arguments) }
    }
}
