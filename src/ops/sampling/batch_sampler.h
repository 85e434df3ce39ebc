#pragma once

#include <exception>
#include <span>
#include <vector>

#include "base/thread_pool.h"
#include "ops/rows.h"
#include "ops/sampling/sampler.h"

namespace runnel {

struct SamplingVocabulary {
    int size = 0;  ///< logits beyond this count are ignored
    std::vector<TokenId> unused_tokens;
    std::vector<TokenId> end_tokens;
    DryPenalty::PieceLookup get_piece;
};

/// One sequence's consecutive rows of logits: the row after request.context, then the row after each draft token.
struct SamplingChain {
    SamplingRequest request;
    int first_row = 0;
    std::span<const TokenId> draft_tokens = {};
    bool has_device_context = false;  ///< the chain's entry of get_device_tokens() follows request.context
};

/// The tokens of a chain, through the first that is an end token or differs from its draft token.
struct SampledTokens {
    std::vector<GeneratedToken> tokens;
    std::exception_ptr failure;  ///< if set, the row after `tokens` could not be sampled
};

/// Samples a batch of logits and verifies its draft tokens. This class runs on the host's thread pool; a backend may
/// derive from it to sample on its device.
class BatchSampler {
public:
    BatchSampler(ThreadPool& pool, SamplingVocabulary vocabulary);
    virtual ~BatchSampler() = default;

    /// Starts sampling chains[i] into results[i], and advances each constraint by its tokens. May modify `logits`. The
    /// arguments must stay valid until the matching call to collect().
    virtual void submit(Rows logits, std::span<const SamplingChain> chains, std::span<SampledTokens> results);
    /// Completes the results of the oldest uncollected submit(). The host does its work here.
    virtual void collect();
    /// Forgets the uncollected submits, after an exception.
    virtual void discard_pending() noexcept {}
    /// Returns the last submit's tokens in device memory, one per chain, or null if collect() may still change them.
    /// Unless null, the next submit() may precede collect(), and each request's context may expire.
    virtual const TokenId* get_device_tokens() const { return nullptr; }

protected:
    /// Returns the token of a chain's row. request.context includes the draft tokens before that row.
    using RowSampler = std::function<GeneratedToken(Sampler&, int row, const SamplingRequest& request)>;

    /// Uses the thread pool unless `is_trivial`, which means that `sample_row` takes less time than waking the pool.
    void sample_chains(std::span<const SamplingChain> chains, std::span<SampledTokens> results,
                       const RowSampler& sample_row, bool is_trivial = false);

    const SamplingVocabulary vocabulary_;

private:
    struct ThreadState {
        Sampler sampler;
        std::vector<TokenId> context;
    };

    void sample_chain(ThreadState& state, const SamplingChain& chain, SampledTokens& result,
                      const RowSampler& sample_row) const;

    ThreadPool& pool_;
    std::vector<ThreadState> thread_states_;
    // The arguments of the last submit():
    Rows logits_;
    std::span<const SamplingChain> chains_;
    std::span<SampledTokens> results_;
};

}  // namespace runnel
