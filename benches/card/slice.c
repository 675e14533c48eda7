// Confines one process to a few multiprocessors of a large card. No setting of the card changes.
//
//   SLICE_SMS=4 LD_PRELOAD=./slice.so COMMAND
//
// Every stream that the process creates comes from a green context. Work on the default stream is not confined, and
// neither is a process that finds the driver's functions with dlsym. PyTorch takes slice_stream() as an ExternalStream.
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(call)                                                \
    do {                                                           \
        CUresult result = (call);                                  \
        if (result != CUDA_SUCCESS) {                              \
            fprintf(stderr, "slice: %s gave %d\n", #call, result); \
            exit(70);                                              \
        }                                                          \
    } while (0)

// The function that this library hides. CUDA 12's headers rename some with a macro, which must expand before it is quoted.
#define QUOTED(name) #name
#define NEXT(name) ((typeof(&name))dlsym(RTLD_NEXT, QUOTED(name)))

static CUgreenCtx green;
static pthread_once_t once = PTHREAD_ONCE_INIT;

static int wanted(void) {
    const char* count = getenv("SLICE_SMS");
    return count ? atoi(count) : 4;
}

static void create(void) {
    CUcontext primary;
    CUdevResource all;
    CUdevResource part;
    CUdevResourceDesc description;
    unsigned groups = 1;
    // Without this flag, Hopper rounds a slice up to a multiple of 8.
    unsigned flags = wanted() % 8 ? CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING : 0;
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&primary, 0));
    CHECK(cuDeviceGetDevResource(0, &all, CU_DEV_RESOURCE_TYPE_SM));
    CHECK(cuDevSmResourceSplitByCount(&part, &groups, &all, NULL, flags, wanted()));
    CHECK(cuDevResourceGenerateDesc(&description, &part, 1));
    CHECK(cuGreenCtxCreate(&green, description, 0, CU_GREEN_CTX_DEFAULT_STREAM));
    // run.py takes this line as proof that the process was confined.
    fprintf(stderr, "slice: %u of %u multiprocessors\n", part.sm.smCount, all.sm.smCount);
}

CUstream slice_stream(void) {
    CUstream stream;
    pthread_once(&once, create);
    CHECK(cuGreenCtxStreamCreate(&stream, green, CU_STREAM_NON_BLOCKING, 0));
    return stream;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
    *stream = slice_stream();
    return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
    return cuStreamCreate(stream, flags);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
    *stream = slice_stream();
    return cudaSuccess;
}

// Kernels that size their grid by the card must see the slice.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    CUresult result = NEXT(cuDeviceGetAttribute)(value, attribute, device);
    if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) *value = wanted();
    return result;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* properties, int device) {
    cudaError_t result = NEXT(cudaGetDeviceProperties)(properties, device);
    properties->multiProcessorCount = wanted();
    return result;
}
