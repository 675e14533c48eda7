//! CUDA graphs: launches are recorded once, and replayed with one call.
//!
//! Recording happens here and not on the stream, so that another thread's upload can never end up in a graph, and so
//! that a pass's temporaries can be moved before it becomes one.

use super::Gpu;
use candle_core::{Result, Tensor, TensorId, bail};
use std::{cell::RefCell, collections::HashMap};

pub(super) struct Launch {
    pub kernel: String,
    pub grid: [u32; 3],
    pub threads: u32,
    pub arguments: Vec<u64>,
    /// Which of the arguments are addresses.
    pub pointer_slots: Vec<usize>,
}

pub(super) trait Replay: Send {
    /// # Safety
    /// Each recorded launch must meet the conditions of `Runtime::launch`.
    unsafe fn replay(&self) -> Result<()>;
}

pub(super) struct Graph {
    instance: Box<dyn Replay>,
    launches: usize,
    /// Keeps alive the tensors whose addresses the graph holds.
    _tensors: HashMap<TensorId, Tensor>,
}

#[derive(Default)]
pub(super) struct Capture {
    pub launches: Vec<Launch>,
    /// Every tensor that was passed to a recorded launch.
    pub tensors: HashMap<TensorId, Tensor>,
    /// The outputs that operations allocated during the capture. `None` if the capture forbids allocation.
    pub temporaries: Option<Vec<Tensor>>,
}

impl Capture {
    pub fn with_temporaries<R>(work: impl FnOnce() -> R) -> (Self, R) {
        Self { temporaries: Some(Vec::new()), ..Self::default() }.record(work)
    }

    /// Records the kernels that `work` launches, without running them.
    fn record<R>(self, work: impl FnOnce() -> R) -> (Self, R) {
        CAPTURE.set(Some(self));
        let result = work();
        (CAPTURE.take().unwrap_or_default(), result)
    }
}

thread_local! {
    static CAPTURE: RefCell<Option<Capture>> = const { RefCell::new(None) };
}

pub(super) fn refuse_in_capture(what: &str) -> Result<()> {
    if CAPTURE.with_borrow(Option::is_some) {
        bail!("{what} cannot be captured in a CUDA graph");
    }
    Ok(())
}

pub(super) fn keep_alive_in_capture(tensor: &Tensor) {
    CAPTURE.with_borrow_mut(|capture| {
        if let Some(capture) = capture {
            capture.tensors.insert(tensor.id(), tensor.clone());
        }
    });
}

/// Registers `output` as a temporary of the current capture. Returns false if no capture allows temporaries now.
pub(super) fn take_as_temporary(output: &Tensor) -> bool {
    CAPTURE.with_borrow_mut(|capture| {
        let temporaries = capture.as_mut().and_then(|capture| capture.temporaries.as_mut());
        temporaries.map(|temporaries| temporaries.push(output.clone())).is_some()
    })
}

/// Records the launch in the current capture, or returns it if nothing is being captured.
pub(super) fn record_in_capture(launch: Launch) -> Option<Launch> {
    CAPTURE.with_borrow_mut(|capture| match capture {
        Some(capture) => {
            capture.launches.push(launch);
            None
        }
        None => Some(launch),
    })
}

impl Gpu {
    /// Captures the kernels that `work` launches as a graph, without running them.
    pub(super) fn capture(&self, work: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let (capture, recorded) = Capture::default().record(work);
        recorded.and_then(|()| self.instantiate(capture))
    }

    pub(super) fn instantiate(&self, Capture { launches, tensors, .. }: Capture) -> Result<Graph> {
        Ok(Graph { launches: launches.len(), instance: self.runtime.instantiate(launches)?, _tensors: tensors })
    }

    /// # Safety
    /// Every index that the kernels read from device memory must be in bounds, as it must be for a direct launch.
    pub(super) unsafe fn replay(&self, graph: &Graph) -> Result<()> {
        let mut counts = self.counts();
        counts.graph_replays += 1;
        counts.launches += graph.launches;
        drop(counts);
        // SAFETY: the caller's promise, and the graph keeps its tensors alive.
        unsafe { graph.instance.replay() }
    }
}
