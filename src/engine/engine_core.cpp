#include "engine/engine_core.h"

#include <algorithm>
#include <format>
#include <mutex>

namespace runnel {
namespace {

// Time limits for the prefill and image encoding of one step: short while decoding sequences or other models wait, and
// otherwise bounded so that new requests and cancellations are noticed.
constexpr double contended_chunk_seconds = 0.25;
constexpr double uncontended_chunk_seconds = 5;
constexpr int min_chunk_tokens = 16;
constexpr int initial_chunk_tokens = 64;

constexpr int backoff_steps = 256;
constexpr int steps_per_clamping_check = 1024;

}  // namespace

EngineCore::EngineCore(LoadedModel& model, DiskCache* disk_cache, const EngineOptions& options, const LogSink& log)
    : backend_(*model.backend),
      log_(log),
      max_batch_tokens_(options.get_max_batch_tokens(backend_.get_capabilities().default_batch_tokens)),
      page_pool_(backend_.get_memory(), static_cast<int64_t>(model.cache_layout.kv.get_page_bytes()),
                 backend_.get_capabilities().pages_per_slab),
      // A query calls the driver, so only a large reservation or a deficit triggers one, never a timer.
      device_budget_([this] { return backend_.get_memory().get_available_bytes() + page_pool_.count_free_bytes(); },
                     MemoryBudget::Clock::duration::max()),
      cache_(page_pool_, backend_.get_capabilities().uses_host_memory ? MemoryBudget::get_global() : device_budget_,
             std::min(options.max_cache_bytes, backend_.get_memory().get_available_bytes() / 2)),
      scheduler_(cache_, disk_cache, model.cache_layout.conv, {model.info.max_sequences, model.info.context_length}),
      runner_(model, get_budget(), options, log) {
    if (options.limit_evictable_pages) cache_.limit_evictable_pages();
}

void EngineCore::evict(int64_t bytes) noexcept {
    evict_embeddings(bytes);
    if (cache_.evict(bytes) < bytes) runner_.request_eviction();
}

std::list<Sequence> EngineCore::step() noexcept {
    std::list<Sequence> finished = scheduler_.take_finished();
    if (!finished.empty() || scheduler_.count_requests() == 0) return finished;
    try {
        execute_step();
        if (--backoff_.remaining_steps <= 0) backoff_ = {};
        finished = scheduler_.take_finished();
        if (!finished.empty() || step_count_ % steps_per_clamping_check == 0) report_clamping();
    } catch (const std::exception& error) {
        recover_from_failure(dynamic_cast<const std::bad_alloc*>(&error) ||
                             dynamic_cast<const OutOfDeviceMemory*>(&error));
        finished.splice(finished.end(), scheduler_.take_finished());
    }
    return finished;
}

/// On an asynchronous backend, leaves a step in flight if the next call can submit its successor first.
void EngineCore::execute_step() {
    prefill_token_count_ = 0;
    const StepPlan* const plan = scheduler_.schedule(compute_step_limits());
    std::unique_lock pool_lock(backend_.get_pool(), std::defer_lock);
    if (plan != nullptr) {
        if (!backend_.get_capabilities().is_asynchronous) pool_lock.lock();
        prefill_token_count_ = plan->prefill_token_count;
        runner_.submit(*plan);
        is_pool_contended_ = pool_lock && backend_.get_pool().has_waiters();
        // Multiple sequences are sampled on the pool, and relocking it could wait for another model's forward pass.
        if (plan->sequences.size() == 1) pool_lock = {};
    }
    while (scheduler_.count_steps_in_flight() > (plan != nullptr && runner_.can_overlap() ? 1 : 0)) {
        StepOutput& output = runner_.collect();
        pool_lock = {};
        record_timings(output);
        scheduler_.update(output);
    }
}

Scheduler::StepLimits EngineCore::compute_step_limits() const {
    const auto compute_budget = [this](bool is_contended) {
        const int max_tokens = std::min(max_batch_tokens_, backoff_.max_prefill_tokens);
        if (seconds_per_token_ == 0) return std::min(is_contended ? initial_chunk_tokens : INT_MAX, max_tokens);
        const double budget = (is_contended ? contended_chunk_seconds : uncontended_chunk_seconds) / seconds_per_token_;
        return static_cast<int>(std::min<double>(std::max<double>(budget, min_chunk_tokens), max_tokens));
    };
    return {.max_prefill_tokens = compute_budget(is_pool_contended_),
            .max_prefill_tokens_while_decoding = compute_budget(true),
            .max_draft_tokens = backoff_.remaining_steps > 0 ? 0 : runner_.get_max_draft_tokens(),
            .max_sequences = backoff_.max_sequences};
}

void EngineCore::record_timings(const StepOutput& output) {
    prompt_seconds_ += output.encoder_seconds;
    if (output.sequences.empty()) return;
    ++step_count_;
    const double seconds_per_row = output.forward_seconds / (output.decode_row_count + output.prefill_token_count);
    if (output.prefill_token_count >= min_chunk_tokens) seconds_per_token_ = seconds_per_row;
    prompt_seconds_ += seconds_per_row * output.prefill_token_count;
    generation_seconds_ += seconds_per_row * output.decode_row_count + output.draft_seconds;
    (output.decode_row_count > 0 ? generation_seconds_ : prompt_seconds_) += output.sampling_seconds;
}

/// Frees the scratch buffers if no sequence is running and they exceed both 8 MiB and min(256 MiB, available / 4).
/// Retained scratch reduces the memory budget of later requests.
void EngineCore::release_scratch_if_idle() noexcept try {
    constexpr int64_t min_bytes = int64_t{8} << 20;
    constexpr int64_t max_bytes = int64_t{256} << 20;
    Memory& memory = backend_.get_memory();
    const int64_t scratch_bytes = scheduler_.count_running() == 0 ? memory.count_scratch_bytes() : 0;
    if (scratch_bytes > min_bytes && scratch_bytes > std::min(max_bytes, memory.get_available_bytes() / 4))
        memory.release_scratch();
    get_budget().trim_heap();
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next forward pass hits the same error
}

/// A failed step cannot be attributed to one sequence, so this requeues all of them and halves the batch; their
/// output is unchanged. A sequence fails only if it runs alone and neither a smaller chunk nor eviction can help.
void EngineCore::recover_from_failure(bool is_out_of_memory) noexcept {
    runner_.abort_steps();
    if (is_out_of_memory) {
        backend_.get_memory().release_scratch();
        evict_embeddings(INT64_MAX);
    }
    const bool has_evicted = is_out_of_memory && cache_.evict(INT64_MAX) > 0 && backoff_.remaining_steps == 0;
    const bool can_shrink = is_out_of_memory && prefill_token_count_ > min_chunk_tokens;
    if (scheduler_.count_running() <= 1 && !has_evicted && !can_shrink) {
        scheduler_.abort_steps(std::current_exception());
        backoff_ = {};
        return;
    }
    backoff_ = {std::max(scheduler_.count_running() / 2, 1), std::max(prefill_token_count_ / 2, min_chunk_tokens),
                backoff_steps};
    scheduler_.abort_steps();
}

/// Warns at the first clamped value and after each tenfold increase. Not called every step: the query blocks on a GPU.
void EngineCore::report_clamping() {
    clamped_count_ = backend_.count_clamped_values();
    if (clamped_count_ <= 10 * reported_clamped_count_) return;
    reported_clamped_count_ = clamped_count_;
    log_(
        std::format("warning: {} KV cache values exceeded the F16 range and were clamped, so output may be wrong; "
                    "-ctk q8_0 -ctv q8_0 has no such limit",
                    clamped_count_));
}

EngineStats EngineCore::get_stats() const {
    EngineStats stats = scheduler_.get_stats();
    stats.step_count = step_count_;
    stats.encoded_tile_count = runner_.get_encoded_tile_count();
    stats.clamped_value_count = clamped_count_;
    stats.prompt_seconds = prompt_seconds_;
    stats.generation_seconds = generation_seconds_;
    return stats;
}

}  // namespace runnel
