#include "ops/sampling/logprobs.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/error.h"
#include "ops/sampling/token_array.h"

namespace runnel {

void throw_invalid_logits() {
    throw_error("logits contain NaN or infinity; the weights may be corrupt");
}

void select_top_k(std::span<const float> logits, size_t count, std::vector<TokenLogprob>& top_tokens) {
    top_tokens.clear();
    if (count == 0) return;
    top_tokens.reserve(std::min(2 * count, logits.size()));
    float min_logit = std::numeric_limits<float>::lowest();
    const auto truncate_to_top_k = [&] {
        const auto last = top_tokens.begin() + static_cast<ptrdiff_t>(count) - 1;
        std::nth_element(top_tokens.begin(), last, top_tokens.end(), is_more_likely);
        top_tokens.resize(count);
        min_logit = std::nextafter(top_tokens.back().logprob, -masked_logit);
    };
    // The chunks grow, so that min_logit has risen before most of the row is scanned.
    std::array<int32_t, 1024> indices{};
    const int token_count = static_cast<int>(logits.size());
    for (int first = 0, size = 0; first < token_count; first += size) {
        size = std::min({first + cpu::sampling_block_size, static_cast<int>(indices.size()), token_count - first});
        const int found_count =
            get_sampling_kernels().find_keys(&logits[first], size, min_logit, -masked_logit, indices.data());
        for (const int32_t index : std::span(indices).first(found_count)) {
            if (logits[first + index] < min_logit) continue;
            top_tokens.push_back({first + index, logits[first + index]});
            if (top_tokens.size() == 2 * count) truncate_to_top_k();
        }
    }
    if (top_tokens.size() > count) truncate_to_top_k();
    std::sort(top_tokens.begin(), top_tokens.end(), is_more_likely);
}

int compute_rank(std::span<const float> logits, TokenId token) {
    const float token_logit = logits[token];
    int rank = 1;
    for (const float logit : logits.first(token)) rank += logit >= token_logit ? 1 : 0;
    for (const float logit : logits.subspan(token)) rank += logit > token_logit ? 1 : 0;
    return rank;
}

double log_sum_exp(std::span<const float> logits) {
    const cpu::SamplingKernels& kernels = get_sampling_kernels();
    const int count = static_cast<int>(logits.size());
    const float max_logit = kernels.find_max_logit(logits.data(), count);
    const double sum = kernels.sum_exp(logits.data(), count, max_logit);
    if (!std::isfinite(sum)) throw_invalid_logits();
    return max_logit + std::log(sum);
}

GeneratedToken compute_logprobs(std::span<const float> logits, TokenId token, int alternative_count) {
    const double normalizer = log_sum_exp(logits);
    const auto to_logprob = [normalizer](float logit) {
        return std::max(static_cast<float>(logit - normalizer), suppressed_logit);
    };
    GeneratedToken result{token, to_logprob(logits[token])};
    select_top_k(logits, alternative_count, result.alternatives);
    for (TokenLogprob& alternative : result.alternatives) alternative.logprob = to_logprob(alternative.logprob);
    return result;
}

}  // namespace runnel
