#include "ops/sampling/sampler.h"

#include <algorithm>
#include <cmath>

#include "ops/sampling/gumbel_noise.h"
#include "ops/sampling/logprobs.h"

namespace runnel {
namespace {

/// Returns a value in [0, 1). The complemented seed makes it independent of the token's noise.
double sample_xtc_uniform(uint64_t seed, size_t position) {
    return static_cast<double>(gumbel::make_key(~seed, position, 0) >> 11) * 0x1p-53;
}

bool is_greedy(const SamplingOptions& options) {
    return !(options.temperature > 0);
}

bool has_effect(SamplerKind kind, const SamplingOptions& options, size_t position) {
    switch (kind) {
        case SamplerKind::Penalties:
            return options.repeat_penalty != 1 || options.frequency_penalty != 0 || options.presence_penalty != 0;
        case SamplerKind::Dry:
            return options.dry.multiplier != 0;
        case SamplerKind::TopNSigma:
            return options.top_n_sigma > 0;
        case SamplerKind::TopK:
            return options.top_k > 0;
        case SamplerKind::TypicalP:
            return options.typical_p < 1;
        case SamplerKind::TopP:
            return options.top_p < 1;
        case SamplerKind::MinP:
            return options.min_p > 0;
        case SamplerKind::Xtc:
            return sample_xtc_uniform(options.seed, position) < options.xtc.probability;
        case SamplerKind::Temperature:
            break;
    }
    return true;
}

bool is_penalty(SamplerKind kind) {
    return kind == SamplerKind::Penalties || kind == SamplerKind::Dry;
}

bool preserves_top_token(SamplerKind kind) {
    return !is_penalty(kind) && kind != SamplerKind::TypicalP && kind != SamplerKind::Xtc;
}

}  // namespace

SamplerChain build_sampler_chain(const SamplingOptions& options, size_t position) {
    SamplerChain chain;
    for (const SamplerKind kind : options.order) {
        if (!has_effect(kind, options, position)) continue;
        const bool selects_top_token = kind == SamplerKind::Temperature && is_greedy(options);
        while (selects_top_token && chain.count > 0 && preserves_top_token(chain.kinds[chain.count - 1])) --chain.count;
        chain.kinds.at(chain.count++) = kind;
        if (selects_top_token) break;
    }
    return chain;
}

void Sampler::apply_penalty(SamplerKind kind, std::span<float> logits, std::span<const TokenId> context,
                            const SamplingOptions& options) {
    if (kind == SamplerKind::Dry) return dry_penalty_.apply(logits, context, options.dry);
    repeat_penalty_.apply(logits, context, options);
}

/// Applies logit bias, suppression and the chain's leading penalties in place, which avoids a copy and covers a retry.
/// Returns the rest of the chain.
SamplerChain Sampler::preprocess_logits(std::span<float> logits, const SamplingRequest& request) {
    if (std::isnan(logits.front())) throw_invalid_logits();  // a NaN anywhere in the model reaches every logit
    for (const auto& [token, bias] : request.options->logit_bias) logits[token] = clamp_logit(logits[token] + bias);
    SamplerChain remaining;
    for (const SamplerKind kind : build_sampler_chain(*request.options, request.context.size())) {
        if (remaining.count == 0 && is_penalty(kind)) {
            apply_penalty(kind, logits, request.context, *request.options);
        } else {
            remaining.kinds[remaining.count++] = kind;
        }
    }
    for (const TokenId token : unused_tokens_) logits[token] = suppressed_logit;
    if (request.ignore_eos) {
        for (const TokenId token : end_tokens_) logits[token] = suppressed_logit;
    }
    return remaining;
}

void Sampler::apply_sampler(SamplerKind kind, std::span<const TokenId> context, const SamplingOptions& options) {
    switch (kind) {
        case SamplerKind::Penalties:
        case SamplerKind::Dry: {
            const std::span<float> logits = candidates_.export_logits();
            apply_penalty(kind, logits, context, options);
            return candidates_.reset(logits);
        }
        case SamplerKind::TopNSigma:
            return candidates_.apply_top_n_sigma(options.top_n_sigma);
        case SamplerKind::TopK:
            return candidates_.apply_top_k(options.top_k);
        case SamplerKind::TypicalP:
            return candidates_.apply_typical_p(options.typical_p);
        case SamplerKind::TopP:
            return candidates_.apply_top_p(options.top_p);
        case SamplerKind::MinP:
            return candidates_.apply_min_p(options.min_p);
        case SamplerKind::Xtc:
            return candidates_.apply_xtc(options.xtc.threshold);
        case SamplerKind::Temperature:
            return is_greedy(options) ? candidates_.apply_top_k(1) : candidates_.set_temperature(options.temperature);
    }
}

TokenId Sampler::run_chain(const SamplerChain& chain, std::span<const float> logits, const SamplingRequest& request,
                           int attempt) {
    candidates_.reset(logits);
    for (const SamplerKind kind : chain) apply_sampler(kind, request.context, *request.options);
    return candidates_.sample_token(gumbel::make_key(request.options->seed, request.context.size(), attempt));
}

TokenId Sampler::run_masked_chain(const SamplerChain& chain, std::span<float> logits, const SamplingRequest& request) {
    request.constraint->apply_mask(logits);
    return run_chain(chain, logits, request, 1);
}

GeneratedToken Sampler::sample_token(std::span<float> logits, const SamplingRequest& request) {
    if (request.top_logprobs) {
        raw_logits_.reserve_tokens(logits.size());
        // glibc's memcpy is several times slower on Zen 3 for some row alignments.
        get_sampling_kernels().copy_logits(logits.data(), static_cast<int>(logits.size()), raw_logits_.data());
    }
    const SamplerChain chain = preprocess_logits(logits, request);
    TokenId token = run_chain(chain, logits, request, 0);
    // Masking only after a disallowed token leaves valid output unchanged and avoids nearly all mask computations.
    if (request.constraint && !request.constraint->is_allowed(token)) token = run_masked_chain(chain, logits, request);
    if (!request.top_logprobs) return {token};
    return compute_logprobs({raw_logits_.data(), logits.size()}, token, *request.top_logprobs);
}

TokenId Sampler::resample_constrained(std::span<float> logits, const SamplingRequest& request) {
    return run_masked_chain(preprocess_logits(logits, request), logits, request);
}

}  // namespace runnel
