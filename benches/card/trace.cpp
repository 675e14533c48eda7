// Writes a line for each kernel and copy that a process runs: start and end in ns, grid or bytes, and name.
//
//   TRACE_FOLDER=. CUDA_INJECTION64_PATH=$PWD/trace.so COMMAND
//
// Each process writes a file of its own, PID.tsv.
#include <cupti_activity.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>

static FILE* output;

static void CUPTIAPI lend_buffer(uint8_t** buffer, size_t* size, size_t* max_records) {
    // A process that is killed loses the records of its last buffer.
    *size = 1 << 20;
    *buffer = static_cast<uint8_t*>(aligned_alloc(8, *size));
    *max_records = 0;
}

static void CUPTIAPI write_buffer(CUcontext, uint32_t, uint8_t* buffer, size_t, size_t filled) {
    CUpti_Activity* record = nullptr;
    while (cuptiActivityGetNextRecord(buffer, filled, &record) == CUPTI_SUCCESS) {
        if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
            auto* kernel = reinterpret_cast<CUpti_ActivityKernel9*>(record);
            fprintf(output, "%lu\t%lu\t%dx%dx%d\t%.90s\n", kernel->start, kernel->end, kernel->gridX, kernel->gridY,
                    kernel->gridZ, kernel->name);
        } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
            auto* copy = reinterpret_cast<CUpti_ActivityMemcpy5*>(record);
            const char* way = copy->copyKind == CUPTI_ACTIVITY_MEMCPY_KIND_DTOH ? "to host" : "to device";
            fprintf(output, "%lu\t%lu\t%lu\tcopy %s\n", copy->start, copy->end, copy->bytes, way);
        }
    }
    fflush(output);
    free(buffer);
}

// The driver calls this when CUDA starts.
extern "C" int InitializeInjection() {
    const char* folder = getenv("TRACE_FOLDER");
    const std::string path = std::string(folder ? folder : ".") + "/" + std::to_string(getpid()) + ".tsv";
    output = fopen(path.c_str(), "w");
    if (!output) return 0;
    atexit([] { cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED); });
    return cuptiActivityRegisterCallbacks(lend_buffer, write_buffer) == CUPTI_SUCCESS &&
           cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) == CUPTI_SUCCESS &&
           cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMCPY) == CUPTI_SUCCESS;
}
