#include "models/default_sampling.h"

#include <tuple>

#include <gtest/gtest.h>

namespace runnel {
namespace {

using Settings = std::tuple<float, int, float, float>;  // temperature, top_k, min_p, repeat_penalty

// The recommendations of Liquid AI's model cards.
constexpr Settings lfm2{0.3F, 0, 0.15F, 1.05F};
constexpr Settings lfm25{0.1F, 50, 0, 1.05F};
constexpr Settings thinking{0.05F, 50, 0, 1.05F};
constexpr Settings large_reasoning{0.2F, 80, 0, 1.05F};
constexpr Settings lfm25_2_6b{0.1F, 50, 0, 1.1F};
constexpr Settings greedy{0, 0, 0, 1};
constexpr Settings lfm3{0.1F, 50, 0, 1.1F};
constexpr Settings vision{0.1F, 0, 0.15F, 1.05F};
constexpr Settings vision_3b{0.2F, 50, 0, 1};

struct ModelFile {
    std::string architecture = "lfm2";
    std::string name = "4cd563d5a96af9e7";
    std::string path = "model.gguf";
    std::string chat_template;
    int layer_count = 16;
    int hidden_size = 2048;
    int vocab_size = 65536;
    bool has_vision_tower = false;
    std::optional<float> temperature;
};

Settings get_settings(const ModelFile& file) {
    Checkpoint model{.path = file.path};
    model.metadata.set("general.architecture", file.architecture);
    model.metadata.set("general.name", file.name);
    model.metadata.set("tokenizer.chat_template", file.chat_template);
    model.metadata.set("lfm2.block_count", file.layer_count);
    model.metadata.set("lfm2.embedding_length", file.hidden_size);
    if (file.temperature) model.metadata.set("general.sampling.temp", *file.temperature);
    const SamplingOptions options = get_default_sampling(model, file.vocab_size, file.has_vision_tower);
    return {options.temperature, options.top_k, options.min_p, options.repeat_penalty};
}

TEST(DefaultSampling, DetectsModelFromName) {
    EXPECT_EQ(get_settings({.name = "LFM2 1.2B"}), lfm2);
    EXPECT_EQ(get_settings({.name = "LFM2.5 1.2B Instruct"}), lfm25);
    EXPECT_EQ(get_settings({.name = "my_lfm2_5_tune"}), lfm25);
    EXPECT_EQ(get_settings({.name = "LFM2.5 1.2B Thinking"}), thinking);
    EXPECT_EQ(get_settings({.name = "LFM2.5-1.2B-JP"}), lfm2);
    EXPECT_EQ(get_settings({.name = "LFM2.5-1.2B-JP-202606"}), lfm25);
    EXPECT_EQ(get_settings({.name = "LFM2.5-VL-450M-new-chat-template-3"}), vision);
    EXPECT_EQ(get_settings({.name = "LFM2.5 1.2B vllm"}), lfm25);
}

TEST(DefaultSampling, UsesTaskModelSettings) {
    EXPECT_EQ(get_settings({.name = "LFM2-1.2B-Extract"}), greedy);
    EXPECT_EQ(get_settings({.name = "LFM2.5-VL-450M-Extract", .has_vision_tower = true}), greedy);
    EXPECT_EQ(get_settings({.name = "LFM2-1.2B-RAG"}), greedy);
    EXPECT_EQ(get_settings({.name = "LFM2-350M-PII-Extract-JP"}), greedy);
    EXPECT_EQ(get_settings({.name = "LFM2-350M-Math"}), Settings(0.6F, 0, 0.1F, 1.05F));
    EXPECT_EQ(get_settings({.name = "LFM2-350M-ENJP-MT"}), Settings(0.5F, 0, 0.1F, 1.05F));

    Checkpoint math_model{.path = "LFM2-350M-Math-Q4_0.gguf"};
    math_model.metadata.set("general.architecture", std::string("lfm2"));
    EXPECT_EQ(get_default_sampling(math_model, 65536, false).top_p, 0.95F);
}

TEST(DefaultSampling, DetectsModelFromUniqueDimensions) {
    const std::string lfm25_template = "List of tools: [";
    EXPECT_EQ(get_settings({.layer_count = 14, .hidden_size = 1024}), lfm25);
    EXPECT_EQ(get_settings({.name = "LFM2 24B A2B", .layer_count = 40}), lfm25);
    EXPECT_EQ(get_settings({.layer_count = 40, .vocab_size = 128000}), lfm25);
    EXPECT_EQ(get_settings({.layer_count = 24, .vocab_size = 128000}), large_reasoning);
    EXPECT_EQ(get_settings({.layer_count = 30, .vocab_size = 128000}), lfm25_2_6b);
    EXPECT_EQ(get_settings({.chat_template = lfm25_template, .layer_count = 30, .vocab_size = 65600}), lfm2);
    EXPECT_EQ(get_settings({.chat_template = lfm25_template, .hidden_size = 1536}), lfm2);
    EXPECT_EQ(get_settings({.has_vision_tower = true}), vision);
    EXPECT_EQ(get_settings({.architecture = "lfm3", .layer_count = 24, .vocab_size = 128000}), lfm3);
    EXPECT_EQ(get_settings({.layer_count = 30, .vocab_size = 128000, .has_vision_tower = true}), vision_3b);
}

TEST(DefaultSampling, PrefersRepositoryAndFileNameOverGeneralName) {
    EXPECT_EQ(get_settings({.path = "/hub/models--LiquidAI--LFM2.5-1.2B-Thinking-GGUF/snapshots/0a/q8.gguf"}),
              thinking);
    EXPECT_EQ(get_settings({.name = "lfm2_sft_final", .path = "LFM2.5-1.2B-Thinking-Q4_0.gguf"}), thinking);
    EXPECT_EQ(get_settings({.name = "LFM2.5 1.2B", .path = "/home/jp/lfm2-vl/thinking.gguf"}), lfm25);
}

TEST(DefaultSampling, DetectsGenerationFromTemplateWhenUnnamed) {
    EXPECT_EQ(get_settings({.chat_template = "List of tools: ["}), lfm25);
    EXPECT_EQ(get_settings({.chat_template = "List of tools: <|tool_list_start|>["}), lfm2);
}

TEST(DefaultSampling, MetadataOverridesRecommendation) {
    EXPECT_EQ(get_settings({.name = "LFM2.5 350M", .temperature = 0.7F}), Settings(0.7F, 50, 0, 1.05F));
}

}  // namespace
}  // namespace runnel
