#include "models/drafter_weights.h"

#include <algorithm>
#include <cstring>
#include <format>

#include "base/error.h"

namespace runnel {
namespace {

std::vector<int> read_aux_layers(const WeightLoader& loader) {
    const std::string key = loader.make_key("target_layers");
    const auto layers = loader.get_metadata().get<std::vector<int64_t>>(key);
    const auto is_out_of_range = [](int64_t layer) { return layer < 0 || layer > 1024; };
    if (layers.empty() || layers.size() > 16 || std::ranges::any_of(layers, is_out_of_range))
        throw_error("{} must list 1 to 16 layers of the target", key);
    return {layers.begin(), layers.end()};
}

int read_vocab_size(const WeightLoader& loader) {
    if (loader.has_tensor("markov_w1.weight")) return loader.get_dimension("markov_w1.weight", 1);
    if (loader.has_tensor("token_embd.weight")) return loader.get_dimension("token_embd.weight", 1);
    return loader.read_int("vocab_size", 1, max_dimension, 0);
}

std::vector<TokenId> read_head_tokens(WeightLoader& loader, int row_count) {
    const Tensor& tensor = loader.get_tensor("d2t", {row_count});
    if (tensor.type != BlockType::I32 && tensor.type != BlockType::I64)
        throw_error("tensor d2t has type {}; expected I32 or I64", get_block_info(tensor.type).name);
    std::vector<std::byte> bytes(tensor.get_row_bytes());
    tensor.read_rows(0, 1, bytes.data());
    std::vector<TokenId> tokens(row_count);
    // An id is the first four bytes of either little-endian type. check_drafter_compatibility() checks its range.
    for (int i = 0; i < row_count; ++i)
        std::memcpy(&tokens[i], &bytes[get_stored_size(tensor.type, i)], sizeof(TokenId));
    return tokens;
}

void load_heads(WeightLoader& loader, DrafterWeights& drafter) {
    const int hidden_size = drafter.get_hidden_size();
    const int row_count = loader.has_tensor("d2t") ? loader.get_dimension("d2t", 0) : drafter.vocab_size;
    if (loader.has_tensor("token_embd.weight"))
        drafter.embedding = loader.load_matrix("token_embd.weight", {hidden_size, drafter.vocab_size});
    if (loader.has_tensor("output.weight") || loader.has_tensor("d2t"))
        drafter.head = loader.load_matrix("output.weight", {hidden_size, row_count});
    if (loader.has_tensor("d2t")) drafter.head_tokens = read_head_tokens(loader, row_count);
    int rank = 0;
    if (loader.has_tensor("markov_w1.weight") || loader.has_tensor("markov_w2.weight")) {
        rank = loader.get_dimension("markov_w1.weight", 0);
        drafter.markov_head = {
            .input = loader.load_tensor(loader.get_tensor("markov_w1.weight", {rank, drafter.vocab_size})),
            .output = loader.load_matrix("markov_w2.weight", {rank, row_count})};
    }
    if (loader.has_tensor("conf_proj.weight") && loader.find_value<bool>("has_confidence_head").value_or(true)) {
        const int size = loader.get_dimension("conf_proj.weight", 0) == hidden_size ? hidden_size : hidden_size + rank;
        drafter.confidence_weights = loader.read_floats("conf_proj.weight", {size});
        if (loader.has_tensor("conf_proj.bias")) drafter.confidence_bias = loader.read_floats("conf_proj.bias", {1})[0];
    }
}

}  // namespace

DrafterWeights load_drafter(WeightLoader& loader, CacheLayout& cache) {
    if (loader.get_architecture() != "dflash") {
        throw_error("the architecture is '{}'; expected a DSpark drafter, whose architecture is 'dflash'",
                    loader.get_architecture());
    }
    loader.reject_keys({"attention.causal", "attention.sliding_window_pattern", "hyper_connection.count"});
    const LayerSettings settings = read_layer_settings(loader, 1e4F, no_mask);
    DrafterWeights drafter{.vocab_size = read_vocab_size(loader),
                           .target_layer_count = loader.read_int("target_block_count", 1, 1024, 0),
                           .block_size = loader.read_int("block_size", 2, 256),
                           .aux_layers = read_aux_layers(loader)};
    const auto mask = loader.get_metadata().get<int64_t>("tokenizer.ggml.mask_token_id");
    drafter.mask_token = static_cast<TokenId>(std::clamp<int64_t>(mask, -1, max_dimension));
    const int hidden_size = settings.hidden_size;
    drafter.context_projection =
        loader.load_matrix("fc.weight", {hidden_size * std::ssize(drafter.aux_layers), hidden_size});
    drafter.context_norm = load_norm(loader, "enc.output_norm", hidden_size, settings.epsilon);
    for (int i = 0; i < settings.layer_count; ++i)
        drafter.layers.push_back(load_layer(loader, i, true, settings, cache));
    drafter.final_norm = load_norm(loader, "output_norm", hidden_size, settings.epsilon);
    load_heads(loader, drafter);
    drafter.samples_from_anchor = drafter.markov_head && loader.find_value<bool>("sample_from_anchor").value_or(true);
    loader.reject_unused_tensors({"conf_proj.", "t2d"});
    return drafter;
}

void check_drafter_compatibility(const DrafterWeights& drafter, const DecoderWeights& target) {
    const auto reject = [](const std::string& reason) {
        throw_error("the drafter does not match the model: {}", reason);
    };
    const int vocab_size = target.get_vocab_size();
    const int layer_count = target.get_layer_count();
    if (drafter.get_hidden_size() != target.get_hidden_size())
        reject(std::format("its hidden size is {}; expected {}", drafter.get_hidden_size(), target.get_hidden_size()));
    if (drafter.vocab_size != 0 && drafter.vocab_size != vocab_size)
        reject(std::format("its vocabulary has {} tokens; expected {}", drafter.vocab_size, vocab_size));
    if (const int layer = std::ranges::max(drafter.aux_layers); layer > layer_count)
        reject(std::format("it reads the input of layer {} and the model has {} layers", layer, layer_count));
    if (const int count = drafter.target_layer_count; count != 0 && count != layer_count)
        reject(std::format("it was trained on a model of {} layers and this one has {}", count, layer_count));
    const auto check_token = [&](TokenId token, const char* role) {
        if (token < 0 || token >= vocab_size)
            reject(
                std::format("its {} token {} is outside the model's vocabulary of {} tokens", role, token, vocab_size));
    };
    check_token(drafter.mask_token, "mask");
    for (const TokenId token : drafter.head_tokens) check_token(token, "d2t");
}

}  // namespace runnel
