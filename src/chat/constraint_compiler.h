#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/lru_cache.h"
#include "base/token_constraint.h"
#include "chat/output_parser.h"
#include "grammar/gbnf.h"
#include "grammar/grammar.h"

namespace runnel {

class ConstraintVocabulary;
class Tokenizer;

struct ResponseFormat {
    const Json* schema = nullptr;
    bool strict = false;
    std::string field_name;  ///< identifies the schema or grammar in error messages
    std::string_view gbnf;   ///< used if `schema` is null
};

/// The constraints on a request's output. The caller owns the schemas and strings, and may free them after compilation.
struct StructuredOutputOptions {
    std::vector<grammar::ToolSchema> tools;  ///< the tools that the model may call
    bool call_required = false;
    bool single_call = false;
    bool restricts_tools = false;  ///< the prompt lists more than `tools`, so a call must name one of `tools`
    bool use_tool_grammar = true;  ///< false leaves optional tool calls unconstrained
    std::optional<ResponseFormat> response_format;  ///< nullopt allows any text
    std::optional<int> reasoning_budget;            ///< tokens of reasoning before its end delimiter is forced
    bool in_reasoning = false;                      ///< the prompt ends inside a reasoning block
    bool after_reasoning = false;                   ///< the prompt ends with the end-of-reasoning delimiter
    bool continues_prefill = false;                 ///< after a prefill or in a text completion: reasoning cannot start
    std::string_view prefill;    ///< prefilled content, which may be a prefix of the constrained output
    bool streams_calls = false;  ///< stream long tool calls if they are constrained

    /// With a response format, calls are always constrained, because a malformed call would become the content.
    bool should_constrain_calls() const {
        return !tools.empty() && (use_tool_grammar || call_required || response_format);
    }
};

struct CompiledConstraints {
    std::vector<std::unique_ptr<TokenConstraint>> per_sequence;  ///< entries are null if any output is allowed
    grammar::IgnoredKeywords ignored_keywords;
};

/// `options` must outlive the result.
OutputParserOptions make_parser_options(const StructuredOutputOptions& options,
                                        ReasoningFormat format = ReasoningFormat::Deepseek);

/// Compiles StructuredOutputOptions into token constraints. Create one per model: it holds a lazily built vocabulary
/// index and bounded caches of compiled schemas and grammars. Thread-safe.
class ConstraintCompiler {
public:
    /// `tokenizer` must outlive the compiler and every constraint that it creates.
    ConstraintCompiler(const Tokenizer& tokenizer, const ChatFormat& format);

    /// Throws Error, naming the field, for an invalid grammar or a strict schema that cannot be enforced.
    CompiledConstraints compile(const StructuredOutputOptions& options, size_t sequence_count = 1) const;

private:
    std::shared_ptr<const grammar::Grammar> get_json_grammar(const ResponseFormat& format) const;
    std::shared_ptr<const grammar::Gbnf> get_gbnf_grammar(const ResponseFormat& format) const;
    std::shared_ptr<const grammar::ToolCallGrammar> get_tool_grammar(const StructuredOutputOptions& options) const;

    const Tokenizer& tokenizer_;
    const ChatFormat& format_;
    mutable std::mutex vocabulary_mutex_;
    mutable std::shared_ptr<const ConstraintVocabulary> vocabulary_;
    // Each cache key serializes all inputs of the compilation.
    mutable LruCache<std::string, std::shared_ptr<const grammar::Grammar>> json_cache_;
    mutable LruCache<std::string, std::shared_ptr<const grammar::ToolCallGrammar>> tool_cache_;
    mutable LruCache<std::string, std::shared_ptr<const grammar::Gbnf>> gbnf_cache_;
};

}  // namespace runnel
