#pragma once

#include <span>
#include <vector>

#include "models/drafter_weights.h"

namespace runnel {

struct DraftRequest {
    TokenId anchor = 0;   ///< the latest token, which the target has not yet processed
    int position = 0;     ///< position of `anchor`
    int draft_count = 0;  ///< from 1 to get_max_draft_tokens()
    /// Must cover position + draft_count. The drafter's KV cache entries from `position` on are overwritten.
    std::byte* const* page_table = nullptr;
};

struct DraftToken {
    TokenId token = 0;
    float confidence = 0;  ///< P(accepted | earlier drafts accepted); 1 without a confidence head
};

/// Restricts the drafter's head to likely tokens, which is safe because a drafter cannot change the output.
struct DraftVocabOptions {
    /// The head covers the IDs below this, which BPE gives to the most frequent tokens, plus add_head_tokens() tiles.
    int common_token_count = 65536;
    int max_biased_tiles = 128;  ///< see DraftSelection::max_biased_tiles
};

class Drafter {
public:
    Drafter(Backend& backend, DrafterWeights weights, const DecoderWeights& target, DraftVocabOptions options = {});

    int get_max_draft_tokens() const { return weights_.get_max_draft_tokens(); }
    int get_aux_hidden_size() const { return weights_.context_projection.column_count; }

    /// Projects the target's hidden states to the drafter's keys and values, and stores those at the same positions.
    void store_context(ConstRows aux_hidden_states, std::span<const SequenceSlice> slices);
    void add_head_tokens(std::span<const TokenId> tokens);
    /// Extends the head to the full vocabulary, after which add_head_tokens() has no effect.
    void use_full_head();
    /// Returns the draft tokens of all requests, in order. The result is valid until the next call.
    std::span<const DraftToken> propose(std::span<const DraftRequest> requests);

    /// Returns the device logits of the last propose() call, one row per block slot. Only active tiles are valid.
    Rows get_logits() const { return logits_; }

private:
    Rows run_blocks(std::span<const DraftRequest> requests);
    void compute_confidences(Rows states);

    Backend& backend_;
    DrafterWeights weights_;
    Matrix embedding_;
    Matrix head_;
    std::span<const TokenId> head_tokens_;  ///< on the device
    DraftVocabOptions options_;
    std::vector<int> active_tiles_;
    std::vector<bool> is_tile_active_;
    LayerRunner runner_{backend_};
    std::vector<TokenId> tokens_;  ///< scratch for embedding lookups
    std::vector<SequenceSlice> slices_;
    std::vector<DraftChain> chains_;
    std::vector<DraftToken> drafts_;
    Rows logits_;
    RowBuffer residual_{backend_.get_memory()};
    RowBuffer logit_buffer_{backend_.get_memory()};
    RowBuffer markov_inputs_{backend_.get_memory()};
};

}  // namespace runnel
