// Usage: draft_driver MODEL DRAFTER DRAFT_COUNT COMMON_TOKEN_COUNT MAX_BIASED_TILES < TOKENS
// Writes each draft's token, confidence and logits. Only the last token, the anchor, is passed to add_head_tokens().

#include "models/drafter.h"
#include "models/driver.h"

namespace runnel {
namespace {

void run_draft(Backend& backend, const Checkpoint& target_checkpoint, const Checkpoint& drafter_checkpoint,
               int draft_count, DraftVocabOptions options) {
    CacheLayout cache;
    WeightLoader target_loader(target_checkpoint, &backend, {});
    WeightLoader drafter_loader(drafter_checkpoint, &backend, {});
    DrafterWeights drafter_weights = load_drafter(drafter_loader, cache);
    const DecoderWeights target_weights = load_decoder(target_loader, cache);
    Decoder target(backend, target_weights, drafter_weights.aux_layers);
    check_drafter_compatibility(drafter_weights, target_weights);
    Drafter drafter(backend, std::move(drafter_weights), target_weights, options);

    const std::vector<TokenId> tokens = read_tokens();
    SequenceState state(backend, cache, tokens.size() + draft_count);
    const ForwardBatch context = state.make_batch(std::span(tokens).first(tokens.size() - 1), 0, 1);
    target.forward(context);
    drafter.store_context(target.get_aux_hidden_states(), context.slices);
    drafter.add_head_tokens(std::span(tokens).last(1));
    const DraftRequest request{tokens.back(), static_cast<int>(context.tokens.size()), draft_count,
                               context.slices[0].page_table};
    const std::span<const DraftToken> drafts = drafter.propose({&request, 1});
    const ConstRows logits = backend.download_rows(drafter.get_logits());
    for (int i = 0; i < draft_count; ++i) {
        write_floats(std::array{static_cast<float>(drafts[i].token), drafts[i].confidence});
        write_floats(logits[logits.row_count - draft_count + i]);
    }
}

}  // namespace
}  // namespace runnel

int main(int argc, char** argv) {
    using namespace runnel;
    return run_driver(argc, argv, [](Backend& backend, const std::vector<std::string>& arguments) {
        run_draft(backend, open_checkpoint(arguments.at(0)), open_checkpoint(arguments.at(1)),
                  std::stoi(arguments.at(2)), {std::stoi(arguments.at(3)), std::stoi(arguments.at(4))});
    });
}
