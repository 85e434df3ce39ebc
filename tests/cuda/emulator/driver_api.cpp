// Emulates the subset of libcuda.so.1 that Runnel calls, as cuda.h declares it.
//
// EMULATED_GPU_FAILING=NAME:N makes the Nth call of function NAME fail. EMULATED_GPU_TRACE names a file that receives
// one line per call, a line with the byte count after each download, and "kernel:NAME" for each kernel that runs.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <string>
#include <utility>

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include "block.h"
#include "gpu.h"
#include "kernel_table.h"

// NOLINTBEGIN(readability-identifier-naming): CUDA's own names
struct CUctx_st {};
struct CUstream_st {};
struct CUevent_st {
    size_t task_count = 0;
};
struct CUmemPoolHandle_st {};
struct CUmod_st {
    std::string_view image;
};
struct CUgraph_st {
    emulator::TaskList launches;
};
struct CUgraphExec_st {
    emulator::TaskList launches;
};
// NOLINTEND(readability-identifier-naming)

namespace emulator {
namespace {

thread_local int pushed_context_count = 0;
CUctx_st primary_context;
std::map<const char*, size_t> pinned_allocations;
std::map<std::string, int> call_counts;

int read_env_int(const char* variable, int default_value) {
    const char* const value = std::getenv(variable);
    return value != nullptr ? std::stoi(value) : default_value;
}

bool is_pinned(const char* bytes, size_t size) {
    const auto after = pinned_allocations.upper_bound(bytes);
    return after != pinned_allocations.begin() && bytes + size <= std::prev(after)->first + std::prev(after)->second;
}

/// Machine code for a compute capability also runs on later capabilities with the same major version.
bool has_machine_code(std::string_view entries, uint32_t capability) {
    struct Entry {
        uint16_t kind;  ///< 1 for PTX, 2 for machine code
        uint16_t version;
        uint32_t header_bytes;
        uint64_t content_bytes;
        std::array<uint32_t, 3> unused;
        uint32_t capability;
    };
    for (Entry entry{}; !entries.empty(); entries.remove_prefix(entry.header_bytes + entry.content_bytes)) {
        std::memcpy(&entry, entries.data(), sizeof entry);
        if (entry.kind == 2 && entry.capability / 10 == capability / 10 && entry.capability <= capability) return true;
    }
    return false;
}

/// Traces the call and runs `body`, which may return a CUresult, unless EMULATED_GPU_FAILING selects this call.
template <typename Body>
CUresult run_api_call(const std::string& name, const Body& body) {
    const std::lock_guard lock(Gpu::get_instance().mutex);
    write_trace(name);
    const std::string call = name + ":" + std::to_string(++call_counts[name]);
    if (const char* const failing_call = std::getenv("EMULATED_GPU_FAILING");
        failing_call != nullptr && call == failing_call) {
        return CUDA_ERROR_UNKNOWN;
    }
    if constexpr (std::is_void_v<decltype(body())>) {
        body();
        return CUDA_SUCCESS;
    } else {
        return body();
    }
}

template <typename Body>
CUresult run_in_context(const std::string& name, const Body& body) {
    if (!has_context()) report_violation(name + " is called without a context");
    return run_api_call(name, body);
}

std::byte* resolve_range(CUdeviceptr address, size_t size) {
    auto* const bytes = std::bit_cast<std::byte*>(address);
    Gpu::get_instance().check_range(bytes, size);
    return bytes;
}

/// Reverses the order of blocks and warps in every other launch, so that an order-dependent result fails the tests for
/// bit-identical output.
void run_grid(const HostKernel& kernel, unsigned block_count, const void* arguments) {
    static bool in_reverse = false;
    in_reverse = !in_reverse;
    write_trace(std::string("kernel:") + kernel.name);
    const std::function<void()> thread = [&] { kernel.run(arguments); };
    for (unsigned i = 0; i < block_count; ++i)
        run_block(in_reverse ? block_count - 1 - i : i, kernel.thread_count, in_reverse, thread);
}

}  // namespace

bool has_context() {
    return pushed_context_count > 0;
}

}  // namespace emulator

using namespace emulator;

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name): CUDA's own names
CUresult cuGetErrorString(CUresult /*error*/, const char** text) {
    *text = "emulated failure";
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned /*flags*/) {
    return run_api_call(__func__, [] {});
}

CUresult cuDriverGetVersion(int* version) {
    return run_api_call(__func__, [&] { *version = read_env_int("EMULATED_GPU_DRIVER", CUDA_VERSION); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    return run_api_call(__func__, [&] { *device = ordinal; });
}

CUresult cuDeviceGetName(char* name, int size, CUdevice /*device*/) {
    return run_api_call(__func__, [&] { std::string_view("Emulated GPU").copy(name, size); });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
    return run_api_call(__func__, [&] {
        const int capability = read_env_int("EMULATED_GPU_CAPABILITY", 90);
        *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? capability / 10 : capability % 10;
        if (attribute == CU_DEVICE_ATTRIBUTE_INTEGRATED) *value = read_env_int("EMULATED_GPU_INTEGRATED", 0);
    });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice /*device*/) {
    return run_api_call(__func__, [&] { *context = &primary_context; });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice /*device*/) {
    return run_api_call(__func__, [] {});
}

CUresult cuCtxPushCurrent(CUcontext context) {
    pushed_context_count += context == &primary_context ? 1 : 0;
    return context == &primary_context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
    if (--pushed_context_count < 0) report_violation("cuCtxPopCurrent is called without a matching cuCtxPushCurrent");
    *context = &primary_context;
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    struct FatbinHeader {
        uint32_t magic;
        uint16_t version;
        uint16_t header_bytes;
        uint64_t content_bytes;
    };
    return run_in_context(__func__, [&] {
        const auto& header = *static_cast<const FatbinHeader*>(image);
        if (header.magic != 0xBA55ED50) report_violation("the module is not a fatbin");
        const std::string_view entries(static_cast<const char*>(image) + header.header_bytes, header.content_bytes);
        if (read_env_int("EMULATED_GPU_OLD_COMPILER", 0) != 0 &&
            !has_machine_code(entries, read_env_int("EMULATED_GPU_CAPABILITY", 90)))
            return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
        *module = new CUmod_st{entries};
        return CUDA_SUCCESS;
    });
}

CUresult cuModuleUnload(CUmodule module) {
    return run_in_context(__func__, [&] { delete module; });
}

/// Finds a kernel only if it is both registered with the emulator and present in the fatbin.
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    return run_in_context(__func__, [&] {
        *function = reinterpret_cast<CUfunction>(find_kernel(name));
        const bool compiled = module->image.contains(std::string(".text.") + name + '\0');
        return *function != nullptr && compiled ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
    });
}

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
    return run_in_context(__func__, [&] { *stream = new CUstream_st; });
}

CUresult cuStreamDestroy(CUstream stream) {
    return run_in_context(__func__, [&] { delete stream; });
}

CUresult cuStreamSynchronize(CUstream /*stream*/) {
    return run_in_context(__func__, [] { Gpu::get_instance().synchronize(); });
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
    return run_in_context(__func__, [&] { *event = new CUevent_st; });
}

CUresult cuEventDestroy(CUevent event) {
    return run_in_context(__func__, [&] { delete event; });
}

CUresult cuEventRecord(CUevent event, CUstream /*stream*/) {
    return run_in_context(__func__, [&] { event->task_count = Gpu::get_instance().count_enqueued_tasks(); });
}

CUresult cuEventSynchronize(CUevent event) {
    return run_in_context(__func__, [&] { Gpu::get_instance().synchronize(event->task_count); });
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* /*properties*/) {
    return run_in_context(__func__, [&] { *pool = new CUmemPoolHandle_st; });
}

CUresult cuMemPoolSetAttribute(CUmemoryPool /*pool*/, CUmemPool_attribute /*attribute*/, void* /*value*/) {
    return run_in_context(__func__, [] {});
}

CUresult cuMemPoolGetAttribute(CUmemoryPool /*pool*/, CUmemPool_attribute attribute, void* value) {
    return run_in_context(__func__, [&] {
        const Gpu& gpu = Gpu::get_instance();
        *static_cast<cuuint64_t*>(value) =
            attribute == CU_MEMPOOL_ATTR_USED_MEM_CURRENT ? gpu.get_used_bytes() : gpu.get_reserved_bytes();
    });
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) {
    return run_in_context(__func__, [&] { delete pool; });
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    return run_in_context(__func__, [&] {
        *total = Gpu::get_instance().get_free_bytes();
        *free = *total - std::min(*total, static_cast<size_t>(read_env_int("EMULATED_GPU_PAGE_CACHE_MIB", 0)) << 20);
    });
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t size, CUmemoryPool /*pool*/, CUstream /*stream*/) {
    return run_in_context(__func__, [&] {
        *address = reinterpret_cast<CUdeviceptr>(Gpu::get_instance().allocate(size));
        return *address != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
    });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream /*stream*/) {
    return run_in_context(__func__, [&] { Gpu::get_instance().release(resolve_range(address, 0)); });
}

CUresult cuMemAllocHost(void** bytes, size_t size) {
    return run_in_context(__func__, [&] { pinned_allocations[static_cast<char*>(*bytes = std::malloc(size))] = size; });
}

CUresult cuMemFreeHost(void* bytes) {
    return run_in_context(__func__, [&] {
        Gpu::get_instance().synchronize();
        pinned_allocations.erase(static_cast<char*>(bytes));
        std::free(bytes);
    });
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t size, CUstream /*stream*/) {
    return run_in_context(__func__, [&] {
        Gpu::get_instance().enqueue([=] { std::memset(resolve_range(address, size), value, size); });
    });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream /*stream*/) {
    return run_in_context(__func__, [&] {
        Gpu::get_instance().enqueue([=] { std::memcpy(resolve_range(to, size), resolve_range(from, size), size); });
    });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream /*stream*/) {
    return run_in_context(__func__, [&] {
        if (!is_pinned(static_cast<const char*>(from), size))
            report_violation("an upload from pageable memory may synchronize the stream");
        Gpu::get_instance().enqueue([=] { std::memcpy(resolve_range(to, size), from, size); });
    });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream /*stream*/) {
    return run_in_context(__func__, [&] {
        write_trace(std::to_string(size));
        Gpu::get_instance().enqueue([=] { std::memcpy(to, resolve_range(from, size), size); });
    });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void** /*extra*/) {
    return run_in_context(__func__, [&] {
        const HostKernel& kernel = *reinterpret_cast<HostKernel*>(function);
        const unsigned other_dimensions = config->gridDimY * config->gridDimZ * config->blockDimY * config->blockDimZ;
        if (config->gridDimX == 0 || other_dimensions != 1 ||
            static_cast<int>(config->blockDimX) != kernel.thread_count) {
            return CUDA_ERROR_INVALID_VALUE;
        }
        if (config->numAttrs > 0 && read_env_int("EMULATED_GPU_CAPABILITY", 90) < 90) return CUDA_ERROR_NOT_SUPPORTED;
        Gpu::get_instance().launch(
            [&kernel, block_count = config->gridDimX,
             arguments = std::string(static_cast<const char*>(parameters[0]), kernel.argument_bytes)] {
                run_grid(kernel, block_count, arguments.data());
            });
        return CUDA_SUCCESS;
    });
}

CUresult cuStreamBeginCapture(CUstream /*stream*/, CUstreamCaptureMode /*mode*/) {
    return run_in_context(__func__, [] {
        Gpu::get_instance().mutex.lock();  // the emulator has one queue, so other threads must wait
        Gpu::get_instance().captured_launches.emplace();
    });
}

CUresult cuStreamEndCapture(CUstream /*stream*/, CUgraph* graph) {
    TaskList launches = std::exchange(Gpu::get_instance().captured_launches, std::nullopt).value();
    Gpu::get_instance().mutex.unlock();
    return run_in_context(__func__, [&] { *graph = new CUgraph_st{std::move(launches)}; });
}

CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long /*flags*/) {
    return run_in_context(__func__, [&] { *executable = new CUgraphExec_st{graph->launches}; });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream /*stream*/) {
    return run_in_context(__func__, [&] {
        for (const std::function<void()>& launch : executable->launches) Gpu::get_instance().enqueue(launch);
    });
}

CUresult cuGraphDestroy(CUgraph graph) {
    return run_in_context(__func__, [&] { delete graph; });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    return run_in_context(__func__, [&] { delete executable; });
}
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
