//! Launches the kernels of `kernels/lora.cuh`: two for a projection, however many adapters a batch has.

use super::{
    Argument::{Int, Pointer},
    Gpu,
    rows::ROW_THREADS,
};
use crate::Lora;
use candle_core::{
    DType::{F32, U32},
    Result, Tensor,
};

impl Gpu {
    pub fn lora_table(&self, tokens: &[Option<&Lora>]) -> Result<Tensor> {
        let mut table = Vec::with_capacity(4 * tokens.len());
        for adapter in tokens {
            let addresses = match adapter {
                Some(adapter) => [self.runtime.address(&adapter.values)?, self.runtime.address(&adapter.index)?],
                None => [0, 0],
            };
            table.extend(addresses.into_iter().flat_map(|address| [address as u32, (address >> 32) as u32]));
        }
        Tensor::from_iter(table, &self.device)
    }

    /// The caller keeps the table's adapters alive, and has checked that they fit. `rank` is the largest of their
    /// ranks.
    pub fn lora(&self, table: &Tensor, projection: usize, rank: usize, x: &Tensor, base: &Tensor) -> Result<Tensor> {
        let (tokens, inputs) = x.dims2()?;
        let outputs = base.dim(1)?;
        // SAFETY: the first launch writes each token's `middle` up to its own rank, which is all that the second
        // reads, and the second has a thread for each element of the output.
        unsafe {
            let middle = self.output((tokens, rank), F32)?;
            let output = self.output(base.shape(), F32)?;
            let shrink = [Pointer(&middle, F32), Pointer(x, F32), Pointer(table, U32), Int(projection), Int(inputs)];
            self.launch("lora_shrink_token", [tokens, rank, 1], ROW_THREADS, &shrink)?;
            let expand = [
                Pointer(&output, F32),
                Pointer(base, F32),
                Pointer(&middle, F32),
                Pointer(table, U32),
                Int(projection),
                Int(inputs),
                Int(outputs),
                Int(rank),
            ];
            self.launch(
                "lora_expand_token",
                [tokens, outputs.div_ceil(ROW_THREADS as usize), 1],
                ROW_THREADS,
                &expand,
            )?;
            Ok(output)
        }
    }
}
