#pragma once

// Samples one row of logits per block, with the same Gumbel noise and tie-breaking as the host's Sampler.

#include "ops/cuda/kernels/sampling_arguments.h"
#include "ops/cuda/kernels/warp.h"
#include "ops/sampling/gumbel_noise.h"
#include "ops/sampling/logit_math.h"

namespace runnel::cuda {

class BlockSampler {
public:
    RUNNEL_DEVICE explicit BlockSampler(const SampleArgs& args)
        : a_(args), row_(args.rows[get_block_id()]), logits_(args.logits + size_t{1} * get_block_id() * args.stride) {}

    RUNNEL_DEVICE void run() {
        await_inputs();
        if (row_.is_enabled == 0) return;
        const float first_logit = logits_[0];  // a NaN anywhere in the model reaches every logit
        adjust_logits();
        Key thread_max = 0;
        for_each_candidate([&](float logit, int token) { thread_max = max(thread_max, make_key(logit, token)); });
        int token = get_token(reduce_max(thread_max));
        max_logit_ = logits_[token];
        const bool is_finite = first_logit == first_logit && fabsf(max_logit_) < INFINITY;
        if (is_finite && row_.top_k != 1) {
            if (row_.top_k > 0) select_top_k(thread_max);
            token = sample_top_p();
        }
        if (get_thread_id() != 0) return;
        a_.results[get_block_id()] = token;
        a_.results[a_.row_count + get_block_id()] = is_finite ? 1 : 0;
    }

private:
    /// Orders tokens by a value, then by descending ID. 0 is less than every token's key.
    using Key = unsigned long long;

    static constexpr int thread_count = kernel::sample.thread_count;
    static constexpr int list_capacity = 2 * max_device_top_k;
    static constexpr int lanes_per_entry = thread_count / list_capacity;

    struct Shared {
        Key list[list_capacity];
        Key top_keys[max_device_top_k];  ///< in descending order
        Key warp_maxima[thread_count / warp_size];
        float warp_sums[thread_count / warp_size];
        int list_size;
    };

    static RUNNEL_DEVICE Key make_key(float value, int token) { return make_sort_key(value + 0.0F, ~token); }
    static RUNNEL_DEVICE int get_token(Key key) { return static_cast<int>(~key); }

    static RUNNEL_DEVICE Key reduce_max(Key key) {
        return warp_reduce_max(exchange_between_warps(warp_reduce_max(key), get_shared_storage<Shared>().warp_maxima));
    }
    static RUNNEL_DEVICE float reduce_sum(float value) {
        return warp_reduce_sum(exchange_between_warps(warp_reduce_sum(value), get_shared_storage<Shared>().warp_sums));
    }
    /// Returns the `value` of warp i in lane i.
    template <typename Value>
    static RUNNEL_DEVICE Value exchange_between_warps(Value value, Value* storage) {
        static_assert(thread_count == warp_size * warp_size);
        __syncthreads();
        if (get_lane_id() == 0) storage[get_warp_id()] = value;
        __syncthreads();
        return storage[get_lane_id()];
    }

    /// Calls visit(logit, token) for this thread's part of the row, or of the top k once they are selected.
    template <typename Visit>
    RUNNEL_DEVICE void for_each_candidate(const Visit& visit) const {
        if (has_top_k_) {
            const Key key = get_thread_id() < row_.top_k ? get_shared_storage<Shared>().top_keys[get_thread_id()] : 0;
            if (key != 0) visit(logits_[get_token(key)], get_token(key));
            return;
        }
#pragma unroll 8
        for (int token = get_thread_id(); token < static_cast<int>(a_.vocab_size); token += thread_count)
            visit(logits_[token], token);
    }

    /// The thread of a token's first entry applies all entries of that token.
    RUNNEL_DEVICE void adjust_logits() const {
        static_assert(max_device_adjustments <= thread_count);
        const int index = get_thread_id();
        const TokenEntry* const biases = a_.entries + row_.first_entry;
        __syncthreads();
        if (index < row_.bias_count) {
            const int token = biases[index].token;
            for (int i = 0; i < row_.bias_count && (i >= index || biases[i].token != token); ++i) {
                if (biases[i].token == token) logits_[token] = clamp_logit(logits_[token] + biases[i].bias);
            }
        }
        __syncthreads();
        if (index < row_.window_size) {
            const int token = get_window_token(index);
            int count = 0;
            int earlier_count = 0;
            for (int i = 0; i < row_.window_size; ++i)
                (i < index ? earlier_count : count) += get_window_token(i) == token ? 1 : 0;
            if (earlier_count == 0) {
                logits_[token] = penalize_logit(logits_[token], count, row_.repeat_penalty, row_.frequency_penalty,
                                                row_.presence_penalty);
            }
        }
        __syncthreads();
        for (int i = index; i < row_.suppressed_count; i += thread_count)
            logits_[a_.suppressed_tokens[i]] = suppressed_logit;
        __syncthreads();
    }

    RUNNEL_DEVICE int get_window_token(int index) const {
        if (row_.has_device_token != 0 && index == row_.window_size - 1) return a_.results[get_block_id()];
        return a_.entries[row_.first_entry + row_.bias_count + index].token;
    }

    /// The k-th largest of any subset is a lower bound on the k-th largest key. The first subset is the maxima of
    /// groups of threads, and each later one is the keys from the bound on, until all of those fit in the list.
    RUNNEL_DEVICE void select_top_k(Key thread_max) {
        Shared& shared = get_shared_storage<Shared>();
        const Key group_max = warp_reduce_max<lanes_per_entry>(thread_max);
        if (get_thread_id() % lanes_per_entry == 0) shared.list[get_thread_id() / lanes_per_entry] = group_max;
        for (int size = list_capacity + 1;; size = shared.list_size) {
            sort_list(min(size, list_capacity));
            if (size <= list_capacity) break;
            const Key bound = shared.top_keys[row_.top_k - 1];
            for_each_candidate([&](float logit, int token) {
                if (make_key(logit, token) < bound) return;
                const int index = atomicAdd(&shared.list_size, 1);
                if (index < list_capacity) shared.list[index] = make_key(logit, token);
            });
            __syncthreads();
        }
        has_top_k_ = true;
    }

    /// Sets top_keys to the largest of the first `size` keys of the list, padded with 0, and empties the list.
    RUNNEL_DEVICE void sort_list(int size) const {
        Shared& shared = get_shared_storage<Shared>();
        if (get_thread_id() < max_device_top_k) shared.top_keys[get_thread_id()] = 0;
        __syncthreads();
        const int entry = get_thread_id() / lanes_per_entry;
        const int lane = get_thread_id() % lanes_per_entry;
        const Key key = entry < size ? shared.list[entry] : 0;
        float larger_count = 0;
        for (int i = lane; i < size && key != 0; i += lanes_per_entry)
            larger_count += shared.list[i] > key ? 1.0F : 0.0F;
        const int rank = static_cast<int>(warp_reduce_sum<lanes_per_entry>(larger_count));
        if (key != 0 && lane == 0 && rank < row_.top_k) shared.top_keys[rank] = key;
        if (get_thread_id() == 0) shared.list_size = 0;
        __syncthreads();
    }

    /// Top-p needs no sort: if the winner is outside the nucleus, so are all less likely tokens, and the winner of the
    /// remaining tokens is tested next.
    RUNNEL_DEVICE int sample_top_p() const {
        const float max_mass = row_.top_p < 1 ? row_.top_p * compute_mass_above(0) : 0;
        for (Key bound = 0;;) {
            const int token = find_winner(bound);
            bound = make_key(logits_[token], token);
            if (row_.top_p >= 1 || compute_mass_above(bound) <= max(max_mass, 0.0F)) return token;
        }
    }

    RUNNEL_DEVICE float compute_mass_above(Key bound) const {
        constexpr float log2_e = 1.44269504F;
        float mass = 0;
        for_each_candidate([&](float logit, int token) {
            if (make_key(logit, token) > bound) mass += approximate_exp2((logit - max_logit_) * log2_e);
        });
        return reduce_sum(mass);
    }

    /// Returns the token with the highest score among those that pass min-p and have keys above `bound`. Exact scores
    /// are expensive, so they are computed only where a cheap upper bound reaches a score that some token attains.
    RUNNEL_DEVICE int find_winner(Key bound) const {
        const float min_logit = max_logit_ + row_.min_logit_gap;
        const float inverse_temperature = min(1 / row_.temperature, 1e30F);
        const auto for_each_upper_bound = [&](const auto& visit) {
            for_each_candidate([&](float logit, int token) {
                if (logit < min_logit || make_key(logit, token) <= bound) return;
                const uint32_t bits = gumbel::hash_token(row_.noise_key, static_cast<uint32_t>(token));
                visit((logit - max_logit_) * inverse_temperature + compute_max_noise(bits), token);
            });
        };
        const auto compute_score = [&](int token) {
            return gumbel::compute_score(logits_[token], max_logit_, row_.temperature, row_.noise_key, token);
        };
        Key best = 0;
        for_each_upper_bound([&](float max_score, int token) { best = max(best, make_key(max_score, token)); });
        best = reduce_max(best != 0 ? make_key(compute_score(get_token(best)), get_token(best)) : 0);
        const float min_score = compute_score(get_token(best));
        for_each_upper_bound([&](float max_score, int token) {
            if (max_score >= min_score) best = max(best, make_key(compute_score(token), token));
        });
        return get_token(reduce_max(best));
    }

    /// The noise is at most -log(u), and a float's bits are a piecewise linear lower bound on its base-2 logarithm.
    static RUNNEL_DEVICE float compute_max_noise(uint32_t bits) {
        constexpr float margin = 0.01F;  // covers all rounding errors of a score
        const auto log_bits = static_cast<float>(__float_as_uint(static_cast<float>(bits) + 0.5F));
        return fmaf(log_bits, -0x1.62e43p-24F, (127 + 32) * 0x1.62e43p-1F + margin);
    }

    const SampleArgs& a_;
    const SampleRow& row_;
    float* logits_;
    float max_logit_ = 0;
    bool has_top_k_ = false;
};

RUNNEL_DEVICE void sample_row(const SampleArgs& args) {
    BlockSampler(args).run();
}

}  // namespace runnel::cuda
