#include "ops/sampling/batch_sampler.h"

#include <algorithm>

namespace runnel {

BatchSampler::BatchSampler(ThreadPool& pool, SamplingVocabulary vocabulary)
    : vocabulary_(std::move(vocabulary)),
      pool_(pool),
      thread_states_(pool.size(), {{vocabulary_.unused_tokens, vocabulary_.end_tokens, vocabulary_.get_piece}}) {}

void BatchSampler::submit(Rows logits, std::span<const SamplingChain> chains, std::span<SampledTokens> results) {
    logits_ = logits;
    chains_ = chains;
    results_ = results;
}

void BatchSampler::collect() {
    sample_chains(chains_, results_, [this](Sampler& sampler, int row, const SamplingRequest& request) {
        return sampler.sample_token(logits_[row].first(vocabulary_.size), request);
    });
}

void BatchSampler::sample_chains(std::span<const SamplingChain> chains, std::span<SampledTokens> results,
                                 const RowSampler& sample_row, bool is_trivial) {
    const auto sample = [&](int i, int thread) {
        sample_chain(thread_states_[thread], chains[i], results[i], sample_row);
    };
    if (!is_trivial) return pool_.parallel_for(static_cast<int>(chains.size()), sample);
    for (int i = 0; i < std::ssize(chains); ++i) sample(i, 0);
}

void BatchSampler::sample_chain(ThreadState& state, const SamplingChain& chain, SampledTokens& result,
                                const RowSampler& sample_row) const try {
    result.tokens.clear();
    result.failure = nullptr;
    SamplingRequest request = chain.request;
    for (int i = 0;; ++i) {
        GeneratedToken generated = sample_row(state.sampler, chain.first_row + i, request);
        const TokenId token = generated.token;
        if (request.constraint != nullptr) request.constraint->accept_token(token);
        result.tokens.push_back(std::move(generated));
        if (i == std::ssize(chain.draft_tokens) || token != chain.draft_tokens[i] ||
            std::ranges::contains(vocabulary_.end_tokens, token))
            return;
        if (i == 0) state.context.assign_range(chain.request.context);
        state.context.push_back(token);
        request.context = state.context;
    }
} catch (const std::exception&) {
    result.failure = std::current_exception();
}

}  // namespace runnel
