//! An ordinary forward pass as CUDA graphs, one for each shape, over one shared workspace.
//!
//! The pass is recorded as it is written, with each operation allocating its output. Those temporaries are then placed
//! in the workspace by their lifetimes, and the launches are pointed there. So a replay allocates nothing, and no model
//! needs a second forward pass. Between its inputs and its outputs, the pass may use only vivad's own kernels.

use super::{
    Gpu,
    graph::{Capture, Graph, refuse_in_capture},
    pinned::PinnedMemory,
};
use candle_core::{Context, DType, Error, Result, Tensor, bail};
use std::{ops::Range, sync::Arc};

const ALIGNMENT: usize = 256;

/// The recorded forward pass for one shape, before it is bound to a workspace.
pub struct Recording {
    capture: Capture,
    /// The (launch, argument slot) pairs that hold an offset into the workspace, and need its base address added.
    relocations: Vec<(usize, usize)>,
    inputs: Vec<Tensor>,
    outputs: Vec<Range<usize>>,
    workspace_bytes: usize,
}

pub struct GraphSet {
    passes: Vec<Pass>,
    workspace: Tensor,
    staging: PinnedMemory,
    gpu: Arc<Gpu>,
}

struct Pass {
    graph: Graph,
    inputs: Vec<Tensor>,
    /// The byte range of each output within the workspace.
    outputs: Vec<Range<usize>>,
}

/// An intermediate tensor or output that the forward pass allocated.
struct Temporary {
    bytes: usize,
    /// The tensor's lifetime: from the first launch that uses it to the last.
    launches: Range<usize>,
}

fn bytes_of(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}

/// First-fit allocation: each temporary gets the lowest offset at which it overlaps no earlier one that is alive at the
/// same time.
fn place(temporaries: &[Temporary]) -> Vec<usize> {
    let mut offsets: Vec<usize> = Vec::new();
    for new in temporaries {
        let is_alive = |old: &Temporary| old.launches.start < new.launches.end && new.launches.start < old.launches.end;
        let alive = temporaries.iter().zip(&offsets).filter(|(old, _)| is_alive(old));
        let mut taken: Vec<_> = alive.map(|(old, &offset)| offset..offset + old.bytes).collect();
        taken.sort_by_key(|range| range.start);
        let mut offset = 0;
        for range in taken {
            if offset + new.bytes > range.start {
                offset = offset.max(range.end.next_multiple_of(ALIGNMENT));
            }
        }
        offsets.push(offset);
    }
    offsets
}

impl Recording {
    /// `forward` reads `inputs`, which each replay fills anew, and gives the outputs.
    pub fn new<E: From<Error>>(
        gpu: &Gpu,
        inputs: Vec<Tensor>,
        forward: impl FnOnce() -> std::result::Result<Vec<Tensor>, E>,
    ) -> std::result::Result<Self, E> {
        let (capture, outputs) = Capture::with_temporaries(forward);
        Ok(Self::plan(gpu, capture, inputs, &outputs?)?)
    }

    fn plan(gpu: &Gpu, mut capture: Capture, inputs: Vec<Tensor>, outputs: &[Tensor]) -> Result<Self> {
        let made = capture.temporaries.take().unwrap_or_default();
        let starts = made.iter().map(|tensor| gpu.runtime.address(tensor)).collect::<Result<Vec<_>>>()?;
        let mut temporaries: Vec<_> =
            made.iter().map(|tensor| Temporary { bytes: bytes_of(tensor), launches: 0..0 }).collect();
        let owner = |address: u64| {
            (0..made.len())
                .find(|&index| (starts[index]..starts[index] + bytes_of(&made[index]) as u64).contains(&address))
        };

        let mut relocations = Vec::new();
        for (index, launch) in capture.launches.iter().enumerate() {
            for &slot in &launch.pointer_slots {
                let Some(owner) = owner(launch.arguments[slot]) else { continue };
                let launches = &mut temporaries[owner].launches;
                *launches = if launches.end == 0 { index } else { launches.start }..index + 1;
                relocations.push((index, slot));
            }
        }
        for output in outputs {
            let owner = owner(gpu.runtime.address(output)?).context("a graph's output is not from its own kernels")?;
            temporaries[owner].launches.end = usize::MAX;
        }

        let offsets = place(&temporaries);
        let offset_of =
            |address: u64| owner(address).map_or(0, |index| offsets[index] + (address - starts[index]) as usize);
        for &(launch, slot) in &relocations {
            let argument = &mut capture.launches[launch].arguments[slot];
            *argument = offset_of(*argument) as u64;
        }
        capture.tensors.retain(|_, tensor| gpu.runtime.address(tensor).ok().and_then(owner).is_none());
        let placed = |output: &Tensor| {
            let start = offset_of(gpu.runtime.address(output)?);
            Ok(start..start + bytes_of(output))
        };
        Ok(Self {
            capture,
            relocations,
            inputs,
            outputs: outputs.iter().map(placed).collect::<Result<_>>()?,
            workspace_bytes: offsets
                .iter()
                .zip(&temporaries)
                .map(|(offset, one)| offset + one.bytes)
                .max()
                .unwrap_or(0),
        })
    }
}

impl GraphSet {
    pub fn new(recordings: Vec<Recording>, gpu: &Arc<Gpu>) -> Result<Self> {
        let workspace_bytes = recordings.iter().map(|one| one.workspace_bytes).max().unwrap_or(0);
        let workspace = gpu.zeros(workspace_bytes, DType::U8)?;
        let base = gpu.runtime.address(&workspace)?;
        let mut staging_bytes = 0;
        let mut passes = Vec::new();
        for Recording { mut capture, relocations, inputs, outputs, .. } in recordings {
            relocations.into_iter().for_each(|(launch, slot)| capture.launches[launch].arguments[slot] += base);
            let input_bytes: usize = inputs.iter().map(bytes_of).sum();
            staging_bytes = staging_bytes.max(input_bytes).max(outputs.iter().map(Range::len).max().unwrap_or(0));
            passes.push(Pass { graph: gpu.instantiate(capture)?, inputs, outputs });
        }
        Ok(Self { passes, workspace, staging: PinnedMemory::new(staging_bytes.div_ceil(4), gpu)?, gpu: gpu.clone() })
    }

    /// Uploads the inputs, replays the graph, and gives its first output.
    ///
    /// # Safety
    /// Every index in the inputs must be in bounds for the tensors that the pass was recorded with.
    pub unsafe fn run(&mut self, pass: usize, inputs: &[&[u8]]) -> Result<&[u8]> {
        refuse_in_capture("a replay")?;
        let Pass { graph, inputs: tensors, outputs } =
            self.passes.get(pass).context("there is no graph of this shape")?;
        if !inputs.iter().map(|input| input.len()).eq(tensors.iter().map(bytes_of)) {
            bail!("the inputs do not have the shapes that the graph was recorded with");
        }
        let mut launch = || {
            let mut staging = self.staging.bytes();
            for (input, tensor) in inputs.iter().zip(tensors) {
                let (own, rest) = staging.split_at_mut(input.len());
                own.copy_from_slice(input);
                // SAFETY: the lengths are equal, and the staging memory next changes after the stream has passed this
                // copy.
                unsafe { self.gpu.runtime.upload(self.gpu.runtime.address(tensor)?, own) }?;
                staging = rest;
            }
            // SAFETY: the caller's promise.
            unsafe { self.gpu.replay(graph) }
        };
        let launched = launch();
        // `read` synchronises the stream, which is needed even if the launch failed.
        let first = self.read(pass, 0, 0..outputs[0].len());
        launched.and(first)
    }

    /// Downloads a byte range of one output. `pass` must be the one that ran last, because all share the workspace.
    pub fn read(&mut self, pass: usize, output: usize, bytes: Range<usize>) -> Result<&[u8]> {
        let place = self.passes.get(pass).and_then(|pass| pass.outputs.get(output));
        let place = place.filter(|place| bytes.end <= place.len()).context("the graph has no such output")?;
        let from = self.gpu.runtime.address(&self.workspace)? + (place.start + bytes.start) as u64;
        // SAFETY: the bytes lie within the workspace.
        unsafe { self.staging.download(from, bytes.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::{Temporary, place};

    #[test]
    fn temporaries_share_memory_only_once_the_earlier_one_is_dead() {
        let sizes_and_lives = [(300, 0..2), (256, 1..4), (512, 2..3), (600, 3..5), (10, 3..5)];
        let temporaries = sizes_and_lives.map(|(bytes, launches)| Temporary { bytes, launches });
        assert_eq!(place(&temporaries), [0, 512, 0, 768, 0]);
    }
}
