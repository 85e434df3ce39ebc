#include <algorithm>
#include <array>
#include <format>
#include <limits>

#include "base/error.h"
#include "models/decoder.h"

namespace runnel {
namespace {

/// Rejects models that share a generator's architecture and tensors but would generate meaningless text.
void reject_non_generator(const WeightLoader& loader) {
    const auto reject = [](const std::string& reason, std::string_view kind) {
        throw_error("{}: this is {}, which cannot generate text", reason, kind);
    };
    constexpr std::string_view encoder = "an embedding or encoder model whose architecture is not lfm2";
    for (const MetadataEntry& entry : loader.get_metadata().get_entries()) {
        const std::string reason = "the file has the key " + entry.key;
        if (entry.key.starts_with(loader.make_key("decision."))) reject(reason, "a decision model");
        if (entry.key.starts_with(loader.make_key("classifier."))) reject(reason, "a classifier");
    }
    for (const std::string head : {"cls.weight", "cls.output.weight"}) {
        if (loader.has_tensor(head)) reject("the file has the tensor " + head, "a classifier");
    }
    if (detect_text_model_kind(loader) != TextModelKind::Generator) return;
    if (!loader.find_value<bool>("attention.causal").value_or(true))
        reject(loader.make_key("attention.causal") + " is false", encoder);
    if (const int64_t pooling = loader.find_value<int64_t>("pooling_type").value_or(0); pooling > 0)
        reject(std::format("{} is {}", loader.make_key("pooling_type"), pooling), encoder);
    if (loader.has_tensor("dense_2.weight")) reject("the file has the tensor dense_2.weight", encoder);
}

void check_is_text_model(const WeightLoader& loader) {
    const std::string& name = loader.get_architecture();
    if (name == "clip") throw_error("this is an mmproj (a vision tower), not a text model; pass it with --mmproj");
    if (name == "dflash") throw_error("this is a DSpark drafter, not a text model; pass it with -md");
    reject_non_generator(loader);
    if (name != "lfm2" && name != "lfm2moe" && name != "lfm3" && name != "llama")
        throw_error("the architecture is '{}'; expected lfm2, lfm2moe, lfm3 or llama", name);
}

/// head_count_kv is 0 for a convolution layer. If that key is not an array, the tensor names decide.
std::vector<bool> find_attention_layers(const WeightLoader& loader, int layer_count) {
    const std::string key = loader.make_key("attention.head_count_kv");
    std::vector<bool> is_attention(layer_count);
    if (!loader.get_metadata().contains(key) || !loader.get_metadata().is_array(key)) {
        for (int i = 0; i < layer_count; ++i)
            is_attention[i] = !loader.has_tensor(std::format("blk.{}.shortconv.in_proj.weight", i));
        return is_attention;
    }
    const auto kv_head_counts = loader.get_metadata().get<std::vector<int64_t>>(key);
    if (kv_head_counts.size() != is_attention.size())
        throw_error("{} has {} entries; expected one for each of {} layers", key, kv_head_counts.size(), layer_count);
    for (int i = 0; i < layer_count; ++i) is_attention[i] = kv_head_counts[i] != 0;
    return is_attention;
}

}  // namespace

DecoderWeights load_decoder(WeightLoader& loader, CacheLayout& cache) {
    check_is_text_model(loader);
    DecoderWeights model{.kind = detect_text_model_kind(loader)};
    const bool is_generator = model.kind == TextModelKind::Generator;
    if (!is_generator) model.retrieval = read_retrieval_settings(loader);
    const LayerSettings settings = read_layer_settings(loader, loader.get_architecture() == "llama" ? 1e4F : 1e6F,
                                                       {.is_causal = model.retrieval.is_causal});
    if (!is_generator) loader.reject_keys({"attention.sliding_window"});
    model.trained_context_length = loader.read_int("context_length", 1, std::numeric_limits<int>::max() / 2);
    model.needs_bos = loader.get_architecture() != "llama";

    const int vocab_size = loader.get_dimension("token_embd.weight", 1);
    const auto load_table = [&](const char* name) {
        return loader.load_tensor(loader.apply_quantization(loader.get_tensor(name, {settings.hidden_size, vocab_size}),
                                                            WeightLoader::TensorRole::Head));
    };
    model.embedding = load_table("token_embd.weight");
    model.head = loader.has_tensor("output.weight") ? load_table("output.weight") : model.embedding;
    const bool has_output_norm = loader.has_tensor("output_norm.weight") || loader.get_architecture() == "llama";
    model.final_norm =
        load_norm(loader, has_output_norm ? "output_norm" : "token_embd_norm", settings.hidden_size, settings.epsilon);

    const std::vector<bool> is_attention = find_attention_layers(loader, settings.layer_count);
    for (int i = 0; i < settings.layer_count; ++i) {
        CacheLayout layer_cache = cache;  // an Encoder reuses the same cache for every layer
        model.layers.push_back(load_layer(loader, i, is_attention[i], settings, is_generator ? cache : layer_cache));
    }
    if (loader.has_tensor("dense_2.weight"))
        model.projection = loader.load_matrix("dense_2.weight", {settings.hidden_size, model.retrieval.embedding_size});
    loader.reject_unused_tensors({"token_embd_norm.", "v.", "mm."});
    return model;
}

bool has_same_cache_layout(const DecoderWeights& a, const DecoderWeights& b) {
    const auto get_cache_shape = [](const Layer& layer) {
        const Attention* const attention = layer.get_attention();
        return attention ? std::array{attention->kv_layer.get_head_count(), attention->kv_layer.get_head_size(), 0}
                         : std::array{0, 0, layer.get_convolution()->gated.kernel_size};
    };
    return a.get_hidden_size() == b.get_hidden_size() &&
           std::ranges::equal(a.layers, b.layers, {}, get_cache_shape, get_cache_shape);
}

int64_t DecoderWeights::compute_active_bytes(const Backend& backend) const {
    const auto sum_bytes = [&](const auto&... matrices) {
        return (static_cast<int64_t>(backend.compute_packed_bytes(matrices) / matrices.stack_size) + ...);
    };
    int64_t total = sum_bytes(head);
    for (const Layer& layer : layers) {
        if (const auto* mixer = layer.get_convolution()) total += sum_bytes(mixer->gated.input, mixer->output);
        if (const auto* mixer = layer.get_attention()) {
            total += sum_bytes(mixer->query, mixer->key, mixer->value, mixer->output);
            if (mixer->gate) total += sum_bytes(*mixer->gate);
        }
        const FeedForward& ffn = layer.feed_forward;
        total += sum_bytes(*ffn.gate, ffn.up, ffn.down) * (layer.router ? layer.router->top_k : 1);
    }
    return total;
}

}  // namespace runnel
