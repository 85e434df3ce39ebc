#include <algorithm>
#include <format>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "cli/calibration_text.h"
#include "cli/commands.h"
#include "cli/compat_flags.h"
#include "cli/perplexity_stats.h"
#include "cli/reference_logits.h"
#include "engine/engine.h"
#include "frontend/console.h"
#include "frontend/model_flags.h"
#include "frontend/progress_bar.h"
#include "ops/sampling/logprobs.h"

namespace runnel {
namespace {

constexpr int default_chunk_size = 512;

using LogprobRows = std::vector<std::vector<float>>;  ///< one row per scored position of a chunk
/// Takes a chunk and its index, and returns the reference model's logprobs. May be null.
using ChunkReference = std::function<LogprobRows(std::span<const TokenId>, int64_t)>;

/// Calls on_logits(index, logits) for each scored position of `chunk`; index 0 is the first scored position.
void run_chunk(Engine& engine, std::span<const TokenId> chunk, std::optional<TokenId> bos,
               const std::function<void(int, std::span<const float>)>& on_logits) {
    const int chunk_size = static_cast<int>(chunk.size());
    std::vector<TokenId> input(chunk.begin(), chunk.end() - 1);
    input[0] = bos.value_or(input[0]);
    const PositionRange scored{get_first_scored_position(chunk_size), chunk_size - 1};
    engine.generate({.prompt = std::move(input), .max_tokens = 0, .cache_prompt = false, .logits_range = scored},
                    [&](int position, std::span<const float> logits) { on_logits(position - scored.first, logits); });
}

std::optional<TokenId> get_chunk_bos(const Engine& engine) {
    return engine.get_tokenizer().should_add_bos() ? engine.get_tokenizer().get_bos() : std::nullopt;
}

void check_vocab_size(const std::filesystem::path& reference, int size, const Engine& engine) {
    if (const int expected = engine.get_info().vocab_size; size != expected)
        throw_error("{} has a vocabulary of {} tokens; expected {}", reference.string(), size, expected);
}

ChunkReference make_file_reference(const ReferenceLogits& file) {
    return [&file](std::span<const TokenId> /*chunk*/, int64_t chunk_index) {
        const int row_count = count_scored_positions(file.get_chunk_size());
        LogprobRows rows(row_count);
        for (int i = 0; i < row_count; ++i) rows[i] = file.read_logprobs(chunk_index * row_count + i);
        return rows;
    };
}

/// Loads the reference model with an F16 KV cache and no --quantize, so that one file can measure the loss of either.
ChunkReference make_model_reference(const std::filesystem::path& path, const Engine& engine, EngineOptions options) {
    options.key_type = options.value_type = BlockType::F16;
    const auto reference = std::make_shared<Engine>(ModelFiles{.model = path, .load_vision = false}, options);
    check_vocab_size(path, reference->get_info().vocab_size, engine);
    for (TokenId token = 0; token < engine.get_info().vocab_size; ++token) {
        const Tokenizer& tokenizer = engine.get_tokenizer();
        const Tokenizer& reference_tokenizer = reference->get_tokenizer();
        if (!tokenizer.is_unused(token) && !reference_tokenizer.is_unused(token) &&
            tokenizer.get_piece(token) != reference_tokenizer.get_piece(token))
            throw_error("the vocabulary of {} differs from the model's at token {}", path.string(), token);
    }
    return [reference, bos = get_chunk_bos(engine)](std::span<const TokenId> chunk, int64_t /*chunk_index*/) {
        LogprobRows rows;
        run_chunk(*reference, chunk, bos, [&](int /*index*/, std::span<const float> logits) {
            const double normalizer = log_sum_exp(logits);
            for (float& value : rows.emplace_back(logits.begin(), logits.end()))
                value = static_cast<float>(value - normalizer);
        });
        return rows;
    };
}

PerplexityStats score_chunks(Engine& engine, std::span<const TokenId> tokens, int chunk_size, int64_t chunk_count,
                             const ChunkReference& reference) {
    ProgressBar progress("scoring", ProgressBar::Unit::Items);
    PerplexityStats scores;
    for (int64_t i = 0; i < chunk_count; ++i) {
        progress.update(i, chunk_count);
        const std::span<const TokenId> chunk = tokens.subspan(i * chunk_size, chunk_size);
        const LogprobRows expected = reference ? reference(chunk, i) : LogprobRows(count_scored_positions(chunk_size));
        run_chunk(engine, chunk, get_chunk_bos(engine), [&](int index, std::span<const float> logits) {
            scores.add_token(logits, chunk[get_first_scored_position(chunk_size) + index + 1], expected[index]);
        });
    }
    return scores;
}

Json serialize_scores(const PerplexityStats& scores, int64_t chunk_count, bool has_reference) {
    Json report{{"chunks", chunk_count}, {"tokens", scores.get_token_count()}};
    const auto add_estimate = [&](const std::string& key, Estimate estimate) {
        report[key] = estimate.value;
        report[key + "_error"] = estimate.standard_error;
    };
    add_estimate("perplexity", scores.compute_perplexity());
    if (!has_reference) return report;
    add_estimate("mean_kl", scores.compute_mean_kl());
    add_estimate("p99_kl", scores.compute_kl_quantile(0.99));
    add_estimate("top1_agreement", scores.compute_top1_agreement());
    return report;
}

/// Formats `report`. Standard errors are printed only with --reference, because scripts may parse the other format.
std::string format_scores(const Json& report, bool show_standard_errors) {
    std::string text = std::format("perplexity       {:.4f} over {} tokens\n", report["perplexity"].get<double>(),
                                   report["tokens"].get<int64_t>());
    const auto add_line = [&](std::string_view label, const std::string& key, bool is_fraction) {
        if (!report.contains(key)) return;
        const auto format_number = [&](double value) {
            return is_fraction ? std::format("{:.2f}%", 100 * value) : std::format("{:.6f}", value);
        };
        text += std::format("{:17}{}{}\n", label, format_number(report[key]),
                            show_standard_errors ? " ± " + format_number(report[key + "_error"]) : "");
    };
    add_line("mean KL", "mean_kl", false);
    if (show_standard_errors) add_line("99th pct. KL", "p99_kl", false);
    add_line("top-1 agreement", "top1_agreement", true);
    return text;
}

}  // namespace

int execute_perplexity_command(const Arguments& arguments) {
    Flags flags("perplexity", "Measure perplexity and KL divergence on a text, in chunks of -c tokens (default: 512).");
    std::filesystem::path text_file;
    std::filesystem::path reference_model;
    std::filesystem::path logits_file;
    int max_chunks = 1 << 30;
    bool as_json = false;
    flags.add_option("-f, --file FILE", text_file, "text, or JSON lines of chats or texts");
    flags.add_option("--reference MODEL", reference_model,
                     "reference model for KL divergence on --file, such as the unquantized model");
    flags.add_option("--kl-divergence-base FILE", logits_file,
                     "reference logits saved by llama-perplexity, instead of --file");
    flags.add_option("--chunks N", max_chunks, "maximum number of chunks to evaluate").set_range(1, 1 << 30);
    flags.add_option("--json", as_json, "print the results as JSON");
    const ModelFlags model_flags(flags);
    const CompatFlags compat_flags(flags);
    flags.parse(arguments);
    compat_flags.log_notice();
    if (text_file.empty() == logits_file.empty()) throw_error("specify exactly one of -f and --kl-divergence-base");
    if (!reference_model.empty() && text_file.empty()) throw_error("--reference requires -f");

    std::optional<ReferenceLogits> saved_logits;
    if (!logits_file.empty()) saved_logits.emplace(logits_file);
    EngineOptions options = model_flags.get_engine_options();
    const int requested_size = options.context_length;
    int chunk_size = requested_size > 0 ? requested_size : default_chunk_size;
    if (saved_logits) chunk_size = saved_logits->get_chunk_size();
    if (requested_size > 0 && requested_size != chunk_size)
        throw_error("-c is {}, but {} has chunks of {} tokens", requested_size, logits_file.string(), chunk_size);
    if (chunk_size < 4) throw_error("-c is {}; a chunk needs at least 4 tokens", chunk_size);
    ModelFiles files = model_flags.resolve_files();
    files.load_vision = false;
    options.context_length = chunk_size;
    options.max_cache_bytes = 0;
    options.speculation.is_enabled = false;
    Engine engine(files, options);
    ChunkReference reference;
    if (saved_logits) {
        check_vocab_size(logits_file, saved_logits->get_vocab_size(), engine);
        reference = make_file_reference(*saved_logits);
    }
    if (!reference_model.empty()) reference = make_model_reference(reference_model, engine, options);
    const std::vector<TokenId> tokens =
        saved_logits ? saved_logits->get_tokens() : read_corpus_tokens(text_file, open_checkpoint(files.model));
    const int64_t chunk_count = std::min<int64_t>(std::ssize(tokens) / chunk_size, max_chunks);
    if (chunk_count == 0)
        throw_error("{} has {} tokens, and one chunk needs {}; lower -c", text_file.string(), tokens.size(),
                    chunk_size);

    const PerplexityStats scores = score_chunks(engine, tokens, chunk_size, chunk_count, reference);
    const Json report = serialize_scores(scores, chunk_count, reference != nullptr);
    write_output(as_json ? dump_json(report) + "\n" : format_scores(report, !reference_model.empty()));
    return 0;
}

}  // namespace runnel
