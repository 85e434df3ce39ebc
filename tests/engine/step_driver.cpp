// Usage: step_driver MODEL SEQUENCE_COUNT [DRAFTER]
// Decodes SEQUENCE_COUNT sequences on two threads and prints per-step medians: allocations, barriers, and the fraction
// of time in which only the engine thread runs.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <latch>
#include <new>
#include <print>
#include <span>
#include <string>

#include "base/thread_pool.h"
#include "engine/engine.h"

namespace runnel {
namespace {

constexpr int thread_count = 2;
constexpr int tokens_per_sequence = 100;

std::atomic<int64_t> allocation_count = 0;

struct Snapshot {
    std::chrono::steady_clock::time_point time;
    int64_t allocations;
    ThreadPool::LoopStats pool;
};

/// Takes a snapshot at the first token of each step.
struct SnapshotListener : GenerationListener {
    explicit SnapshotListener(std::latch& all_finished) : finished(all_finished) {
        snapshots.reserve(tokens_per_sequence);
    }

    bool on_token(const GeneratedToken& /*token*/, const GenerationCounts& counts) override {
        if (counts.generated_tokens - counts.accepted_tokens > std::ssize(snapshots))
            snapshots.push_back({std::chrono::steady_clock::now(), allocation_count, pool->get_stats()});
        return true;
    }
    void on_finish(const GenerationResult& /*result*/) noexcept override { finished.count_down(); }

    template <typename Measure>
    double compute_median(const Measure& measure) const {
        std::vector<double> step_values;
        for (size_t i = 1; i < snapshots.size(); ++i) step_values.push_back(measure(snapshots[i - 1], snapshots[i]));
        std::ranges::sort(step_values);
        return step_values.at(step_values.size() / 2);
    }

    std::latch& finished;
    std::shared_ptr<ThreadPool> pool = ThreadPool::get_shared(thread_count);
    std::vector<Snapshot> snapshots;
};

void measure_steps(const ModelFiles& files, int sequence_count) {
    std::latch finished(sequence_count);
    // Short drafts keep most steps within their allocated pages; a new page would count as an allocation.
    const SpeculationOptions speculation{.max_draft_tokens = 2, .is_fixed = !files.drafter.empty()};
    Engine engine(files, {.thread_count = thread_count, .gpu = GpuPolicy::Never, .speculation = speculation});
    std::vector<Generation> generations;
    for (int i = 0; i < sequence_count; ++i) {
        GenerationRequest request{.prompt = {1, 300 + i}, .max_tokens = tokens_per_sequence, .ignore_eos = true};
        request.sampling = {.temperature = 1, .top_k = 50, .repeat_penalty = 1.05F};
        generations.push_back({std::move(request), std::make_shared<SnapshotListener>(finished)});
    }
    const auto listener = std::static_pointer_cast<SnapshotListener>(generations.front().listener);
    engine.submit(std::move(generations));
    finished.wait();
    std::print("{{\"allocations\": {}, \"barriers\": {}, \"serial_share\": {:.4f}}}\n",
               listener->compute_median([](auto& from, auto& to) { return to.allocations - from.allocations; }),
               listener->compute_median([](auto& from, auto& to) { return to.pool.loop_count - from.pool.loop_count; }),
               listener->compute_median([](auto& from, auto& to) {
                   return 1 - (to.pool.elapsed - from.pool.elapsed) / (to.time - from.time);
               }));
}

}  // namespace
}  // namespace runnel

void* operator new(size_t bytes) {
    ++runnel::allocation_count;
    if (void* const block = std::malloc(bytes)) return block;
    throw std::bad_alloc();
}

void operator delete(void* block) noexcept {
    std::free(block);
}

void operator delete(void* block, size_t /*bytes*/) noexcept {
    std::free(block);
}

int main(int argc, char** argv) try {
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    runnel::measure_steps({.model = arguments.at(0), .drafter = argc > 3 ? arguments[2] : ""},
                          std::stoi(arguments.at(1)));
} catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
}
