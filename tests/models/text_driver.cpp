// Usage: text_driver MODEL CHUNK_SIZE < TOKENS
// Writes the logits of every position, computed CHUNK_SIZE tokens at a time.

#include <algorithm>

#include "models/driver.h"

namespace runnel {
namespace {

void run_text_model(Backend& backend, const Checkpoint& checkpoint, int chunk_size) {
    CacheLayout cache;
    WeightLoader loader(checkpoint, &backend, {});
    Decoder model(backend, load_decoder(loader, cache));
    const std::vector<TokenId> tokens = read_tokens();
    SequenceState state(backend, cache, tokens.size());
    for (int position = 0; position < std::ssize(tokens); position += chunk_size) {
        const int token_count = std::min(chunk_size, static_cast<int>(tokens.size()) - position);
        const ForwardBatch batch =
            state.make_batch(std::span(tokens).subspan(position, token_count), position, token_count);
        const Rows logits = model.compute_logits(model.forward(batch));
        for (int row = 0; row < logits.row_count; ++row) write_floats(logits[row]);
    }
}

}  // namespace
}  // namespace runnel

int main(int argc, char** argv) {
    using namespace runnel;
    return run_driver(argc, argv, [](Backend& backend, const std::vector<std::string>& arguments) {
        run_text_model(backend, open_checkpoint(arguments.at(0)), std::stoi(arguments.at(1)));
    });
}
