#include "engine/drafting/draft_model_runner.h"

#include <algorithm>
#include <cmath>

#include "ops/sampling/logprobs.h"

namespace runnel {
namespace {

/// Probabilities are normalized over this many top tokens, as in llama-server's --spec-draft-p-min.
constexpr size_t confidence_top_k = 10;

/// `top_logits` holds logits in descending order.
double compute_top_k_probability(std::span<const TokenLogprob> top_logits, float logit, float temperature) {
    const double max_logit = top_logits[0].logprob;
    const auto compute_mass = [&](double other) { return std::exp((other - max_logit) / temperature); };
    double total = 0;
    for (const TokenLogprob& other : top_logits) total += compute_mass(other.logprob);
    return compute_mass(logit) / total;
}

/// Returns 1 - p(second) / p(token), in [0, 1]. The target must overcome this margin to reject a greedy draft token.
double compute_top_margin(std::span<const TokenLogprob> top_logits, float logit) {
    return top_logits.size() < 2 ? 1 : std::max(1 - std::exp(double{top_logits[1].logprob} - logit), 0.0);
}

}  // namespace

DraftModelRunner::DraftModelRunner(LoadedModel& model, float min_probability, double prior_acceptance)
    : model_(*model.draft_model),
      sampler_(model.backend->get_pool(), make_sampling_vocabulary(model.tokenizer, model_.vocab_size)),
      min_probability_(min_probability) {
    for (size_t i = 0; i < greedy_buckets_.size(); ++i) {
        const double uncertainty = 1 - (i + 0.5) / greedy_buckets_.size();
        greedy_buckets_[i] = random_buckets_[i] = AcceptanceRate(std::pow(prior_acceptance, 4 * uncertainty));
    }
}

void DraftModelRunner::propose(std::span<const DraftModelInput> inputs) {
    batch_.clear();
    sampled_inputs_.clear();
    chains_.clear();
    for (const DraftModelInput& input : inputs) {
        input.context->add_slice(input.token_count, batch_);
        if (batch_.slices.back().output_count == 0) continue;
        chains_.push_back({input.request->to_sampling_request(input.context->get_tokens()),
                           static_cast<int>(sampled_inputs_.size())});
        sampled_inputs_.push_back(&input);
    }
    const Rows logits = model_.decoder.compute_logits(model_.decoder.forward(batch_));
    results_.resize(std::max(results_.size(), chains_.size()));
    sampler_.submit(logits, chains_, std::span(results_).first(chains_.size()));
    sampler_.collect();
    for (int i = 0; i < logits.row_count; ++i) {
        if (results_[i].failure) std::rethrow_exception(results_[i].failure);
        append_draft_token(*sampled_inputs_[i], results_[i].tokens.front().token, logits[i].first(model_.vocab_size));
    }
}

void DraftModelRunner::append_draft_token(const DraftModelInput& input, TokenId token, std::span<const float> logits) {
    const float logit = logits[token];
    select_top_k(logits, confidence_top_k, top_logits_);
    if (top_logits_.empty() || !(compute_top_k_probability(top_logits_, logit, 1) >= min_probability_)) return;

    const float temperature = input.request->sampling.temperature;
    const bool is_random = temperature > 0;
    const double confidence =
        is_random ? compute_top_k_probability(top_logits_, logit, temperature) : compute_top_margin(top_logits_, logit);
    input.draft->append_token(token, select_bucket(is_random ? random_buckets_ : greedy_buckets_, confidence));
    input.context->append_token(token);
}

}  // namespace runnel
