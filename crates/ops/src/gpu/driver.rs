//! The calls to NVIDIA's driver.

use super::{DeviceProperties, Gpu, Launch, Replay, Runtime};
use candle_core::{
    Context, CudaDevice, Device, Result, Storage, Tensor, bail,
    cuda::{
        CudaStorageSlice, WrapErr,
        cudarc::{
            driver::{
                CudaContext, CudaFunction, CudaGraph, CudaModule, CudaStream, DevicePtr, LaunchConfig, PushKernelArg,
                result, sys,
            },
            nvrtc::Ptx,
        },
    },
};
use parking_lot::Mutex;
use std::{collections::HashMap, sync::Arc};

pub const PTX: &str = include_str!(concat!(env!("OUT_DIR"), "/kernels.ptx"));

/// The toolkit that compiled the kernels, such as `13.0`.
const CUDA_RELEASE: &str = env!("CUDA_RELEASE");

#[repr(C, align(8))]
struct Aligned<Bytes: ?Sized>(Bytes);

macro_rules! fat_binary {
    () => {
        include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin"))
    };
}

/// The kernels as sm_75 machine code and as PTX. They are in the section where `cuobjdump` and profilers look.
#[unsafe(link_section = ".nv_fatbin")]
static FAT_BINARY: Aligned<[u8; fat_binary!().len()]> = Aligned(*fat_binary!());

struct Driver {
    module: Arc<CudaModule>,
    context: Arc<CudaContext>,
    stream: Arc<CudaStream>,
    functions: Mutex<HashMap<String, CudaFunction>>,
}

/// A graph, and the stream that it is replayed on, which is not the one that captured it.
struct GraphExec {
    graph: CudaGraph,
    stream: Arc<CudaStream>,
}

// SAFETY: a graph must not be used by two threads at once, and may move between them.
unsafe impl Send for GraphExec {}

impl Gpu {
    pub fn open() -> Result<Self> {
        #[cfg(target_arch = "x86_64")]
        super::libcuda::load()?;
        let driver_version = driver_version()?;
        // One explicit stream orders the loaders' uploads and the device thread's steps alike.
        let device = CudaDevice::new_with_stream(0)?;
        // SAFETY: events only order work between streams, and work runs on one.
        unsafe { device.disable_event_tracking() };
        let stream = device.cuda_stream();
        let context = stream.context().clone();
        let name = context.name().w()?;
        let (major, minor) = context.compute_capability().w()?;
        if (major, minor) < (7, 5) {
            bail!("{name} has compute capability {major}.{minor}; vivad needs 7.5 (Turing) or later");
        }
        let multiprocessors =
            context.attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT).w()?;
        let card = DeviceProperties { name, multiprocessors: multiprocessors as usize, driver_version };
        let module = context.load_module(Ptx::from_binary(FAT_BINARY.0.into())).w()?;
        let driver = Driver { module, context, stream, functions: Mutex::default() };
        driver.keep_freed_memory()?;
        Ok(Self { device: Device::Cuda(device), card, runtime: Box::new(driver), counts: Mutex::default() })
    }
}

/// The CUDA version that the driver supports, and the kernel module's own where the system shows it. A driver that is
/// older than the toolkit is refused, because it cannot read the PTX that most of candle's kernels come as.
fn driver_version() -> Result<String> {
    let mut number = 0;
    // SAFETY: the call writes one integer.
    unsafe { sys::cuDriverGetVersion(&mut number) }.result().w()?;
    let (major, minor) = (number / 1000, number % 1000 / 10);
    let needed = CUDA_RELEASE.split('.').map(str::parse).collect::<std::result::Result<Vec<i32>, _>>()?;
    if [major, minor][..] < needed[..] {
        bail!(
            "NVIDIA's driver supports CUDA {major}.{minor}, and this vivad was built with CUDA {CUDA_RELEASE}; update \
             the driver, or build vivad with a toolkit of {major}.{minor} or older"
        );
    }
    let module = std::fs::read_to_string("/sys/module/nvidia/version").unwrap_or_default();
    Ok(format!("{major}.{minor} {}", module.trim()))
}

impl Driver {
    /// `None` on a card without stream-ordered allocation.
    fn memory_pool(&self) -> Result<Option<sys::CUmemoryPool>> {
        self.context.bind_to_thread().w()?;
        // SAFETY: the context's device is valid.
        let pool = || unsafe { result::device::get_mem_pool(self.context.cu_device()) }.w();
        self.context.has_async_alloc().then(pool).transpose()
    }

    /// By default the pool hands its free memory back to the driver at every synchronisation, and each step would map
    /// it anew.
    fn keep_freed_memory(&self) -> Result<()> {
        let Some(pool) = self.memory_pool()? else { return Ok(()) };
        let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        let mut threshold = u64::MAX;
        // SAFETY: this attribute is a 64-bit integer.
        unsafe { result::mem_pool::set_attribute(pool, attribute, (&raw mut threshold).cast()) }.w()
    }

    fn function(&self, kernel: &str) -> Result<CudaFunction> {
        let mut functions = self.functions.lock();
        if !functions.contains_key(kernel) {
            self.context.bind_to_thread().w()?;
            functions.insert(kernel.into(), self.module.load_function(kernel).w()?);
        }
        Ok(functions[kernel].clone())
    }

    /// # Safety
    /// As for [`Runtime::launch`].
    unsafe fn launch_on(&self, stream: &CudaStream, launch: &Launch) -> Result<()> {
        let function = self.function(&launch.kernel)?;
        let mut call = stream.launch_builder(&function);
        for argument in &launch.arguments {
            call.arg(argument);
        }
        let config =
            LaunchConfig { grid_dim: launch.grid.into(), block_dim: (launch.threads, 1, 1), shared_mem_bytes: 0 };
        // SAFETY: the caller's promise. Memory is freed in stream order, so it outlives the kernel.
        unsafe { call.launch(config) }.w().map(drop)
    }
}

impl Runtime for Driver {
    fn address(&self, tensor: &Tensor) -> Result<u64> {
        let (storage, layout) = tensor.storage_and_layout();
        let Storage::Cuda(storage) = &*storage else { bail!("a kernel was given a tensor on another device") };
        let start = match &storage.slice {
            CudaStorageSlice::U8(slice) => slice.device_ptr(&self.stream).0,
            CudaStorageSlice::F16(slice) => slice.device_ptr(&self.stream).0,
            CudaStorageSlice::F32(slice) => slice.device_ptr(&self.stream).0,
            CudaStorageSlice::U32(slice) => slice.device_ptr(&self.stream).0,
            _ => bail!("no kernel takes {:?}", tensor.dtype()),
        };
        Ok(start + (layout.start_offset() * tensor.dtype().size_in_bytes()) as u64)
    }

    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_on(&self.stream, launch) }
    }

    fn instantiate(&self, launches: Vec<Launch>) -> Result<Box<dyn Replay>> {
        // Loading a kernel is not allowed during a capture.
        launches.iter().try_for_each(|launch| self.function(&launch.kernel).map(drop))?;
        let capturing = self.context.new_stream().w()?;
        capturing.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).w()?;
        // SAFETY: a captured launch does not run.
        let recorded = launches.iter().try_for_each(|launch| unsafe { self.launch_on(&capturing, launch) });
        let graph = capturing.end_capture(sys::CUgraphInstantiate_flags(0)).w();
        recorded?;
        let graph = graph?.context("the capture gave no graph")?;
        // SAFETY: both handles are valid. The upload takes the graph's memory now, while the memory plan can still
        // count it.
        unsafe { result::graph::upload(graph.cu_graph_exec(), self.stream.cu_stream()) }.w()?;
        Ok(Box::new(GraphExec { graph, stream: self.stream.clone() }))
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<*mut u8> {
        self.context.bind_to_thread().w()?;
        // SAFETY: the caller initialises the memory.
        Ok(unsafe { result::malloc_host(bytes, 0) }.w()?.cast())
    }

    unsafe fn free_pinned(&self, memory: *mut u8) {
        self.bind_to_thread();
        // SAFETY: the caller's promise.
        unsafe { result::free_host(memory.cast()) }.ok();
    }

    unsafe fn upload(&self, to: u64, from: &[u8]) -> Result<()> {
        self.context.bind_to_thread().w()?;
        // SAFETY: the caller's promise.
        unsafe { result::memcpy_htod_async(to, from, self.stream.cu_stream()) }.w()
    }

    unsafe fn download(&self, to: &mut [u8], from: u64) -> Result<()> {
        self.context.bind_to_thread().w()?;
        // SAFETY: the caller's promise.
        unsafe { result::memcpy_dtoh_async(to, from, self.stream.cu_stream()) }.w()
    }

    fn bind_to_thread(&self) {
        // Binding also consumes any error that an earlier drop recorded. It is recorded again, so that the next call
        // reports it.
        self.context.record_err(self.context.bind_to_thread());
    }

    fn trim(&self) -> Result<()> {
        // SAFETY: the pool is the device's own.
        self.memory_pool()?.map_or(Ok(()), |pool| unsafe { result::mem_pool::trim_to(pool, 0) }.w())
    }

    fn memory(&self) -> Option<(u64, u64)> {
        self.bind_to_thread();
        result::mem_get_info().ok().map(|(free, total)| (free as u64, total as u64))
    }
}

impl Replay for GraphExec {
    unsafe fn replay(&self) -> Result<()> {
        self.stream.context().bind_to_thread().w()?;
        // SAFETY: both handles are valid, and the rest is the caller's promise.
        unsafe { result::graph::launch(self.graph.cu_graph_exec(), self.stream.cu_stream()) }.w()
    }
}
