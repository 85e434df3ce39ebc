#pragma once

#include <cstdint>
#include <memory>

#include "chat/delimiter_scanner.h"
#include "chat/markdown_state.h"
#include "grammar/gbnf_automaton.h"
#include "grammar/grammar.h"

namespace runnel {

/// The compiled grammars and options that define valid output. Any text is valid without a JSON or GBNF grammar.
struct OutputSpec {
    std::shared_ptr<const grammar::ToolCallGrammar> tool_grammar;  ///< null leaves tool calls unconstrained
    std::shared_ptr<const grammar::Grammar> json_grammar;
    std::shared_ptr<const grammar::Gbnf> gbnf;  ///< excludes the other two grammars
    bool call_required = false;
    bool single_call = false;
    const ChatFormat* format = nullptr;

    /// The delimiters that are single tokens. A forced delimiter must use that token, because a model does not
    /// recognize the delimiter when it is spelled with several tokens.
    DelimiterMask single_token_delimiters = 0;

    bool allows_json() const { return json_grammar && !call_required; }
};

/// The effect on an XML call if the partly matched delimiter is completed as a block delimiter.
enum class BlockEndEffect : uint8_t { None, EndsValidCall, EndsInvalidCall };

struct OutputState {
    enum class Phase : uint8_t {
        Text,
        Reasoning,
        EndingReasoning,  ///< only </think> may follow
        Whitespace,       ///< text is not allowed: before constrained content, or around tool call blocks
        Block,
        BlockEnd,  ///< the calls are complete, and a block delimiter or the end of the turn must follow
        UndelimitedCalls,
        JsonContent,
        Gbnf,
    };

    Phase phase = Phase::Text;
    BlockEndEffect end_effect = BlockEndEffect::None;
    uint8_t function_end_size = 0;  ///< bytes of `</function>` at the end of the block, ignoring whitespace after it
    bool may_reason = false;        ///< the output so far is only whitespace
    bool has_call = false;
    uint8_t space_count = 0;  ///< in the current Whitespace or BlockEnd phase
    DelimiterScanner scanner;
    MarkdownState markdown;
    grammar::Matcher matcher;  ///< in the Text phase, matches a candidate for undelimited calls
    grammar::GbnfPosition gbnf_state;

    bool operator==(const OutputState&) const = default;
};

/// A byte-level automaton for valid output: reasoning, followed by text, tool calls, JSON or GBNF output. It segments
/// the output as OutputParser does. With a GBNF grammar, an instance serves only one sequence.
class OutputAutomaton {
public:
    explicit OutputAutomaton(OutputSpec spec);

    OutputState make_start_state(bool in_reasoning, bool may_reason) const;

    /// Each returns the state inside the JSON value or GBNF output that `prefill` starts, or nullopt if it starts none.
    /// The JSON state is valid for every automaton with this `spec`; the GBNF state only for this automaton.
    static std::optional<OutputState> match_json_prefill(const OutputSpec& spec, std::string_view prefill);
    std::optional<OutputState> match_gbnf_prefill(std::string_view prefill) const;

    /// Sets `next`, which must not alias `state`, to the state after `byte`. Returns false if `byte` is not allowed.
    /// `is_delimiter_token` says that `byte` belongs to a token that is exactly one delimiter.
    bool consume_byte(const OutputState& state, char byte, OutputState& next, bool is_delimiter_token = false) const;

    bool can_end(const OutputState& state) const;

    /// Returns whether `state` allows all text without '<', '>' and the bytes that confirm undelimited calls.
    static bool is_unconstrained(const OutputState& state);

    /// Returns the GBNF automaton if GBNF output may start or continue at `state`, and null otherwise.
    grammar::GbnfAutomaton* find_active_gbnf(const OutputState& state) const;

    /// Returns null if there is no GBNF grammar.
    grammar::GbnfAutomaton* get_gbnf_automaton() const { return gbnf_automaton_.get(); }

    /// Returns whether `state` is inside tool calls, a JSON value or GBNF output.
    static bool is_in_grammar(const OutputState& state);

    /// Moves `state` from Reasoning to EndingReasoning.
    void end_reasoning(OutputState& state) const;

    const DelimiterTexts& get_delimiters() const { return delimiter_texts_; }

    /// Returns the delimiter that must come next, apart from whitespace. After a call, prefers the end delimiter.
    std::optional<Delimiter> find_forced_delimiter(const OutputState& state) const;

private:
    using Phase = OutputState::Phase;

    static constexpr int max_spaces = 4;
    static constexpr int max_spaces_after_optional_calls = 64;

    bool advance_text(const OutputState& state, char byte, OutputState& next) const;
    bool advance_between_values(const OutputState& state, char byte, OutputState& next, bool is_delimiter_token) const;
    bool advance_xml_call(const OutputState& state, char byte, std::optional<Delimiter> delimiter,
                          OutputState& next) const;
    static bool advance_value(const grammar::Matcher& matcher, char byte, OutputState& next);
    bool advance_gbnf(const OutputState& state, char byte, OutputState& next) const;
    bool consume_delimiter(Delimiter delimiter, const OutputState& state, OutputState& next) const;

    /// Returns the delimiters that may follow in a phase that allows no text.
    DelimiterMask get_allowed_delimiters(const OutputState& state) const;
    bool may_call(const OutputState& state) const;
    bool allows_text() const { return !spec_.json_grammar && !spec_.gbnf && !spec_.call_required; }
    void enter_top_level(OutputState& state) const;

    OutputSpec spec_;
    DelimiterTexts delimiter_texts_;
    std::unique_ptr<grammar::GbnfAutomaton> gbnf_automaton_;
};

}  // namespace runnel
