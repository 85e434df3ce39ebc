#pragma once

#include <span>
#include <vector>

#include "base/token.h"

namespace runnel {

/// Restricts the next token of one generation. accept_token receives only tokens that were emitted, so an
/// implementation never needs to roll back. At least one token is always allowed. Different instances may be used
/// concurrently, and consecutive calls may come from different threads, so instances share only immutable data and
/// use no thread-local state.
class TokenConstraint {
public:
    virtual ~TokenConstraint() = default;

    /// Must be cheap. The sampler checks its unconstrained token first, and calls apply_mask only if that is rejected.
    virtual bool is_allowed(TokenId token) = 0;

    /// Sets the logit of every token that is not allowed to minus infinity.
    virtual void apply_mask(std::span<float> logits) = 0;

    virtual void accept_token(TokenId token) = 0;

    /// Returns one tokenization of the text that must come next, if any. The result is used only as draft tokens.
    virtual std::vector<TokenId> get_forced_tokens() = 0;
};

}  // namespace runnel
