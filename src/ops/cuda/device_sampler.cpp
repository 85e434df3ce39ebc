#include "ops/cuda/device_sampler.h"

#include <algorithm>
#include <cmath>

#include "ops/sampling/gumbel_noise.h"
#include "ops/sampling/logprobs.h"

namespace runnel::cuda {
namespace {

/// Returns the kernel's settings for the token at `position`, without its tables; disabled if the kernel cannot apply
/// the samplers. That depends only on the options and the position, so the batch never changes who samples a row.
SampleRow make_sample_row(const SamplingOptions& options, int position) {
    using enum SamplerKind;
    constexpr std::array kernel_order{Penalties, TopK, TopP, MinP, Temperature};
    SampleRow row{.bias_count = static_cast<int>(options.logit_bias.size()),
                  .min_logit_gap = -INFINITY,
                  .noise_key = gumbel::make_key(options.seed, position, 0)};
    for (const auto* next = kernel_order.begin(); const SamplerKind kind : build_sampler_chain(options, position)) {
        next = std::find(next, kernel_order.end(), kind);
        if (next == kernel_order.end()) return {};
        if (kind == Penalties) {
            row.window_size = options.repeat_last_n < 0 ? position : std::min(options.repeat_last_n, position);
            row.repeat_penalty = options.repeat_penalty;
            row.frequency_penalty = options.frequency_penalty;
            row.presence_penalty = options.presence_penalty;
        }
        if (kind == TopK) row.top_k = options.top_k;
        if (kind == TopP) row.top_p = options.top_p;
        if (kind == MinP) row.min_logit_gap = std::log(std::min(options.min_p, 1.0F));
        if (kind == Temperature) row.temperature = options.temperature;
    }
    if (!(row.temperature > 0)) row.top_k = 1;
    row.is_enabled = 1;
    const bool fits =
        row.top_k <= max_device_top_k && std::max(row.bias_count, row.window_size) <= max_device_adjustments;
    return fits ? row : SampleRow();
}

}  // namespace

DeviceSampler::DeviceSampler(Stream& stream, ThreadPool& pool, SamplingVocabulary vocabulary)
    : BatchSampler(pool, std::move(vocabulary)), stream_(stream) {
    std::vector<TokenId> tokens = vocabulary_.unused_tokens;
    tokens.append_range(vocabulary_.end_tokens);
    suppressed_tokens_ = Buffer(stream_, tokens.size() * sizeof(TokenId));
    stream_.upload(suppressed_tokens_.data(), tokens.data(), suppressed_tokens_.size());
    for (Batch& batch : batches_) batch.download_event = stream_.create_event();
}

/// Adds the row that follows the first `draft_count` draft tokens of `chain`.
void DeviceSampler::add_row(const SamplingChain& chain, int draft_count) {
    const SamplingRequest& request = chain.request;
    const int context_size = static_cast<int>(request.context.size());
    const int position = context_size + draft_count + (chain.has_device_context ? 1 : 0);
    SampleRow& row = rows_.emplace_back(make_sample_row(*request.options, position));
    if (row.is_enabled == 0) return;
    row.has_device_token = chain.has_device_context ? 1 : 0;
    row.suppressed_count =
        static_cast<int>(vocabulary_.unused_tokens.size() + (request.ignore_eos ? vocabulary_.end_tokens.size() : 0));
    row.first_entry = static_cast<int>(entries_.size());
    for (const auto& [token, bias] : request.options->logit_bias) entries_.push_back({token, bias});
    for (int i = position - row.window_size; i < position; ++i) {
        const bool is_draft = i >= context_size && !chain.has_device_context;
        entries_.push_back({i < context_size ? request.context[i]
                            : is_draft       ? chain.draft_tokens[i - context_size]
                                             : no_token});
    }
}

void DeviceSampler::submit(Rows logits, std::span<const SamplingChain> chains, std::span<SampledTokens> results) {
    Batch& batch = batches_[submitted_count_++ % batches_.size()];
    batch.chains = chains;
    batch.results = results;
    rows_.clear();
    entries_.clear();
    bool keeps_logits = false;
    bool can_continue = std::ssize(chains) == logits.row_count;
    for (const SamplingChain& chain : chains) {
        for (int i = 0; i <= std::ssize(chain.draft_tokens); ++i) {
            add_row(chain, i);
            keeps_logits |=
                needs_host_logits(chain.request, chain.first_row + i) || chain.request.constraint != nullptr;
        }
        // The host could not sample the next row, whose context includes this row's token.
        const int next_position = static_cast<int>(chain.request.context.size()) + (chain.has_device_context ? 2 : 1);
        can_continue &= make_sample_row(*chain.request.options, next_position).is_enabled != 0;
    }
    batch.keeps_logits = keeps_logits;

    device_logits_ = logits;
    if (keeps_logits) {
        const Rows copy = logits_copy_.resize(logits.row_count, logits.column_count);
        stream_.launch(
            kernel::copy_rows, ceil_div<int64_t>(static_cast<int64_t>(logits.size()), threads_per_block),
            {logits.data, copy.data, logits.row_count, logits.column_count, logits.column_count, logits.column_count});
        logits = copy;
    }
    const size_t result_bytes = 2 * rows_.size() * sizeof(int32_t);
    int32_t* const row_results = row_results_.reserve(2 * rows_.size());
    // A table's capacity is part of the graph, so the entries are padded to the size that short windows grow to.
    entries_.resize(std::max(entries_.size(), rows_.size() * SamplingOptions().repeat_last_n));
    stream_.launch(
        kernel::sample, logits.row_count,
        {logits.data, stream_.stage_table<SampleRow>(rows_), stream_.stage_table<TokenEntry>(entries_),
         suppressed_tokens_.data<int32_t>(), row_results, logits.row_count, logits.column_count, vocabulary_.size});
    stream_.start_download(batch.row_results.reserve(stream_.get_device(), result_bytes), row_results, result_bytes);
    if (keeps_logits) host_logits_.reserve(stream_.get_device(), logits.size_bytes());
    for (const SamplingChain& chain : chains) {
        for (int row = chain.first_row; row <= chain.first_row + std::ssize(chain.draft_tokens); ++row) {
            if (!needs_host_logits(chain.request, row)) continue;
            stream_.start_download(get_host_row(row).data(), device_logits_[row].data(),
                                   get_host_row(row).size_bytes());
        }
    }
    stream_.record_event(batch.download_event);
    device_tokens_ = can_continue && !keeps_logits ? row_results : nullptr;
}

void DeviceSampler::collect() {
    const Batch& batch = batches_[collected_count_++ % batches_.size()];
    stream_.wait_for_event(batch.download_event);
    const auto sample_row = [this, &batch](Sampler& sampler, int row, const SamplingRequest& request) {
        return complete_row(sampler, row, request, batch);
    };
    sample_chains(batch.chains, batch.results, sample_row, /*is_trivial=*/!batch.keeps_logits);
}

/// If a later batch has been submitted, rows_ is that batch's. It then has the same size, and only enabled rows.
GeneratedToken DeviceSampler::complete_row(Sampler& sampler, int row, const SamplingRequest& request,
                                           const Batch& batch) {
    if (rows_[row].is_enabled == 0) return sampler.sample_token(get_host_row(row), request);
    const int32_t* const row_results = batch.row_results.data<int32_t>();
    if (row_results[rows_.size() + row] == 0) throw_invalid_logits();
    TokenId token = row_results[row];
    if (request.constraint != nullptr && !request.constraint->is_allowed(token)) {
        const std::span<float> logits = get_host_row(row);
        if (!request.top_logprobs) {
            const std::lock_guard lock(download_mutex_);
            stream_.download(logits.data(), device_logits_[row].data(), logits.size_bytes());
        }
        std::vector<float> copy(std::from_range, logits);  // log-probabilities need the unmasked logits
        token = sampler.resample_constrained(copy, request);
    }
    return request.top_logprobs ? compute_logprobs(get_host_row(row), token, *request.top_logprobs)
                                : GeneratedToken{token};
}

}  // namespace runnel::cuda
