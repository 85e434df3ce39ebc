#include <algorithm>
#include <format>
#include <random>

#include <nlohmann/json.hpp>

#include "base/file.h"
#include "base/json.h"
#include "chat/chat_template.h"
#include "cli/commands.h"
#include "engine/engine.h"
#include "frontend/console.h"
#include "frontend/model_flags.h"
#include "ops/cpu/cpu_backend.h"
#include "ops/gpu.h"

namespace runnel {
namespace {

struct BenchOptions {
    int prompt_tokens = 512;
    int generated_tokens = 128;
    int depth = 0;
    int repetitions = 5;
    std::string question = "Explain how a hash table works, and write a small one in Python.";
    bool as_json = false;
};

GenerationCounts run_generation(Engine& engine, GenerationRequest request) {
    const GenerationResult result = engine.generate(std::move(request));
    if (result.reason == FinishReason::ContextFull)
        throw_error("the benchmark exceeds the context length of {} tokens", engine.get_info().context_length);
    return result.counts;
}

std::vector<TokenId> make_random_tokens(int count, int vocab_size, unsigned seed) {
    std::mt19937 random(seed);
    std::vector<TokenId> tokens(count);
    for (TokenId& token : tokens) token = static_cast<TokenId>(random() % vocab_size);
    return tokens;
}

/// Builds the prompt of the decode benchmark. A real question is needed only for a realistic draft acceptance rate.
std::vector<TokenId> make_decode_prompt(const Engine& engine, const BenchOptions& options) {
    const Tokenizer& tokenizer = engine.get_tokenizer();
    std::vector<TokenId> prompt = make_random_tokens(options.depth, engine.get_info().vocab_size, 0);
    if (tokenizer.should_add_bos()) prompt.push_back(*tokenizer.get_bos());
    const ChatPrompt question = ChatTemplate("", "", "").render({.messages = {{.text = options.question}}});
    prompt.append_range(tokenizer.encode(question.text));
    return prompt;
}

double compute_median(std::vector<double> values) {
    std::sort(values.begin(), values.end());
    return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

/// Creates a second backend on the engine's device, because only the engine thread may use the engine's backend.
std::unique_ptr<Backend> make_probe_backend(const ModelInfo& info) {
    if (!info.capabilities.uses_host_memory) return create_gpu_backend({.thread_count = 1, .is_batch_invariant = true});
    return std::make_unique<CpuBackend>(info.thread_count, cpu::select_kernels());
}

Json run_benchmark(Engine& engine, const BenchOptions& options, bool is_speculative) {
    const ModelInfo& info = engine.get_info();
    const std::unique_ptr<Backend> probe = make_probe_backend(info);
    std::vector<double> prefill_rates;
    std::vector<double> decode_rates;
    std::vector<double> bandwidths;
    for (int run = 0; run < options.repetitions; ++run) {
        std::vector<TokenId> prompt = make_random_tokens(options.prompt_tokens, info.vocab_size, run + 1);
        const GenerationCounts counts =
            run_generation(engine, {.prompt = std::move(prompt), .max_tokens = 0, .cache_prompt = false});
        prefill_rates.push_back(1000 * counts.prompt_tokens / counts.prompt_ms);
    }
    // Interleave the bandwidth and decode measurements, so that both run under the same system load.
    for (int run = 0; run < options.repetitions; ++run) {
        const GenerationCounts counts = run_generation(engine, {.prompt = make_decode_prompt(engine, options),
                                                                .sampling = {.temperature = 0},
                                                                .max_tokens = options.generated_tokens + 1,
                                                                .ignore_eos = !is_speculative});
        if (counts.generated_tokens < 2) throw_error("the model generated fewer than 2 tokens; use another --question");
        decode_rates.push_back(1000 * (counts.generated_tokens - 1) / counts.generation_ms);
        bandwidths.push_back(probe->measure_bandwidth());
    }
    const int64_t bytes_per_token =
        info.active_weight_bytes + info.kv_bytes_per_token * (options.depth + options.generated_tokens / 2);
    const EngineStats stats = engine.get_stats();
    Json report{{"architecture", info.architecture},
                {"weight_bytes", info.weight_bytes},
                {"instruction_set", info.instruction_set},
                {"threads", info.thread_count},
                {"prompt_tokens", options.prompt_tokens},
                {"generated_tokens", options.generated_tokens},
                {"depth", options.depth},
                {"prefill_tokens_per_second", compute_median(prefill_rates)},
                {"decode_tokens_per_second", compute_median(decode_rates)},
                {"bytes_per_token", bytes_per_token},
                {"bandwidth_bytes_per_second", compute_median(bandwidths)},
                {"decode_bandwidth_share",
                 compute_median(decode_rates) * static_cast<double>(bytes_per_token) / compute_median(bandwidths)}};
    if (stats.draft_count > 0)
        report["accept_length"] = 1 + static_cast<double>(stats.accepted_tokens) / stats.draft_count;
    return report;
}

std::string format_report(const Json& report, const ModelInfo& info) {
    const std::string device = info.capabilities.is_asynchronous
                                   ? info.instruction_set
                                   : std::format("{} threads with {}", info.thread_count, info.instruction_set);
    const auto get_number = [&](const char* key) { return report.at(key).get<double>(); };
    std::string text = std::format(
        "model      {}, {}, on {}\n"
        "prefill    {:.1f} tokens/s ({} tokens)\n"
        "decode     {:.1f} tokens/s ({} tokens after {})\n"
        "bandwidth  {:.1f} GB/s; decoding reads {:.0f} MB per step, or {:.0f}% of it\n",
        report.at("architecture").get<std::string>(), format_bytes(report.at("weight_bytes")), device,
        get_number("prefill_tokens_per_second"), get_number("prompt_tokens"), get_number("decode_tokens_per_second"),
        get_number("generated_tokens"), get_number("depth"), get_number("bandwidth_bytes_per_second") / 1e9,
        get_number("bytes_per_token") / 1e6, 100 * get_number("decode_bandwidth_share"));
    if (report.contains("accept_length"))
        text += std::format("drafts     accept length {:.2f}\n", get_number("accept_length"));
    return text;
}

}  // namespace

int execute_bench_command(const Arguments& arguments) {
    Flags flags("bench", "Measure prefill and decode throughput in tokens/s, and memory bandwidth utilization.");
    BenchOptions options;
    flags.add_option("-p, --n-prompt N", options.prompt_tokens, "prompt length in tokens (default: 512)")
        .set_range(1, 1 << 20);
    flags.add_option("-n, --n-gen N", options.generated_tokens, "tokens to generate (default: 128)")
        .set_range(1, 1 << 20);
    flags.add_option("-d, --n-depth N", options.depth, "context tokens before decoding (default: 0)")
        .set_range(0, 1 << 20);
    flags.add_option("-r, --repetitions N", options.repetitions, "number of runs; reports the median (default: 5)")
        .set_range(1, 1000);
    flags.add_option("--question TEXT", options.question, "decode prompt; affects only speculative decoding");
    flags.add_option("--json", options.as_json, "print the results as JSON");
    const ModelFlags model_flags(flags);
    flags.parse(arguments);

    const ModelFiles files = model_flags.resolve_files();
    EngineOptions engine_options = model_flags.get_engine_options();
    // Disable n-gram drafts, which would only measure how repetitive the output is.
    if (files.drafter.empty()) engine_options.speculation.is_enabled = false;
    Engine engine(files, engine_options);
    const Json report = run_benchmark(engine, options, engine_options.speculation.is_enabled);
    write_output(options.as_json ? dump_json(report) + "\n" : format_report(report, engine.get_info()));
    return 0;
}

}  // namespace runnel
