// Benchmarks constrained decoding and output parsing with a synthetic vocabulary of 128,000 tokens.

#include <cstdlib>
#include <random>
#include <set>

#include <benchmark/benchmark.h>
#include <nlohmann/json.hpp>

#include "base/file.h"
#include "chat/chat_format.h"
#include "chat/constraint_compiler.h"
#include "ops/sampling/batch_sampler.h"
#include "support/piece_tokenizer.h"

namespace runnel {
namespace {

constexpr size_t vocabulary_size = 128'000;

/// Returns about 70% Latin words, 20% other scripts, 1% numbers, 7% punctuation and 2% incomplete UTF-8 sequences.
std::vector<std::string> make_synthetic_pieces() {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): every run must have the same vocabulary
    const auto make_random_text = [&random](std::string_view bytes, size_t count) {
        std::string text;
        while (text.size() < count) text += bytes[random() % bytes.size()];
        return text;
    };
    std::set<std::string> pieces;
    while (pieces.size() < vocabulary_size - piece_tokenizer_base_size) {
        const unsigned kind = random() % 100;
        std::string piece = random() % 2 == 0 ? " " : "";
        if (kind < 68) {
            piece += make_random_text("eeeetttaaooiinnsshrrdlcumwfgypbvk", 2 + random() % 8);
        } else if (kind < 89) {
            const char32_t script = random() % 2 == 0 ? 0x430 : 0x4E00;
            for (unsigned i = random() % 4; i < 4; ++i) utf8::append(piece, script + random() % (script / 32));
            if (kind >= 87) piece.pop_back();
        } else if (kind < 92) {
            piece = make_random_text("0123456789", 3);
        } else {
            piece += make_random_text("\"'()[]{},.:;=<>/\\-_*\n", 2 + random() % 3);
        }
        if (piece.size() > 1) pieces.insert(piece);
    }
    return {pieces.begin(), pieces.end()};
}

const Tokenizer& get_tokenizer() {
    static const Tokenizer tokenizer = make_piece_tokenizer(make_synthetic_pieces());
    return tokenizer;
}

const ConstraintCompiler& get_compiler() {
    static const ConstraintCompiler instance(get_tokenizer(), detect_chat_format());
    return instance;
}

StructuredOutputOptions make_fifty_tools(int variant) {
    static const Json parameters = Json::parse(R"({"type": "object", "required": ["text", "unit"], "properties": {
        "text": {"type": "string"}, "title": {"type": "string", "maxLength": 40},
        "unit": {"enum": ["metric", "imperial", "nautical"]}, "count": {"type": "integer", "minimum": 1, "maximum": 500},
        "ratio": {"anyOf": [{"type": "number", "exclusiveMinimum": 0}, {"type": "null"}]},
        "at": {"type": "string", "format": "date-time"}, "line": {"type": "string", "pattern": "^[^#]*$"},
        "items": {"type": "array", "items": {"$ref": "#/$defs/item"}}},
        "$defs": {"item": {"type": "object", "properties": {"id": {"type": "string", "format": "uuid"},
                                                            "parts": {"items": {"$ref": "#/$defs/item"}}}}}})");
    StructuredOutputOptions options;
    for (int i = 0; i < 50; ++i) options.tools.push_back({"tool_" + std::to_string(variant * 50 + i), &parameters});
    return options;
}

std::unique_ptr<TokenConstraint> make_constraint(std::string_view text) {
    static const StructuredOutputOptions options = make_fifty_tools(0);
    std::unique_ptr<TokenConstraint> constraint = std::move(get_compiler().compile(options).per_sequence[0]);
    for (const TokenId token : get_tokenizer().encode(text)) constraint->accept_token(token);
    return constraint;
}

void index_vocabulary(benchmark::State& state) {
    const Tokenizer& tokenizer = get_tokenizer();
    while (state.KeepRunning()) ConstraintCompiler(tokenizer, detect_chat_format()).compile({.reasoning_budget = 0});
}
BENCHMARK(index_vocabulary)->Unit(benchmark::kMillisecond);

void compile_fifty_tools(benchmark::State& state, bool is_cached) {
    make_constraint("");
    for (int variant = 1; state.KeepRunning(); ++variant) {
        state.PauseTiming();
        const StructuredOutputOptions options = make_fifty_tools(is_cached ? 0 : variant);
        state.ResumeTiming();
        get_compiler().compile(options);
    }
}
BENCHMARK_CAPTURE(compile_fifty_tools, new, false)->Unit(benchmark::kMillisecond);
BENCHMARK_CAPTURE(compile_fifty_tools, cached, true)->Unit(benchmark::kMillisecond);

void compute_mask(benchmark::State& state, const std::string& call) {
    std::vector<float> logits(vocabulary_size);
    while (state.KeepRunning()) {
        state.PauseTiming();  // a constraint caches its last mask, so create a new one
        const std::unique_ptr<TokenConstraint> constraint = make_constraint("<|tool_call_start|>" + call);
        state.ResumeTiming();
        constraint->apply_mask(logits);
    }
}
BENCHMARK_CAPTURE(compute_mask, tool_name, "[")->Unit(benchmark::kMillisecond);
BENCHMARK_CAPTURE(compute_mask, any_argument_name, "[tool_7(")->Unit(benchmark::kMillisecond);
BENCHMARK_CAPTURE(compute_mask, enum, "[tool_7(unit='")->Unit(benchmark::kMillisecond);
BENCHMARK_CAPTURE(compute_mask, number, "[tool_7(ratio=1")->Unit(benchmark::kMillisecond);
BENCHMARK_CAPTURE(compute_mask, string, "[tool_7(text='a")->Unit(benchmark::kMillisecond);
BENCHMARK_CAPTURE(compute_mask, after_string, "[tool_7(text='a'")->Unit(benchmark::kMillisecond);
BENCHMARK_CAPTURE(compute_mask, wide_pattern, "[tool_7(line='a")->Unit(benchmark::kMillisecond);
BENCHMARK_CAPTURE(compute_mask, text, "[tool_7(text='', unit='metric')]<|tool_call_end|>")
    ->Unit(benchmark::kMillisecond);

/// Samples 16 rows after `call` on state.range(0) threads. Each row needs a mask, because its top token is rejected.
void sample_constrained_rows(benchmark::State& state, const std::string& call) {
    constexpr int row_count = 16;
    ThreadPool pool(static_cast<int>(state.range(0)));
    BatchSampler sampler(pool, {.size = vocabulary_size});
    const SamplingOptions options{.temperature = 0};
    std::vector<std::unique_ptr<TokenConstraint>> constraints(row_count);
    std::vector<SamplingChain> chains(row_count);
    std::vector<SampledTokens> results(row_count);
    std::vector<float> logits;
    while (state.KeepRunning()) {
        state.PauseTiming();
        logits.assign(row_count * vocabulary_size, 0);  // token 0 ends the turn
        for (int row = 0; row < row_count; ++row) {
            constraints[row] = make_constraint("<|tool_call_start|>" + call);
            chains[row] = {{.options = &options, .constraint = constraints[row].get()}, row};
        }
        state.ResumeTiming();
        sampler.submit({logits.data(), row_count, vocabulary_size}, chains, results);
        sampler.collect();
    }
}

void add_thread_counts(benchmark::internal::Benchmark* benchmark) {
    benchmark->ArgName("threads")->Arg(1)->Arg(2)->UseRealTime()->Unit(benchmark::kMillisecond);
}
BENCHMARK_CAPTURE(sample_constrained_rows, enum, "[tool_7(unit='")->Apply(add_thread_counts);
BENCHMARK_CAPTURE(sample_constrained_rows, string, "[tool_7(text='a")->Apply(add_thread_counts);

/// Decodes a tool call one byte at a time. Each step queries the forced tokens and checks one token. If `is_rejected`,
/// it also computes a mask, as after a rejected sample.
void decode_step(benchmark::State& state, bool is_rejected) {
    const std::vector<TokenId> tokens = get_tokenizer().encode(
        R"(<|tool_call_start|>[tool_7(unit="metric", count=12, text="Bring the washing in before it rains, and close )"
        R"(the upstairs windows.", at="2026-05-01T10:00:00Z")]<|tool_call_end|>)");
    std::vector<float> logits(vocabulary_size);
    make_constraint("");
    while (state.KeepRunningBatch(static_cast<int64_t>(tokens.size()))) {
        const std::unique_ptr<TokenConstraint> constraint = make_constraint("");
        for (const TokenId token : tokens) {
            constraint->get_forced_tokens();
            if (!constraint->is_allowed(token)) return state.SkipWithError("the constraint rejected the tool call");
            if (is_rejected) constraint->apply_mask(logits);
            constraint->accept_token(token);
        }
    }
}
BENCHMARK_CAPTURE(decode_step, allowed, false)->Unit(benchmark::kMillisecond);
BENCHMARK_CAPTURE(decode_step, rejected, true)->Unit(benchmark::kMillisecond);

/// Decodes `text` using the longest matching tokens, and computes a mask before each token.
void mask_every_token(benchmark::State& state, const std::string& grammar, std::string_view text) {
    std::vector<TokenId> tokens;
    for (size_t size = 0; !text.empty(); text.remove_prefix(size)) {
        size = std::min(text.size(), get_tokenizer().get_max_piece_bytes());
        while (!get_tokenizer().find_token(text.substr(0, size))) --size;
        tokens.push_back(get_tokenizer().find_token(text.substr(0, size)).value_or(no_token));
    }
    const StructuredOutputOptions options{.response_format = ResponseFormat{.gbnf = grammar},
                                          .continues_prefill = true};
    std::vector<float> logits(vocabulary_size);
    get_compiler().compile(options);
    while (state.KeepRunningBatch(static_cast<int64_t>(tokens.size()))) {
        const CompiledConstraints constraints = get_compiler().compile(options);
        for (const TokenId token : tokens) {
            TokenConstraint& constraint = *constraints.per_sequence[0];
            constraint.get_forced_tokens();
            constraint.apply_mask(logits);
            if (!constraint.is_allowed(token)) return state.SkipWithError("the constraint rejected the text");
            constraint.accept_token(token);
        }
    }
}

/// GBNF_DIR is the path of llama.cpp's `grammars` directory.
void decode_gbnf(benchmark::State& state, const char* file, std::string_view text) {
    const char* directory = std::getenv("GBNF_DIR");
    if (directory == nullptr) return state.SkipWithError("GBNF_DIR is not set");
    mask_every_token(state, read_text_file(std::filesystem::path(directory) / file, 1 << 20), text);
}
BENCHMARK_CAPTURE(decode_gbnf, json, "json.gbnf",
                  R"({"name": "Ada Lovelace", "born": 1815, "alive": false, "works": [{"title": "Notes on the )"
                  R"(Analytical Engine", "year": 1843}], "home": {"city": "London", "place": [51.5, -0.12]}})")
    ->Unit(benchmark::kMillisecond);
BENCHMARK_CAPTURE(decode_gbnf, arithmetic, "arithmetic.gbnf",
                  "price*count= total\n(width+2)*(height+(margin*2))/144= area\nspeed*time+15= (distance-offset)\n")
    ->Unit(benchmark::kMillisecond);

/// Throughput must not decrease as the text grows.
void parse_output(benchmark::State& state, const std::string& prefix, std::string_view repeated) {
    std::string text = prefix;
    while (text.size() < static_cast<size_t>(state.range(0))) text += repeated;
    while (state.KeepRunning()) {
        const std::array tools{grammar::ToolSchema{"f"}};
        OutputParser parser(detect_chat_format(), {.tools = tools});
        for (size_t i = 0; i < text.size(); i += 4) parser.feed(std::string_view(text).substr(i, 4));
        parser.finish();
    }
    state.SetBytesProcessed(state.iterations() * static_cast<int64_t>(text.size()));
}

void add_text_sizes(benchmark::internal::Benchmark* benchmark) {
    benchmark->Arg(10'000)->Arg(1'000'000)->Unit(benchmark::kMillisecond);
}
BENCHMARK_CAPTURE(parse_output, text, "", "Some [linked](words) and `code`.\n")->Apply(add_text_sizes);
BENCHMARK_CAPTURE(parse_output, long_argument, "<|tool_call_start|>[f(a='", "it's ")->Apply(add_text_sizes);
BENCHMARK_CAPTURE(parse_output, spaces, "a [f()]", " ")->Apply(add_text_sizes);
BENCHMARK_CAPTURE(parse_output, brackets, "", "[")->Apply(add_text_sizes);
BENCHMARK_CAPTURE(parse_output, nested_calls, "", "[f(a='")->Apply(add_text_sizes);

}  // namespace
}  // namespace runnel
