#pragma once

#include <list>
#include <string>
#include <unordered_map>

#include "ops/cuda/driver.h"
#include "ops/cuda/kernels/arguments.h"

namespace runnel::cuda {

/// A library that enqueues its own kernels from serialized arguments.
class LibraryLauncher {
public:
    virtual ~LibraryLauncher() = default;
    virtual void enqueue(const void* arguments, CUstream stream) = 0;
};

/// Pending kernel launches, and a cache of CUDA graphs for the launch lists that recur.
///
/// The serialized launches of a decode step are identical from one token to the next, because the values that change
/// are in staged tables. The serialized list is therefore the cache key, and a cached graph cannot be stale.
class LaunchQueue {
public:
    LaunchQueue(const Device& device, CUstream stream) : device_(device), stream_(stream) {}

    template <typename Arguments>
    void add(const Kernel<Arguments>& kernel, int64_t block_count, const Arguments& arguments) {
        add_kernel(kernel.name, block_count, kernel.thread_count, as_bytes(arguments));
    }
    /// `arguments` must have no padding bytes.
    template <typename Arguments>
    void add(LibraryLauncher& library, const Arguments& arguments) {
        append({.library = &library}, as_bytes(arguments));
    }

    // Both submit functions require a Device::ContextGuard.
    void submit();
    /// Submits launches that are likely to recur. The second occurrence of a list is captured as a graph.
    void submit_as_graph();

private:
    using Graph = std::shared_ptr<CUgraphExec_st>;

    struct Header {
        CUfunction function;
        LibraryLauncher* library;  ///< if not null, used instead of `function`
        unsigned block_count;
        unsigned thread_count;
        size_t argument_bytes;
    };

    struct CachedGraph {
        std::string launches;
        Graph graph;  ///< null until the launch list occurs a second time
    };

    template <typename Value>
    static std::string_view as_bytes(const Value& value) {
        return {reinterpret_cast<const char*>(&value), sizeof value};
    }

    void add_kernel(const char* name, int64_t block_count, int thread_count, std::string_view arguments);
    void append(Header header, std::string_view arguments);
    std::string take_pending();
    void launch_each(std::string& launches) const;
    Graph capture_graph(std::string& launches) const;

    const Device& device_;
    CUstream stream_;
    std::unordered_map<std::string_view, CUfunction> functions_;
    std::string pending_;                 ///< a Header and the arguments for each launch
    std::list<CachedGraph> graph_cache_;  ///< most recently used first
};

}  // namespace runnel::cuda
