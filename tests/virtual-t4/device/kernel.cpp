#include "device/kernel.h"

#include <unistd.h>

#include <fstream>

#include "device/memory.h"

namespace {

constexpr u32 FAT_BINARY_MAGIC = 0xba55ed50;
struct FatBinaryHeader {
    u32 magic;
    u16 version, header_bytes;
    u64 bytes;
};

std::mutex mutex;
auto& kernels = *new std::map<const Routine*, Kernel*>;
auto& totals = *new std::map<std::string_view, Counters>;

std::string ptx_of(const FatBinaryHeader* header) {
    const std::string dump = run_on_file("cuobjdump --dump-ptx",
                                         {reinterpret_cast<const char*>(header), header->header_bytes + header->bytes});
    const size_t start = dump.find("\n.version");
    if (start == dump.npos) fail(CUDA_ERROR_NO_BINARY_FOR_GPU, "cuobjdump found no PTX: ", dump.substr(0, 200));
    return dump.substr(start, dump.find("\nFatbin ", start) - start);
}

// The module that VT4_REPLACE names, whose kernels run in place of the program's own.
Module* replacements() {
    const char* path = getenv("VT4_REPLACE");
    if (!path) return nullptr;
    std::ifstream file(path);
    if (!file) fail(CUDA_ERROR_FILE_NOT_FOUND, "cannot read ", path);
    return new Module(text(file.rdbuf()));
}

[[gnu::destructor]] void print_totals() {
    if (totals.empty()) return;
    if (settings.counters || settings.skim) print(text("peak of device memory: ", memory::peak_bytes() >> 20, " MiB"));
    if (!settings.counters) return;
    std::string table =
        "\n launches  warp instructions          mma  sectors read      written  bank conflicts  kernel";
    for (const auto& [name, total] : totals) {
        char line[128];
        snprintf(line, sizeof line, "\n%9lu %18lu %12lu %13lu %12lu %15lu  ", total.launches, total.instructions,
                 total.mma, total.sectors_read, total.sectors_written, total.bank_conflicts);
        table += text(line, name);
    }
    print(table);
}

// A launch passes no count of its arguments, so a missing one can only show as a pointer to nothing.
bool is_readable(const void* pointer) {
    return access(static_cast<const char*>(pointer), F_OK) == 0 || errno != EFAULT;
}

}  // namespace

void count(std::string_view name, const Counters& counters) {
    std::lock_guard lock(mutex);
    totals[name] += counters;
}

Module& load_module(const void* image) {
    const auto* header = static_cast<const FatBinaryHeader*>(image);
    Module& module = *new Module(header->magic == FAT_BINARY_MAGIC ? ptx_of(header) : static_cast<const char*>(image));
    if (module.target > 75) fail(CUDA_ERROR_INVALID_PTX, "the module is for sm_", module.target);
    return module;
}

Kernel& Kernel::find(Module& module, const std::string& name) {
    static Module* const replacing = replacements();
    if (replacing && &module != replacing && replacing->routines.count(name)) return find(*replacing, name);
    const auto found = module.routines.find(name);
    if (found == module.routines.end() || !found->second.is_kernel) fail(CUDA_ERROR_NOT_FOUND, "no kernel ", name);
    std::lock_guard lock(mutex);
    Kernel*& kernel = kernels[&found->second];
    return *(kernel ? kernel : kernel = new Kernel(module, found->second));
}

const Program& Kernel::compiled() {
    std::lock_guard lock(mutex);
    return *(program ? program : program = compile(module, routine));
}

// What ptxas gives each thread, or 0 if there is no ptxas.
u32 Kernel::registers() {
    std::lock_guard lock(mutex);
    if (!register_count) {
        const std::string log = run_on_file("ptxas -arch=sm_75 -v -o /dev/null", text(module.prelude, routine.source));
        const size_t at = log.find("Used ");
        if (at == log.npos) warn(text("registers are not checked: ", log.substr(0, 200)));
        register_count = at == log.npos ? 0 : atoi(log.c_str() + at + 5);
    }
    return *register_count;
}

void Kernel::allow_dynamic_shared(int bytes) {
    if (bytes < 0 || compiled().static_shared_bytes + bytes > t4::OPT_IN_SHARED_BYTES) {
        fail(CUDA_ERROR_INVALID_VALUE, routine.name, " asks for ", bytes, " bytes of shared memory");
    }
    dynamic_shared_limit = bytes;
}

void Kernel::launch(Stream& stream, Dimensions grid, Dimensions block, u64 dynamic_shared_bytes, void** arguments) {
    const Program& program = compiled();
    const auto describe = [&] {
        return text(routine.name, "<<<", grid, ", ", block, ", ", dynamic_shared_bytes, ">>>");
    };
    const auto require = [&](bool condition, const char* problem, CUresult code = CUDA_ERROR_INVALID_VALUE) {
        if (!condition) fail(code, describe(), " ", problem);
    };
    if (settings.trace) print(describe());
    if (is_injected(text("crash-", routine.name).c_str())) abort();
    const u64 threads = block.count();
    require(grid.count() > 0 && threads > 0, "is empty");
    require(grid.x <= t4::MAX_GRID_X && grid.y <= t4::MAX_GRID_YZ && grid.z <= t4::MAX_GRID_YZ, "has too large a grid");
    require(threads <= t4::MAX_THREADS && block.z <= t4::MAX_BLOCK_Z, "has too large a block");
    require(!routine.max_threads || threads <= routine.max_threads, "exceeds its launch bounds");
    require(program.static_shared_bytes <= t4::SHARED_BYTES &&
                dynamic_shared_bytes <= dynamic_shared_limit.value_or(t4::SHARED_BYTES - program.static_shared_bytes),
            "has too much shared memory");
    // A thread has at most 255 registers, and launch bounds make them fit.
    require(threads <= 256 || routine.max_threads || round_up(registers(), 8) * round_up(threads, 128) <= t4::REGISTERS,
            "needs too many registers", CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);

    Launch launch{&program, grid, block, u32(program.static_shared_bytes + dynamic_shared_bytes)};
    launch.parameters.resize(program.parameter_bytes);
    require(program.parameters.empty() || (arguments && is_readable(arguments[program.parameters.size() - 1])),
            "has too few arguments");
    for (const auto& [offset, bytes] : program.parameters) memcpy(&launch.parameters[offset], *arguments++, bytes);
    stream.enqueue([launch] {
        if (is_injected("fault")) fail(CUDA_ERROR_ILLEGAL_ADDRESS, launch.program->name, ": an injected fault");
        count(launch.program->name, run_grid(launch));
    });
}
