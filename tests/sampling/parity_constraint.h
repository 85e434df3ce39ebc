#pragma once

#include "ops/sampling/logprobs.h"

namespace runnel {

/// Allows only the tokens whose ID modulo 2 equals `Parity`.
template <int Parity>
class ParityConstraint : public TokenConstraint {
    bool is_allowed(TokenId token) override { return token % 2 == Parity; }
    void apply_mask(std::span<float> logits) override {
        for (size_t i = 1 - Parity; i < logits.size(); i += 2) logits[i] = masked_logit;
    }
    void accept_token(TokenId /*token*/) override {}
    std::vector<TokenId> get_forced_tokens() override { return {}; }
};

using EvenTokensOnly = ParityConstraint<0>;
using OddTokensOnly = ParityConstraint<1>;

}  // namespace runnel
