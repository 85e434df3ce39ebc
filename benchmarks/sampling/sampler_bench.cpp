// Benchmarks sampling from 65,536 logits, per sampler and combined. A decode step of the 350M model takes >= 8 ms.

#include <algorithm>
#include <cmath>
#include <random>

#include <benchmark/benchmark.h>

#include "ops/sampling/sampler.h"

namespace runnel {
namespace {

constexpr int vocab_size = 65'536;
constexpr int unused_token_count = 1'000;
/// Enough distinct rows to defeat the branch predictor.
constexpr int row_count = 16;

/// Flat rows resemble the output of random weights; top_p = 0.95 keeps three quarters of their tokens. In a peaked row,
/// a few tokens hold nearly all the probability.
std::vector<std::vector<float>> make_logit_rows(bool is_peaked) {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): every run must have the same logits
    std::normal_distribution<float> normal(0, is_peaked ? 2.5F : 1.0F);
    std::vector rows(row_count, std::vector<float>(vocab_size));
    for (std::vector<float>& row : rows) {
        for (float& logit : row) logit = normal(random);
        for (int rank = 1; is_peaked && rank <= 300; ++rank) {
            row[random() % vocab_size] = 22 - 2.2F * std::log(static_cast<float>(rank));
        }
    }
    return rows;
}

/// Returns Zipf-distributed tokens that repeat every `period` tokens.
std::vector<TokenId> make_tokens(size_t length, size_t period) {
    std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed): every run must have the same text
    std::uniform_real_distribution<double> uniform;
    std::vector<TokenId> tokens(length);
    for (size_t i = 0; i < length; ++i) {
        tokens[i] = i < period ? static_cast<TokenId>(std::pow(vocab_size - 1, uniform(random))) : tokens[i - period];
    }
    return tokens;
}

std::vector<std::pair<TokenId, float>> make_biases(int count, float bias) {
    std::vector<std::pair<TokenId, float>> entries(count);
    for (int i = 0; i < count; ++i) entries[i] = {i * (vocab_size / count), bias};
    return entries;
}

struct BenchmarkCase {
    SamplingOptions sampling;
    std::optional<int> top_logprobs;
    size_t context_length = 512;
    size_t period = context_length;
};

/// The timing excludes copying the row, which sampling modifies, and the first call, which allocates scratch.
void sample_token(benchmark::State& state, const BenchmarkCase& config) {
    static const std::array rows{make_logit_rows(false), make_logit_rows(true)};
    const std::vector<TokenId> context_tokens = make_tokens(config.context_length, config.period);
    std::vector<TokenId> unused(unused_token_count);
    for (int i = 0; i < unused_token_count; ++i) unused[i] = vocab_size - 1 - i;
    Sampler sampler(unused, {}, [](TokenId) { return " word"; });
    SamplingOptions options = config.sampling;
    const SamplingRequest request{.options = &options, .context = context_tokens, .top_logprobs = config.top_logprobs};
    std::vector<float> logits = rows.at(state.range(0)).front();
    sampler.sample_token(logits, request);
    while (state.KeepRunning()) {
        state.PauseTiming();
        logits = rows.at(state.range(0))[++options.seed % row_count];
        state.ResumeTiming();
        benchmark::DoNotOptimize(sampler.sample_token(logits, request));
    }
}

/// Enables every sampler, with settings that keep most candidates.
SamplingOptions make_all_samplers() {
    return {.temperature = 0.8F,
            .top_k = 60'000,
            .top_p = 0.95F,
            .min_p = 1e-3F,
            .typical_p = 0.95F,
            .top_n_sigma = 7,
            .repeat_penalty = 1.1F,
            .dry = {.multiplier = 0.8F},
            .xtc = {.probability = 1}};
}

SamplingOptions make_penalties_last() {
    using enum SamplerKind;
    return {.top_p = 0.95F, .repeat_penalty = 1.1F, .order = {TopP, Temperature, Penalties}};
}

void add_distributions(benchmark::internal::Benchmark* benchmark) {
    benchmark->ArgName("peaked")->Arg(0)->Arg(1)->Unit(benchmark::kMicrosecond);
}

#define SAMPLE(name, ...) BENCHMARK_CAPTURE(sample_token, name, BenchmarkCase{__VA_ARGS__})->Apply(add_distributions)

SAMPLE(greedy, {.temperature = 0});
SAMPLE(top_k_40_top_p_min_p, {.temperature = 0.8F, .top_k = 40, .top_p = 0.95F, .min_p = 0.05F});
SAMPLE(no_filter, {});
SAMPLE(top_p, {.temperature = 0.7F, .top_p = 0.95F});
SAMPLE(top_p_low_temperature, {.temperature = 0.1F, .top_p = 0.95F});
SAMPLE(top_p_high_temperature, {.temperature = 5, .top_p = 0.95F});
SAMPLE(top_k_256, {.top_k = 256});
SAMPLE(top_k_50000, {.top_k = 50'000});
SAMPLE(min_p, {.min_p = 0.01F});
SAMPLE(typical_p, {.typical_p = 0.9F});
SAMPLE(top_n_sigma, {.top_n_sigma = 5});
SAMPLE(xtc, {.xtc = {.probability = 1}});
SAMPLE(top_p_128_biases, {.top_p = 0.95F, .logit_bias = make_biases(128, -100)});
SAMPLE(top_p_16384_biases, {.top_p = 0.95F, .logit_bias = make_biases(16'384, -5)});
SAMPLE(top_p_20_logprobs, {.top_p = 0.95F}, 20);
SAMPLE(top_p_then_penalties, make_penalties_last());
SAMPLE(penalties_over_32768, {.repeat_penalty = 1.1F, .frequency_penalty = 0.1F, .repeat_last_n = -1}, {}, 32'768);
SAMPLE(dry_over_32768, {.dry = {.multiplier = 0.8F, .last_n = -1}}, {}, 32'768);
SAMPLE(dry_over_32768_periodic, {.dry = {.multiplier = 0.8F, .last_n = -1}}, {}, 32'768, 50);
SAMPLE(all_samplers, make_all_samplers());
SAMPLE(all_samplers_20_logprobs, make_all_samplers(), 20);

}  // namespace
}  // namespace runnel
