#include <array>
#include <format>

#include "base/error.h"
#include "formats/hf_config.h"
#include "formats/hf_directory.h"
#include "formats/json_file.h"

// Translates the config of a Hugging Face vision-language model to mmproj metadata.

namespace runnel {
namespace {

// Pillow's resampling filter IDs.
constexpr uint32_t bilinear = 2;
constexpr uint32_t bicubic = 3;

/// Image preprocessing settings, which transformers stores in one of three locations, depending on its version.
class ProcessorSettings {
public:
    explicit ProcessorSettings(const HfDirectory& directory)
        : processor_(read_json_file_if_present(directory.resolve_file("processor_config.json"))),
          preprocessor_(read_json_file_if_present(directory.resolve_file("preprocessor_config.json"))) {}

    JsonNode operator[](std::string_view key) const {
        return select_present({processor_["image_processor"][key], processor_[key], preprocessor_[key]});
    }

private:
    JsonNode processor_;
    JsonNode preprocessor_;
};

std::vector<float> read_channel_values(const JsonNode& setting) {
    if (!setting.is_array()) return std::vector(3, static_cast<float>(setting.value_or(0.5)));
    std::vector<float> values;
    for (const JsonNode& item : setting.get_items()) values.push_back(static_cast<float>(item.as<double>()));
    if (values.size() != 3) setting.reject("it must have one value for each of 3 channels");
    return values;
}

const char* select_resize_algorithm(const ProcessorSettings& settings, uint32_t fallback) {
    // The processor of the first checkpoints ignored `resample` and used Pillow's default.
    if (settings["image_processor_type"].value_or<std::string>("").starts_with("Siglip2")) return "bicubic";
    constexpr std::array names{"lanczos", "bilinear", "bicubic"};
    const uint32_t filter = settings["resample"].get_count_or(fallback);
    if (filter > names.size()) settings["resample"].reject("it must be 1 (Lanczos), 2 (bilinear) or 3 (bicubic)");
    return names[filter - 1];
}

void add_pixel_keys(const ProcessorSettings& settings, uint32_t default_filter, Metadata& metadata) {
    const bool should_normalize = settings["do_normalize"].value_or(true);
    metadata.set("clip.vision.image_mean",
                 should_normalize ? read_channel_values(settings["image_mean"]) : std::vector(3, 0.0F));
    metadata.set("clip.vision.image_std",
                 should_normalize ? read_channel_values(settings["image_std"]) : std::vector(3, 1.0F));
    metadata.set("clip.vision.image_resize_algo", select_resize_algorithm(settings, default_filter));
}

/// `token_side` is the side length, in pixels, of the square that becomes one token.
void add_tiling_keys(const ProcessorSettings& settings, double token_side, Metadata& metadata) {
    const auto count_pixels = [&](const JsonNode& tokens, uint32_t fallback) {
        const double pixel_count = tokens.get_count_or(fallback) * token_side * token_side;
        if (pixel_count > INT32_MAX) tokens.reject("that is more than 2^31 pixels");
        return static_cast<uint32_t>(pixel_count);
    };
    metadata.set("clip.vision.image_min_pixels", count_pixels(settings["min_image_tokens"], 64));
    metadata.set("clip.vision.image_max_pixels", count_pixels(settings["max_image_tokens"], 256));

    const bool should_split = settings["do_image_splitting"].value_or(true);
    metadata.set("clip.vision.preproc_min_tiles", should_split ? settings["min_tiles"].get_count_or(2) : 1);
    metadata.set("clip.vision.preproc_max_tiles", should_split ? settings["max_tiles"].get_count_or(10) : 1);
    metadata.set("clip.vision.preproc_tile_size", settings["tile_size"].get_count_or(512));
    metadata.set<float>("clip.vision.preproc_max_pixels_tolerance", settings["max_pixels_tolerance"].value_or(2.0));
    metadata.set("clip.vision.preproc_use_thumbnail", settings["use_thumbnail"].value_or(true));
    metadata.set("clip.vision.preproc_use_special_tokens", settings["use_image_special_tokens"].value_or(true));
}

/// Returns the number of vision layers up to and including vision_feature_layer, which feeds the projector.
uint32_t count_used_vision_layers(const JsonNode& config) {
    const int64_t layer_count = config["vision_config"]["num_hidden_layers"].get_count_or(12);
    const auto feature_layer = config["vision_feature_layer"].value_or<int64_t>(-1);
    if (feature_layer >= 0 || feature_layer < -layer_count)
        config["vision_feature_layer"].reject(std::format("it must be from {} to -1", -layer_count));
    return layer_count + feature_layer + 1;
}

ModelLayout add_lfm2_tower_keys(const HfDirectory& directory, uint32_t patch_size, Metadata& metadata) {
    const JsonNode tower = directory.config["vision_config"];
    require_value<std::string>(tower["hidden_act"], "gelu_pytorch_tanh");
    const uint32_t layer_count = count_used_vision_layers(directory.config);
    const uint32_t scale_factor = directory.config["downsample_factor"].get_count_or(2);
    metadata.set("clip.projector_type", "lfm2");
    metadata.set("clip.use_gelu", true);
    metadata.set("clip.vision.projection_dim", directory.get_text_config()["hidden_size"].get_count());
    metadata.set("clip.vision.image_size", uint32_t{256});  // required by llama.cpp; any size works
    metadata.set("clip.vision.patch_size", patch_size);
    metadata.set("clip.vision.embedding_length", tower["hidden_size"].get_count_or(768));
    metadata.set("clip.vision.feed_forward_length", tower["intermediate_size"].get_count_or(3072));
    metadata.set("clip.vision.block_count", layer_count);
    metadata.set("clip.vision.attention.head_count", tower["num_attention_heads"].get_count_or(12));
    metadata.set<float>("clip.vision.attention.layer_norm_epsilon", tower["layer_norm_eps"].value_or(1e-6));
    metadata.set("clip.vision.projector.scale_factor", scale_factor);

    const ProcessorSettings settings(directory);
    add_pixel_keys(settings, bilinear, metadata);
    add_tiling_keys(settings, static_cast<double>(patch_size) * scale_factor, metadata);
    return {.family = ModelFamily::Lfm2Tower, .layer_count = layer_count, .patch_size = patch_size};
}

ModelLayout add_lfm3_tower_keys(const HfDirectory& directory, uint32_t patch_size, Metadata& metadata) {
    const JsonNode tower = directory.config["vision_config"];
    require_value(tower["rope_parameters"]["rope_theta"], 1e6);
    require_value(directory.config["projector_layer_norm_eps"], 1e-6);
    const uint32_t layer_count = tower["num_hidden_layers"].get_count_or(14);
    metadata.set("clip.use_silu", true);
    metadata.set("clip.vision.projector_type", "lfm3vl");
    metadata.set("clip.vision.projection_dim", directory.get_text_config()["hidden_size"].get_count());
    metadata.set("clip.vision.image_size", uint32_t{512});
    metadata.set("clip.vision.patch_size", patch_size);
    metadata.set("clip.vision.embedding_length", tower["hidden_size"].get_count_or(1024));
    metadata.set("clip.vision.feed_forward_length", tower["intermediate_size"].get_count_or(2560));
    metadata.set("clip.vision.block_count", layer_count);
    metadata.set("clip.vision.attention.head_count", tower["num_attention_heads"].get_count_or(16));
    metadata.set("clip.vision.attention.head_count_kv", tower["num_key_value_heads"].get_count_or(8));
    metadata.set<float>("clip.vision.attention.layer_norm_epsilon", tower["norm_eps"].value_or(1e-5));
    metadata.set("clip.vision.spatial_merge_size", tower["spatial_merge_size"].get_count_or(2));

    const ProcessorSettings settings(directory);
    add_pixel_keys(settings, bicubic, metadata);
    const auto find_area = [&](const char* name, const char* edge) {
        return select_present({settings[name], settings["size"][edge]});
    };
    metadata.set("clip.vision.image_min_pixels", find_area("min_pixels", "shortest_edge").get_count_or(1 << 16));
    metadata.set("clip.vision.image_max_pixels", find_area("max_pixels", "longest_edge").get_count_or(1 << 24));
    return {.family = ModelFamily::Lfm3Tower, .layer_count = layer_count, .patch_size = patch_size};
}

}  // namespace

std::optional<Checkpoint> make_vision_checkpoint(const HfDirectory& directory) {
    if (!directory.has_vision) return std::nullopt;
    require_value<std::string>(directory.config["projector_hidden_act"], "gelu");
    Checkpoint result{.path = directory.path, .files = directory.files};
    Metadata& metadata = result.metadata;
    metadata.set("general.architecture", "clip");
    metadata.set("general.type", "mmproj");
    metadata.set("general.name", directory.get_model_name());
    add_sampling_keys(directory, metadata);  // unused by Runnel, but llama.cpp's converter writes them
    metadata.set("clip.has_vision_encoder", true);
    const auto add_tower_keys = directory.family == ModelFamily::Lfm3 ? add_lfm3_tower_keys : add_lfm2_tower_keys;
    const uint32_t patch_size = directory.config["vision_config"]["patch_size"].get_count_or(16);

    result.tensors = to_gguf_tensors(directory.weights, add_tower_keys(directory, patch_size, metadata));
    for (const std::string layer : {"mm.0", "mm.1", "mm.2"}) {
        const Tensor* weight = result.find_tensor(layer + ".weight");
        if (weight != nullptr && result.find_tensor(layer + ".bias") == nullptr &&
            !directory.config["projector_bias"].value_or(true)) {
            result.tensors.push_back(make_zero_vector(layer + ".bias", weight->count_rows()));
        }
    }
    return result;
}

}  // namespace runnel
