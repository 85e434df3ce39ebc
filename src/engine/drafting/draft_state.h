#pragma once

#include <memory>

#include "engine/drafting/ngram_index.h"

namespace runnel {

struct ProposerState {
    virtual ~ProposerState() = default;
};

/// What speculative decoding keeps for a running sequence.
struct DraftState {
    NgramIndex ngram_index;
    std::unique_ptr<ProposerState> proposer_state;
};

}  // namespace runnel
