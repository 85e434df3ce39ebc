#include "ops/cuda/launch_queue.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "base/error.h"

namespace runnel::cuda {

void LaunchQueue::add_kernel(const char* name, int64_t block_count, int thread_count, std::string_view arguments) {
    if (block_count == 0) return;
    if (block_count > std::numeric_limits<int>::max())
        throw_error("kernel {} needs {} blocks; expected at most 2^31 - 1; use a smaller -ub", name, block_count);
    CUfunction& function = functions_[name];
    if (function == nullptr) function = device_.find_kernel(name);
    append({function, nullptr, static_cast<unsigned>(block_count), static_cast<unsigned>(thread_count)}, arguments);
}

void LaunchQueue::append(Header header, std::string_view arguments) {
    header.argument_bytes = arguments.size();
    pending_.append(as_bytes(header)).append(arguments);
}

std::string LaunchQueue::take_pending() {
    std::string launches = std::exchange(pending_, {});
    pending_.reserve(launches.size());
    return launches;
}

void LaunchQueue::submit() {
    if (pending_.empty()) return;
    std::string launches = take_pending();
    launch_each(launches);
}

/// The linear search is fast: a recurring list is near the front, and other lists differ in length or first launch.
void LaunchQueue::submit_as_graph() {
    constexpr size_t max_graph_count = 256;
    if (pending_.empty()) return;
    std::string launches = take_pending();
    const auto cached = std::ranges::find(graph_cache_, launches, &CachedGraph::launches);
    if (cached == graph_cache_.end()) {
        if (graph_cache_.size() == max_graph_count) graph_cache_.pop_back();
        return launch_each(graph_cache_.emplace_front(CachedGraph{std::move(launches)}).launches);
    }
    graph_cache_.splice(graph_cache_.begin(), graph_cache_, cached);
    if (!cached->graph) cached->graph = capture_graph(launches);
    RUNNEL_DRIVER(cuGraphLaunch, cached->graph.get(), stream_);
}

void LaunchQueue::launch_each(std::string& launches) const {
    CUlaunchAttribute pdl_attribute{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
    pdl_attribute.value.programmaticStreamSerializationAllowed = 1;
    // A kernel that follows a copy or a library kernel waits for its completion, without PDL.
    bool follows_own_kernel = false;
    for (size_t offset = 0; offset < launches.size();) {
        Header header{};
        std::memcpy(&header, &launches[offset], sizeof header);
        void* arguments = &launches[offset + sizeof header];
        offset += sizeof header + header.argument_bytes;
        const bool uses_pdl = std::exchange(follows_own_kernel, header.library == nullptr) && device_.supports_pdl();
        if (header.library != nullptr) {
            header.library->enqueue(arguments, stream_);
            continue;
        }
        const CUlaunchConfig config{.gridDimX = header.block_count,
                                    .gridDimY = 1,
                                    .gridDimZ = 1,
                                    .blockDimX = header.thread_count,
                                    .blockDimY = 1,
                                    .blockDimZ = 1,
                                    .hStream = stream_,
                                    .attrs = &pdl_attribute,
                                    .numAttrs = uses_pdl ? 1U : 0U};
        RUNNEL_DRIVER(cuLaunchKernelEx, &config, header.function, &arguments, nullptr);
    }
}

LaunchQueue::Graph LaunchQueue::capture_graph(std::string& launches) const {
    const auto end_capture = [this] {
        CUgraph graph = nullptr;
        RUNNEL_DRIVER(cuStreamEndCapture, stream_, &graph);
        return device_.wrap_handle(graph, [](CUgraph captured) { RUNNEL_DRIVER(cuGraphDestroy, captured); });
    };
    RUNNEL_DRIVER(cuStreamBeginCapture, stream_, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    try {
        launch_each(launches);
    } catch (const Error&) {
        device_.run_cleanup(end_capture);
        throw;
    }
    CUgraphExec executable = nullptr;
    RUNNEL_DRIVER(cuGraphInstantiate, &executable, end_capture().get(), 0);
    return device_.wrap_handle(executable, [](CUgraphExec instance) { RUNNEL_DRIVER(cuGraphExecDestroy, instance); });
}

}  // namespace runnel::cuda
