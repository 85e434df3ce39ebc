#pragma once

#include <cstring>
#include <deque>
#include <ranges>

#include <gtest/gtest.h>

#include "engine/scheduler.h"

namespace runnel {

struct RecordingListener : GenerationListener {
    void on_scores(std::span<const ScoredToken> prompt_scores) override { scores.assign_range(prompt_scores); }
    bool on_token(const GeneratedToken& /*token*/, const GenerationCounts& counts) override {
        return counts.generated_tokens != stop_count;
    }
    void on_finish(const GenerationResult& /*result*/) noexcept override {}

    int stop_count = 0;  ///< if positive, this token completes a stop string
    std::vector<ScoredToken> scores;
};

/// Host memory whose allocations throw std::bad_alloc when should_fail returns true.
class FailingMemory final : public Memory {
public:
    std::byte* allocate(size_t size) override { return should_fail() ? throw std::bad_alloc() : host_.allocate(size); }
    void release(std::byte* bytes) noexcept override { host_.release(bytes); }
    int64_t get_available_bytes() override { return host_.get_available_bytes(); }
    void fill_zero(void* destination, size_t size) override { host_.fill_zero(destination, size); }
    void copy(void* destination, const void* source, size_t size) override { host_.copy(destination, source, size); }
    void upload(void* destination, const void* source, size_t size) override { copy(destination, source, size); }
    void download(void* destination, const void* source, size_t size) override { copy(destination, source, size); }

    std::function<bool()> should_fail = [] { return false; };

private:
    HostMemory host_;
};

inline std::vector<TokenId> make_sequential_tokens(int token_count, TokenId first = 0) {
    std::vector<TokenId> tokens(token_count);
    for (TokenId& token : tokens) token = first++;
    return tokens;
}

/// Runs a Scheduler with a mock model: a position's KV cache entry is a hash of all cache keys up to it, and conv_state
/// holds the latest tokens. Each step asserts that both contain exactly what the sequence would have written.
class Simulation {
public:
    static constexpr int lookback = 6;
    static constexpr int64_t page_bytes = 4096;

    Simulation(int max_sequences, int pool_pages, int evictable_pages,
               Clock::duration memory_wait_timeout = std::chrono::hours(1))
        : limits_{max_sequences, pool_pages * tokens_per_page, memory_wait_timeout} {
        ring_ = conv_layout_.add_layer(lookback + 1, 1);
        cache.emplace(pool, budget, evictable_pages * (page_bytes + 2048));
        scheduler.emplace(*cache, nullptr, conv_layout_, limits_);
    }

    void enable_disk_cache(const std::filesystem::path& directory, int64_t max_bytes = INT64_MAX) {
        disk_cache.emplace(DiskCache::Settings{directory, max_bytes, {}, page_bytes}, memory, disk_budget, discard_log);
        scheduler.emplace(*cache, &*disk_cache, conv_layout_, limits_);
    }

    /// Adds one request with `choice_count` sequences, which share the returned listener.
    std::shared_ptr<RecordingListener> add_request(const GenerationRequest& request, int choice_count = 1) {
        const auto listener = std::make_shared<RecordingListener>();
        std::list<SequenceGroup> groups(1);
        while (std::ssize(groups.front().waiting) < choice_count) {
            groups.front().waiting.emplace_back(Generation{{.prompt = request.prompt,
                                                            .images = request.images,
                                                            .max_tokens = request.max_tokens,
                                                            .cache_prompt = request.cache_prompt,
                                                            .cache_scope = request.cache_scope,
                                                            .prompt_logprobs = request.prompt_logprobs},
                                                           listener});
        }
        scheduler->add_groups(std::move(groups));
        return listener;
    }

    /// Follows EngineCore's loop, with a model that finishes each step at once.
    void step(int token_budget = 50) {
        try {
            const StepPlan* const plan = scheduler->schedule({token_budget});
            if (plan != nullptr) outputs_.push_back(execute_plan(*plan));
            const bool can_overlap = overlaps_steps && plan != nullptr && plan->prefill_token_count == 0;
            for (; outputs_.size() > (can_overlap ? 1 : 0); outputs_.pop_front()) scheduler->update(outputs_.front());
        } catch (const std::bad_alloc&) {
            outputs_.clear();
            scheduler->abort_steps();
        }
        const int pool_pages = scheduler->get_stats().pool_pages;
        ASSERT_LE(cache->count_used_pages(), pool_pages + std::clamp(pool_pages / 8, 2, 16));
        finished.splice(finished.end(), scheduler->take_finished());
        ASSERT_EQ(cache->count_allocated_pages(), cache->count_used_pages() + cache->count_evictable_pages());
    }

    /// Returns the cached token count of the last sequence to finish.
    int run_until_idle() {
        for (int steps = 0; scheduler->count_requests() > 0 && steps < 100000; ++steps) step();
        EXPECT_EQ(scheduler->count_requests(), 0);
        EXPECT_EQ(cache->count_used_pages(), 0);
        EXPECT_EQ(budget.get_reserved_bytes(), cache->count_evictable_pages() * cache->get_page_bytes());
        return finished.back().counts.cached_tokens;
    }

    /// Returns the finished sequences of the request that owns `listener`.
    std::vector<const Sequence*> find_finished(const std::shared_ptr<GenerationListener>& listener) const {
        std::vector<const Sequence*> sequences;
        for (const Sequence& sequence : finished) {
            if (sequence.listener == listener) sequences.push_back(&sequence);
        }
        return sequences;
    }

    void set_memory_limit(int page_count) { budget.set_limit(page_count * cache->get_page_bytes()); }

    int run_prompt(std::vector<TokenId> prompt, std::vector<MultimodalInput> images = {}) {
        add_request({.prompt = std::move(prompt), .images = std::move(images), .max_tokens = 1});
        return run_until_idle();
    }

    FailingMemory memory;
    MemoryBudget budget{[] { return INT64_MAX; }};
    MemoryBudget disk_budget{[] { return INT64_MAX; }};
    bool encodes_images = true;  ///< false leaves every image unencoded
    bool overlaps_steps = false;
    PagePool pool{memory, page_bytes, 1};
    std::optional<PrefixCache> cache;
    std::optional<DiskCache> disk_cache;
    std::optional<Scheduler> scheduler;
    std::list<Sequence> finished;
    int computed_token_count = 0;
    int device_input_count = 0;

private:
    StepOutput execute_plan(const StepPlan& plan) {
        StepOutput output;
        output.encoder_results.assign(plan.encoder_requests.size(),
                                      {encodes_images ? std::make_shared<Embeddings::element_type>() : nullptr});
        output.sequences.resize(plan.sequences.size());
        for (size_t i = 0; i < plan.sequences.size(); ++i) {
            std::vector<TokenId> tokens(std::from_range, plan.sequences[i].tokens);
            if (plan.sequences[i].has_device_input()) {
                tokens.push_back(outputs_.back().sequences.at(i).sampled.tokens.at(0).token);
                ++device_input_count;
            }
            compute_tokens(plan.sequences[i], tokens, output.sequences[i]);
        }
        return output;
    }

    void compute_tokens(const SequencePlan& sequence, std::span<const TokenId> tokens, SequenceOutput& output) {
        uint64_t hash = 0;
        for (int position = 0; position < sequence.position + sequence.token_count; ++position) {
            hash = hash * 1000003 + tokens[position] + 1;
            for (const auto& [image, embeddings] : std::views::zip(sequence.request->images, sequence.embeddings)) {
                if (position < image.position || position >= image.get_end()) continue;
                hash += image.tile->digest.back();
                ASSERT_TRUE(embeddings || position < sequence.position);
            }
            std::byte* const entry = sequence.page_table[position / tokens_per_page] + 8 * (position % tokens_per_page);
            if (position >= std::max(sequence.position, sequence.cached_token_count)) std::memcpy(entry, &hash, 8);
            ASSERT_EQ(std::memcmp(entry, &hash, 8), 0) << "position " << position;
            if (position < sequence.position) continue;
            for (int distance = 1; distance <= lookback && position >= sequence.cached_token_count; ++distance) {
                ASSERT_EQ(sequence.conv_state[ring_.get_row_offset(position - distance)],
                          distance > position ? 0 : tokens[position - distance]);
            }
            sequence.conv_state[ring_.get_row_offset(position)] = static_cast<float>(tokens[position]);
            if (position < sequence.scored_range.first || position >= sequence.scored_range.end) continue;
            output.scores.push_back({tokens[position + 1], 0, static_cast<int>(hash % 1000003),
                                     std::vector<TokenLogprob>(sequence.request->prompt_logprobs.value())});
        }
        computed_token_count += sequence.token_count;
        if (sequence.samples_token) output.sampled.tokens.push_back({static_cast<TokenId>(hash % 5)});
    }

    Scheduler::Limits limits_;
    ConvLayout conv_layout_;
    ConvRing ring_;
    std::deque<StepOutput> outputs_;  ///< of the steps in flight
};

}  // namespace runnel
