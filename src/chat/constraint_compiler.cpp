#include "chat/constraint_compiler.h"

#include <algorithm>
#include <format>

#include "chat/output_constraint.h"
#include "grammar/work_budget.h"

namespace runnel {
namespace {

constexpr size_t grammar_cache_bytes = size_t{96} << 20;
constexpr size_t min_grammar_bytes = size_t{256} << 10;
constexpr size_t max_prefill_grammar_work = 1'000'000;  // total for all sequences of a request

/// Compiles outside the cache's lock, so that one slow schema does not block other requests.
template <typename Compiled, typename Compile>
Compiled find_or_compile(LruCache<std::string, Compiled>& cache, std::string key, const Compile& compile) {
    if (const std::optional<Compiled> cached = cache.find(key)) return *cached;
    Compiled compiled = compile();
    const size_t bytes = compiled->get_cost() * grammar::bytes_per_work_unit + key.size();
    cache.insert(std::move(key), compiled, std::max(bytes, min_grammar_bytes));
    return compiled;
}

bool may_reason(const StructuredOutputOptions& options) {
    if (options.continues_prefill) return false;
    return !options.after_reasoning || !(options.response_format || options.call_required);
}

/// A grammar that contains a reasoning delimiter also constrains the reasoning, which the prompt may have opened.
OutputState make_gbnf_start_state(const OutputAutomaton& automaton, const StructuredOutputOptions& options,
                                  std::string_view gbnf, const Tokenizer& tokenizer, const Delimiters& delimiters) {
    if (!options.prefill.empty()) {
        if (std::optional<OutputState> prefilled = automaton.match_gbnf_prefill(options.prefill)) return *prefilled;
    }
    if (!gbnf.contains(delimiters.think_start) && !gbnf.contains(delimiters.think_end)) {
        return automaton.make_start_state(options.in_reasoning, may_reason(options));
    }
    OutputState start = automaton.make_start_state(false, false);
    if (!options.in_reasoning) return start;
    if (std::optional<OutputState> opened = automaton.match_gbnf_prefill(delimiters.think_start)) return *opened;
    const TokenId think_start_token = tokenizer.find_token(delimiters.think_start).value_or(no_token);
    start.phase = OutputState::Phase::Gbnf;
    const auto next = automaton.get_gbnf_automaton()->consume_token(start.gbnf_state, think_start_token, std::nullopt);
    start.gbnf_state = next.value_or(start.gbnf_state);
    return start;
}

}  // namespace

OutputParserOptions make_parser_options(const StructuredOutputOptions& options, ReasoningFormat format) {
    return {.tools = options.tools,
            .single_call = options.single_call,
            .in_reasoning = options.in_reasoning,
            .after_reasoning = options.after_reasoning,
            .continues_prefill = options.continues_prefill,
            .reasoning_format = format,
            .expects_json = options.response_format && options.response_format->schema,
            .is_verbatim = options.response_format && !options.response_format->schema,
            .streams_calls = options.streams_calls && options.should_constrain_calls()};
}

ConstraintCompiler::ConstraintCompiler(const Tokenizer& tokenizer, const ChatFormat& format)
    : tokenizer_(tokenizer),
      format_(format),
      json_cache_(grammar_cache_bytes),
      tool_cache_(grammar_cache_bytes),
      gbnf_cache_(grammar_cache_bytes) {}

CompiledConstraints ConstraintCompiler::compile(const StructuredOutputOptions& options, size_t sequence_count) const {
    CompiledConstraints constraints{std::vector<std::unique_ptr<TokenConstraint>>(sequence_count)};
    OutputSpec spec{.call_required = options.call_required, .single_call = options.single_call, .format = &format_};
    const std::optional<ResponseFormat>& response = options.response_format;
    if (response && response->schema) {
        spec.json_grammar = get_json_grammar(*response);
        constraints.ignored_keywords = spec.json_grammar->get_ignored_keywords();
    } else if (response) {
        if (!options.tools.empty()) throw_error("{} cannot be used together with tools", response->field_name);
        spec.gbnf = get_gbnf_grammar(*response);
    }
    if (options.should_constrain_calls()) {
        spec.tool_grammar = get_tool_grammar(options);
        constraints.ignored_keywords.merge(spec.tool_grammar->get_ignored_keywords());
    }
    const bool can_reason = options.in_reasoning || !options.continues_prefill;
    if (!response && !spec.tool_grammar && !(options.reasoning_budget && can_reason)) return constraints;

    if (const std::lock_guard lock(vocabulary_mutex_); !vocabulary_) {
        vocabulary_ = std::make_shared<const ConstraintVocabulary>(tokenizer_, format_);
    }
    spec.single_token_delimiters = vocabulary_->get_single_token_delimiters();
    const std::optional<OutputState> prefilled_json = OutputAutomaton::match_json_prefill(spec, options.prefill);
    for (auto& constraint : constraints.per_sequence) {
        OutputAutomaton automaton(spec);
        auto start = prefilled_json.value_or(automaton.make_start_state(options.in_reasoning, may_reason(options)));
        if (response && spec.gbnf) {
            grammar::StepBudget& budget = automaton.get_gbnf_automaton()->get_budget();
            if (!options.prefill.empty()) budget = grammar::StepBudget(max_prefill_grammar_work / sequence_count);
            start = make_gbnf_start_state(automaton, options, response->gbnf, tokenizer_, format_.get_delimiters());
            budget = grammar::StepBudget();
        }
        constraint = make_output_constraint(vocabulary_, std::move(automaton), std::move(start),
                                            options.reasoning_budget.value_or(-1));
    }
    return constraints;
}

std::shared_ptr<const grammar::Grammar> ConstraintCompiler::get_json_grammar(const ResponseFormat& format) const {
    return find_or_compile(json_cache_, std::format("{} {}", format.strict, dump_json(*format.schema)),
                           [&] { return grammar::compile_json(*format.schema, format.strict, format.field_name); });
}

std::shared_ptr<const grammar::Gbnf> ConstraintCompiler::get_gbnf_grammar(const ResponseFormat& format) const {
    return find_or_compile(gbnf_cache_, std::string(format.gbnf), [&] {
        return std::make_shared<const grammar::Gbnf>(format.gbnf, tokenizer_, format.field_name);
    });
}

std::shared_ptr<const grammar::ToolCallGrammar> ConstraintCompiler::get_tool_grammar(
    const StructuredOutputOptions& options) const {
    const grammar::ToolCallOptions flags{.single_call = options.single_call,
                                         .lenient = !options.call_required,
                                         .allows_undeclared_tools = !options.call_required && !options.restricts_tools};
    std::string key = std::format("{} {} {}", flags.single_call, flags.lenient, flags.allows_undeclared_tools);
    for (const grammar::ToolSchema& tool : options.tools) {
        key += std::format(" {}:{} {} {}", tool.name.size(), tool.name, tool.strict,
                           tool.parameters ? dump_json(*tool.parameters) : "null");
    }
    return find_or_compile(tool_cache_, std::move(key),
                           [&] { return format_.compile_tool_grammar(options.tools, flags); });
}

}  // namespace runnel
