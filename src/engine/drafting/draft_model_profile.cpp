#include "engine/drafting/draft_model_profile.h"

#include <algorithm>
#include <format>
#include <mutex>
#include <numeric>

#include "engine/clock.h"
#include "ops/kv_pages.h"

namespace runnel {
namespace {

constexpr std::string_view sample_text =
    "Question: Why is the sea salty?\nAnswer: The sea is salty because rain washes small amounts of salt out of the "
    "rocks, and rivers carry it to the ocean. When the water evaporates, the salt is left behind. Over millions of "
    "years, the amount of salt in the ocean has grown.";

std::vector<TokenId> tokenize_sample_text(const LoadedModel& model) {
    constexpr int max_tokens = 64;
    std::vector<TokenId> tokens = model.tokenizer.encode_literal(sample_text);
    if (model.info.chat_needs_bos) tokens.insert(tokens.begin(), *model.tokenizer.get_bos());
    std::erase_if(tokens, [&](TokenId token) { return token >= model.draft_model->vocab_size; });
    tokens.resize(std::clamp<size_t>(tokens.size(), 1, max_tokens));
    return tokens;
}

class ProfileContext {
public:
    ProfileContext(Memory& memory, const CacheLayout& layout, std::span<const TokenId> tokens)
        : memory_(memory),
          tokens_(tokens),
          pages_(memory, layout.kv, size()),
          conv_state_(layout.conv.allocate_state(memory)) {}

    /// Returns the greedy prediction at each position. If `use_cache`, reuses the previous decoder's KV cache.
    std::vector<TokenId> predict_tokens(Decoder& decoder, bool use_cache = false) {
        constexpr int rows_per_batch = 16;  // one row of logits takes up to 0.5 MiB
        memory_.fill_zero(conv_state_.data(), conv_state_.size());
        const Rows hidden_states = forward(decoder, 0, use_cache ? size() : 0, size());
        std::vector<TokenId> predictions;
        for (int first = 0; first < hidden_states.row_count; first += rows_per_batch) {
            const int row_count = std::min(rows_per_batch, hidden_states.row_count - first);
            const Rows logits = decoder.compute_logits(hidden_states.slice(first, row_count));
            for (int i = 0; i < logits.row_count; ++i)
                predictions.push_back(static_cast<TokenId>(std::ranges::max_element(logits[i]) - logits[i].begin()));
        }
        return predictions;
    }

    /// Returns the time to recompute the last `token_count` tokens and the logits of the last one.
    double measure_seconds(Decoder& decoder, int token_count) {
        const auto start = Clock::now();
        decoder.compute_logits(forward(decoder, size() - token_count, 0, 1));
        return get_elapsed_seconds(start);
    }

private:
    int size() const { return static_cast<int>(tokens_.size()); }

    Rows forward(Decoder& decoder, int position, int cached_count, int output_count) {
        ForwardBatch batch;
        batch.add_slice(tokens_.subspan(position), {.position = position,
                                                    .cached_token_count = cached_count,
                                                    .page_table = pages_.data(),
                                                    .conv_state = conv_state_.data<float>(),
                                                    .output_count = output_count});
        return decoder.forward(batch);
    }

    Memory& memory_;
    std::span<const TokenId> tokens_;
    KvPages pages_;
    Buffer conv_state_;
};

int count_matches(std::span<const TokenId> a, std::span<const TokenId> b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0, std::plus(), std::equal_to());
}

}  // namespace

DraftModelProfile profile_draft_model(LoadedModel& model, const LogSink& log) {
    constexpr int timed_steps = 4;
    const std::vector<TokenId> tokens = tokenize_sample_text(model);
    const int token_count = static_cast<int>(tokens.size());
    DraftModel& draft = *model.draft_model;
    ProfileContext target_ctx(model.backend->get_memory(), model.cache_layout, tokens);
    ProfileContext draft_ctx(model.backend->get_memory(), draft.cache, tokens);

    std::unique_lock pool_lock(model.backend->get_pool());
    const std::vector<TokenId> expected = target_ctx.predict_tokens(model.decoder);
    const int own_cache_matches = count_matches(expected, draft_ctx.predict_tokens(draft.decoder));
    const int shared_cache_matches =
        draft.matches_target_layout ? count_matches(expected, target_ctx.predict_tokens(draft.decoder, true)) : -1;
    const int match_count = std::max(own_cache_matches, shared_cache_matches);
    // Sharing the KV cache avoids all prefill, which is worth 10% fewer matches.
    DraftModelProfile profile{
        .shares_kv_cache = draft.matches_target_layout && 10 * shared_cache_matches >= 9 * own_cache_matches,
        .top1_agreement = static_cast<double>(match_count) / token_count,
        .seconds_per_token = draft_ctx.measure_seconds(draft.decoder, token_count) / token_count};
    for (int i = 0; i < timed_steps; ++i) profile.decode_costs.record(1, draft_ctx.measure_seconds(draft.decoder, 1));
    pool_lock.unlock();

    if (10 * match_count <= token_count) {
        log(std::format("warning: the draft model predicted {} of {} sample tokens, so it will rarely be used",
                        match_count, token_count));
    }
    return profile;
}

}  // namespace runnel
