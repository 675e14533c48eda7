// libcuda.so.1
#include <atomic>

#include "device/kernel.h"
#include "device/memory.h"
#include "device/transfer.h"

struct CUevent_st {
    Stream* stream = nullptr;
    u64 position = 0;
};
struct CUgraph_st {
    std::shared_ptr<const Graph> graph;
};
struct CUgraphExec_st : CUgraph_st {};
struct CUmemPoolHandle_st {};

namespace {

std::atomic<bool> is_initialised;
CUmemPoolHandle_st pool;

void require_driver(CUdevice device = 0) {
    if (!is_initialised) fail(CUDA_ERROR_NOT_INITIALIZED, "cuInit has not been called");
    if (device != 0) fail(CUDA_ERROR_INVALID_DEVICE, "there is only device 0");
}

int attribute_of(CUdevice_attribute attribute) {
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return 7;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return 5;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return t4::MULTIPROCESSORS;
        case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return t4::MAX_THREADS;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return t4::SHARED_BYTES;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return t4::OPT_IN_SHARED_BYTES;
        case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return 1;
        default: fail(CUDA_ERROR_NOT_SUPPORTED, "not implemented: attribute ", attribute);
    }
}

const char* name_of(CUresult code) {
#define NAME(name) \
    case name: return #name;
    switch (code) {
        NAME(CUDA_SUCCESS)
        NAME(CUDA_ERROR_INVALID_VALUE)
        NAME(CUDA_ERROR_OUT_OF_MEMORY)
        NAME(CUDA_ERROR_NOT_INITIALIZED)
        NAME(CUDA_ERROR_INVALID_DEVICE)
        NAME(CUDA_ERROR_INVALID_CONTEXT)
        NAME(CUDA_ERROR_CONTEXT_IS_DESTROYED)
        NAME(CUDA_ERROR_NO_BINARY_FOR_GPU)
        NAME(CUDA_ERROR_INVALID_PTX)
        NAME(CUDA_ERROR_INVALID_HANDLE)
        NAME(CUDA_ERROR_ILLEGAL_STATE)
        NAME(CUDA_ERROR_NOT_FOUND)
        NAME(CUDA_ERROR_ILLEGAL_ADDRESS)
        NAME(CUDA_ERROR_MISALIGNED_ADDRESS)
        NAME(CUDA_ERROR_ILLEGAL_INSTRUCTION)
        NAME(CUDA_ERROR_LAUNCH_FAILED)
        NAME(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES)
        NAME(CUDA_ERROR_NOT_SUPPORTED)
        NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        NAME(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
        NAME(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD)
        default: return "CUDA_ERROR_UNKNOWN";
    }
}

Kernel& kernel_of(CUfunction function) { return *reinterpret_cast<Kernel*>(function); }

}  // namespace

// The body of a call that needs cuInit, and of one that needs a current context too.
#define CALL(...)                  \
    return guarded(__func__, [&] { \
        require_driver();          \
        __VA_ARGS__;               \
    })
#define CONTEXT_CALL(...) CALL(Context::require(); __VA_ARGS__)

CUresult cuInit(unsigned) { return is_initialised = true, CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) {
    const char* pretended = getenv("VT4_DRIVER");
    *version = pretended ? atoi(pretended) : CUDA_VERSION;
    return CUDA_SUCCESS;
}
CUresult cuGetErrorName(CUresult code, const char** name) { return *name = name_of(code), CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult code, const char** name) { return *name = name_of(code), CUDA_SUCCESS; }

// The device and its context

CUresult cuDeviceGetCount(int* count) { CALL(*count = 1); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { CALL(require_driver(ordinal); *device = 0); }
CUresult cuDeviceGetName(char* name, int bytes, CUdevice) { CALL(snprintf(name, bytes, "Virtual T4")); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    CALL(*value = attribute_of(attribute));
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { CALL(*context = Context::retain()); }
CUresult cuDevicePrimaryCtxRelease(CUdevice) { CALL(Context::release()); }
CUresult cuCtxGetCurrent(CUcontext* context) { CALL(*context = Context::current()); }
CUresult cuCtxSetCurrent(CUcontext context) { CALL(Context::make_current(context)); }
CUresult cuCtxSynchronize() { CONTEXT_CALL(Context::synchronize()); }

// Memory

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    CONTEXT_CALL(*total = t4::MEMORY_BYTES; *free = *total - memory::used_bytes());
}
CUresult cuDeviceGetMemPool(CUmemoryPool* handle, CUdevice) { CALL(*handle = &pool); }
CUresult cuMemPoolTrimTo(CUmemoryPool, size_t keep) { CALL(memory::trim_pool(keep)); }
CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute attribute, void* value) {
    CALL(if (attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) memory::release_threshold = *static_cast<u64*>(value));
}
CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
    CONTEXT_CALL({
        if (bytes == 0) fail(CUDA_ERROR_INVALID_VALUE, "allocates 0 bytes");
        Context::refuse_captures();
        memory::map(*address = memory::reserve(bytes, false));
    });
}
CUresult cuMemFree(CUdeviceptr address) {
    CONTEXT_CALL(Context::refuse_captures(); Context::synchronize(); memory::release(address); memory::unmap(address));
}
CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream stream) {
    CONTEXT_CALL(*address = allocate_async(Stream::of(stream), bytes));
}
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) { CONTEXT_CALL(free_async(Stream::of(stream), address)); }
CUresult cuMemHostAlloc(void** host, size_t bytes, unsigned) {
    CONTEXT_CALL(Context::refuse_captures(); *host = bytes ? memory::pin(bytes) : nullptr);
}
CUresult cuMemFreeHost(void* host) { CONTEXT_CALL(Context::refuse_captures(); if (host) memory::unpin(host)); }
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    CONTEXT_CALL(upload(Stream::of(stream), to, from, bytes));
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    CONTEXT_CALL(download(Stream::of(stream), to, from, bytes));
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
    CONTEXT_CALL(copy(Stream::of(stream), to, from, bytes));
}
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
    CONTEXT_CALL(fill(Stream::of(stream), to, value, bytes));
}

// Streams and events

CUresult cuStreamCreate(CUstream* stream, unsigned) {
    CONTEXT_CALL(*stream = reinterpret_cast<CUstream>(Stream::create()));
}
CUresult cuStreamDestroy(CUstream stream) { CONTEXT_CALL(Stream::of(stream).destroy()); }
CUresult cuStreamSynchronize(CUstream stream) { CONTEXT_CALL(Stream::of(stream).synchronize()); }
CUresult cuEventCreate(CUevent* event, unsigned) { CONTEXT_CALL(*event = new CUevent_st); }
CUresult cuEventDestroy(CUevent event) { CONTEXT_CALL(delete event); }
CUresult cuEventRecord(CUevent event, CUstream stream) {
    CONTEXT_CALL(*event = {&Stream::of(stream), Stream::of(stream).position()});
}
CUresult cuEventSynchronize(CUevent event) {
    CONTEXT_CALL(if (event->stream) event->stream->run_until(event->position); Context::require());
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    CONTEXT_CALL(if (event->stream) Stream::of(stream).enqueue([at = *event] { at.stream->run_until(at.position); }));
}

// Graphs

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    CONTEXT_CALL({
        if (!stream || stream == CU_STREAM_LEGACY)
            fail(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "captures the default stream");
        Stream::of(stream).begin_capture(mode);
    });
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
    CONTEXT_CALL(*graph = nullptr; *graph = new CUgraph_st{std::make_shared<Graph>(Stream::of(stream).end_capture())});
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
    CONTEXT_CALL(*status = Stream::of(stream).capture_status());
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec* instance, CUgraph graph, unsigned long long) {
    CONTEXT_CALL(*instance = new CUgraphExec_st{*graph});
}
CUresult cuGraphUpload(CUgraphExec, CUstream stream) { CONTEXT_CALL(Stream::of(stream).refuse_capture()); }
CUresult cuGraphLaunch(CUgraphExec instance, CUstream stream) {
    CONTEXT_CALL(Stream::of(stream).enqueue([graph = instance->graph] {
        for (const Work& work : *graph) work();
    }));
}
CUresult cuGraphDestroy(CUgraph graph) { CONTEXT_CALL(delete graph); }
CUresult cuGraphExecDestroy(CUgraphExec instance) { CONTEXT_CALL(delete instance); }

// Kernels

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    CONTEXT_CALL(Context::refuse_captures(); *module = reinterpret_cast<CUmodule>(&load_module(image)));
}
CUresult cuModuleUnload(CUmodule) { CONTEXT_CALL(); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    CONTEXT_CALL(*function = reinterpret_cast<CUfunction>(&Kernel::find(*reinterpret_cast<Module*>(module), name)));
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    CONTEXT_CALL({
        if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
            kernel_of(function).allow_dynamic_shared(value);
    });
}
CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** arguments,
                        void**) {
    CONTEXT_CALL(kernel_of(function).launch(Stream::of(stream), {grid_x, grid_y, grid_z}, {block_x, block_y, block_z},
                                            shared_bytes, arguments));
}
