#pragma once

#include <array>
#include <mutex>

#include "ops/cuda/kernels/sampling_arguments.h"
#include "ops/cuda/stream.h"
#include "ops/sampling/batch_sampler.h"

namespace runnel::cuda {

/// Samples on the GPU and downloads only the tokens. A row's logits are downloaded too if the kernel lacks one of its
/// samplers, if it needs log-probabilities, or if its constraint rejects the GPU's token.
class DeviceSampler final : public BatchSampler {
public:
    DeviceSampler(Stream& stream, ThreadPool& pool, SamplingVocabulary vocabulary);

    void submit(Rows logits, std::span<const SamplingChain> chains, std::span<SampledTokens> results) override;
    void collect() override;
    void discard_pending() noexcept override { collected_count_ = submitted_count_; }
    const TokenId* get_device_tokens() const override { return device_tokens_; }

private:
    struct Batch {
        std::span<const SamplingChain> chains;
        std::span<SampledTokens> results;
        bool keeps_logits = false;  ///< the host may need some rows
        PinnedBuffer row_results;
        Event download_event;
    };

    void add_row(const SamplingChain& chain, int draft_count);
    bool needs_host_logits(const SamplingRequest& request, int row) const {
        return rows_[row].is_enabled == 0 || request.top_logprobs;
    }
    std::span<float> get_host_row(int row) const {
        return Rows{host_logits_.data<float>(), device_logits_.row_count, device_logits_.column_count}[row].first(
            vocabulary_.size);
    }
    GeneratedToken complete_row(Sampler& sampler, int row, const SamplingRequest& request, const Batch& batch);

    Stream& stream_;
    Buffer suppressed_tokens_;  ///< the unused tokens, then the end tokens
    RowBuffer logits_copy_{stream_};
    Scratch<int32_t> row_results_{stream_};
    std::array<Batch, 2> batches_;  ///< used alternately
    int64_t submitted_count_ = 0;
    int64_t collected_count_ = 0;

    // Of the latest submit:
    std::vector<SampleRow> rows_;
    std::vector<TokenEntry> entries_;
    const TokenId* device_tokens_ = nullptr;
    Rows device_logits_;
    PinnedBuffer host_logits_;
    std::mutex download_mutex_;
};

}  // namespace runnel::cuda
