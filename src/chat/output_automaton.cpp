#include "chat/output_automaton.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "grammar/tags.h"

namespace runnel {
OutputAutomaton::OutputAutomaton(OutputSpec spec)
    : spec_(std::move(spec)),
      delimiter_texts_(get_delimiter_texts(*spec_.format)),
      gbnf_automaton_(spec_.gbnf ? std::make_unique<grammar::GbnfAutomaton>(*spec_.gbnf) : nullptr) {}

OutputState OutputAutomaton::make_start_state(bool in_reasoning, bool may_reason) const {
    OutputState state;
    enter_top_level(state);
    if (in_reasoning) state.phase = Phase::Reasoning;
    state.may_reason = may_reason && !in_reasoning;
    if (gbnf_automaton_) state.space_count = max_spaces;  // whitespace is allowed only after reasoning
    return state;
}

// The value may follow text, as in "Here it is: {". Whitespace outside strings is not limited in a prefill.
std::optional<OutputState> OutputAutomaton::match_json_prefill(const OutputSpec& spec, std::string_view prefill) {
    constexpr size_t max_prefill_steps = 4'000'000;  // counts the parse states other than the first
    if (!spec.allows_json()) return std::nullopt;
    prefill.remove_prefix(std::min(prefill.find_first_not_of(trimmed_whitespace), prefill.size()));
    grammar::Matcher matcher;
    grammar::Matcher next;
    bool follows_text = false;
    bool is_leading_value = prefill.starts_with('{') || prefill.starts_with('[');
    grammar::StepBudget budget(max_prefill_steps);
    for (size_t i = 0; i < prefill.size(); ++i) {
        const char byte = prefill[i];
        budget.spend_units(std::max<size_t>(matcher.count_states(), 1) - 1);
        if (!matcher.consume_byte(byte, next)) {
            if (grammar::is_space(byte) && !matcher.is_in_string()) continue;
            if (is_leading_value && i > 0 && !matcher.is_complete()) {
                throw_error("the final assistant message starts a JSON value that violates the schema at byte {}", i);
            }
            follows_text = i > 0;
            if (!follows_text || byte == '{' || byte == '[') spec.json_grammar->make_matcher().consume_byte(byte, next);
            is_leading_value &= !follows_text && next.count_states() > 0;
        }
        std::swap(matcher, next);
    }
    if (matcher.count_states() == 0 || (follows_text && matcher.is_complete())) return std::nullopt;
    return OutputState{.phase = Phase::JsonContent, .matcher = std::move(matcher)};
}

std::optional<OutputState> OutputAutomaton::match_gbnf_prefill(std::string_view prefill) const {
    OutputState state{.phase = Phase::Gbnf};
    for (const char byte : prefill) {
        if (!gbnf_automaton_->consume_byte(state.gbnf_state, byte, state.gbnf_state)) return std::nullopt;
    }
    return state;
}

bool OutputAutomaton::consume_byte(const OutputState& state, char byte, OutputState& next,
                                   bool is_delimiter_token) const {
    next.phase = state.phase;
    next.end_effect = BlockEndEffect::None;
    next.function_end_size = 0;
    next.has_call = state.has_call;
    next.space_count = state.space_count;
    next.markdown = state.markdown;
    next.scanner = state.scanner;
    const std::optional<Delimiter> delimiter = next.scanner.push_byte(byte, delimiter_texts_);
    const bool extends_delimiter = next.scanner.size() == state.scanner.size() + 1;
    next.may_reason = state.may_reason && (extends_delimiter || (state.scanner.size() == 0 && grammar::is_space(byte)));

    if (is_in_grammar(state)) {
        // Reject the delimiters at which OutputParser would end the value. A quoted string can contain them escaped.
        if (delimiter == Delimiter::TurnEnd) return false;
        if (state.phase == Phase::Gbnf) return advance_gbnf(state, byte, next);
        if (state.phase == Phase::Block && spec_.format->has_literal_call_delimiters()) {
            return advance_xml_call(state, byte, delimiter, next);
        }
        if (delimiter == Delimiter::BlockStart || delimiter == Delimiter::BlockEnd) return false;
        return advance_value(state.matcher, byte, next);
    }
    next.matcher.clear();
    next.gbnf_state = {};
    if (delimiter) return consume_delimiter(*delimiter, state, next);
    if (state.phase == Phase::Reasoning) return true;
    if (state.phase == Phase::Text) return advance_text(state, byte, next);
    return advance_between_values(state, byte, next, is_delimiter_token);
}

bool OutputAutomaton::advance_text(const OutputState& state, char byte, OutputState& next) const {
    next.markdown.push_byte(byte);
    if (state.matcher.consume_byte(byte, next.matcher)) {
        if (spec_.format->confirms_undelimited_calls(byte)) next.phase = Phase::UndelimitedCalls;
    } else if (spec_.format->can_start_undelimited_calls(byte) && may_call(state) &&
               state.markdown.is_at_line_start() && !state.markdown.is_code(byte)) {
        spec_.tool_grammar->make_undelimited_matcher().consume_byte(byte, next.matcher);
    }
    return true;
}

bool OutputAutomaton::advance_between_values(const OutputState& state, char byte, OutputState& next,
                                             bool is_delimiter_token) const {
    const bool opens_reasoning = is_delimiter_token && state.may_reason;
    if (find_active_gbnf(state) && !opens_reasoning && advance_gbnf(state, byte, next)) return true;
    if (state.scanner.size() > 0 || byte == '<') {
        DelimiterMask allowed = get_allowed_delimiters(state);
        if (!is_delimiter_token && state.phase != Phase::BlockEnd) allowed &= ~spec_.single_token_delimiters;
        return next.scanner.size() == state.scanner.size() + 1 && (next.scanner.get_candidates() & allowed) != 0;
    }
    if (state.phase == Phase::EndingReasoning) return false;
    if (gbnf_automaton_ ? byte == '\n' : grammar::is_space(byte)) {
        const bool is_optional_call = state.phase == Phase::BlockEnd && !spec_.call_required;
        return ++next.space_count <= (is_optional_call ? max_spaces_after_optional_calls : max_spaces);
    }
    if (state.phase != Phase::Whitespace || !spec_.allows_json() || state.has_call) return false;
    next.phase = Phase::JsonContent;
    return advance_value(spec_.json_grammar->make_matcher(), byte, next);
}

/// `</function>` followed by either block delimiter ends the call even inside a value.
bool OutputAutomaton::advance_xml_call(const OutputState& state, char byte, std::optional<Delimiter> delimiter,
                                       OutputState& next) const {
    constexpr std::string_view tag = grammar::tags::function_end;
    if (delimiter && state.end_effect != BlockEndEffect::None) {
        next.matcher.clear();
        const OutputState after_call{.phase = Phase::BlockEnd};
        return state.end_effect == BlockEndEffect::EndsValidCall && consume_delimiter(*delimiter, after_call, next);
    }
    const bool follows_tag = state.function_end_size == tag.size();
    if (byte == '<') {
        next.function_end_size = 1;
        const bool is_valid = follows_tag && state.matcher.awaits_block_end();
        if (follows_tag) next.end_effect = is_valid ? BlockEndEffect::EndsValidCall : BlockEndEffect::EndsInvalidCall;
    } else {
        if (follows_tag ? grammar::is_space(byte) : byte == tag[state.function_end_size]) {
            next.function_end_size = state.function_end_size + (follows_tag ? 0 : 1);
        }
        constexpr DelimiterMask block_delimiters = to_mask(Delimiter::BlockStart) | to_mask(Delimiter::BlockEnd);
        if (next.scanner.get_candidates() & block_delimiters) next.end_effect = state.end_effect;
    }
    if (advance_value(state.matcher, byte, next)) return true;
    next.phase = Phase::BlockEnd;
    return next.end_effect == BlockEndEffect::EndsValidCall &&
           (next.scanner.get_candidates() & get_allowed_delimiters(next)) != 0;
}

bool OutputAutomaton::advance_value(const grammar::Matcher& matcher, char byte, OutputState& next) {
    if (!matcher.consume_byte(byte, next.matcher)) return false;
    if (next.phase == Phase::JsonContent || !next.matcher.is_complete()) return true;
    next.matcher.clear();
    next.space_count = 0;
    next.phase = next.phase == Phase::Block ? Phase::BlockEnd : Phase::Text;
    return true;
}

bool OutputAutomaton::advance_gbnf(const OutputState& state, char byte, OutputState& next) const {
    grammar::GbnfPosition position;
    if (!gbnf_automaton_->consume_byte(state.gbnf_state, byte, position)) return false;
    next.phase = Phase::Gbnf;
    next.gbnf_state = position;
    return true;
}

bool OutputAutomaton::consume_delimiter(Delimiter delimiter, const OutputState& state, OutputState& next) const {
    if (!is_unconstrained(state) && (get_allowed_delimiters(state) & to_mask(delimiter)) == 0) return false;
    const bool reasoning = state.phase == Phase::Reasoning || state.phase == Phase::EndingReasoning;
    switch (delimiter) {
        case Delimiter::ThinkStart:
            if (state.may_reason) next.phase = Phase::Reasoning;
            return true;
        case Delimiter::ThinkEnd:
            if (reasoning) {
                next.markdown = {};
                enter_top_level(next);
            }
            return true;
        case Delimiter::BlockStart:
            if (reasoning || !spec_.tool_grammar) return true;
            if (!may_call(state)) return false;
            next.phase = Phase::Block;
            next.matcher = spec_.tool_grammar->make_matcher();
            return true;
        case Delimiter::BlockEnd:
            if (state.phase == Phase::BlockEnd) {
                next.has_call = true;
                enter_top_level(next);
            }
            return true;
        case Delimiter::TurnEnd:
            break;
    }
    return can_end(state);
}

bool OutputAutomaton::can_end(const OutputState& state) const {
    if (is_unconstrained(state)) return allows_text();
    if (state.phase == Phase::JsonContent) return state.matcher.is_complete();
    if (state.phase == Phase::Block) return state.matcher.awaits_block_end();
    if (find_active_gbnf(state)) return gbnf_automaton_->is_accepting(state.gbnf_state);
    return state.scanner.size() == 0 &&
           (state.phase == Phase::BlockEnd || (state.phase == Phase::Whitespace && state.has_call));
}

bool OutputAutomaton::is_unconstrained(const OutputState& state) {
    return state.phase == Phase::Text || state.phase == Phase::Reasoning;
}

grammar::GbnfAutomaton* OutputAutomaton::find_active_gbnf(const OutputState& state) const {
    const bool may_begin = state.phase == Phase::Whitespace && state.scanner.size() == 0;
    return may_begin || state.phase == Phase::Gbnf ? gbnf_automaton_.get() : nullptr;
}

bool OutputAutomaton::is_in_grammar(const OutputState& state) {
    return state.phase == Phase::Block || state.phase == Phase::UndelimitedCalls || state.phase == Phase::JsonContent ||
           state.phase == Phase::Gbnf;
}

void OutputAutomaton::end_reasoning(OutputState& state) const {
    state.phase = Phase::EndingReasoning;
    const DelimiterMask multi_token_mask = to_mask(Delimiter::ThinkEnd) & ~spec_.single_token_delimiters;
    if ((state.scanner.get_candidates() & multi_token_mask) == 0) state.scanner = {};
}

std::optional<Delimiter> OutputAutomaton::find_forced_delimiter(const OutputState& state) const {
    if (state.phase == Phase::EndingReasoning) return Delimiter::ThinkEnd;
    const bool may_end_block =
        state.scanner.size() == 0 || (state.scanner.get_candidates() & to_mask(Delimiter::BlockEnd)) != 0;
    if (state.phase == Phase::BlockEnd) return may_end_block ? Delimiter::BlockEnd : Delimiter::BlockStart;
    if (state.phase != Phase::Whitespace || state.scanner.size() == 0) return std::nullopt;
    const DelimiterMask possible = get_allowed_delimiters(state) & state.scanner.get_candidates();
    for (const Delimiter delimiter : {Delimiter::ThinkStart, Delimiter::BlockStart}) {
        if (possible == to_mask(delimiter)) return delimiter;
    }
    return std::nullopt;
}

DelimiterMask OutputAutomaton::get_allowed_delimiters(const OutputState& state) const {
    if (state.phase == Phase::EndingReasoning) return to_mask(Delimiter::ThinkEnd);
    if (state.phase == Phase::BlockEnd) {
        const bool may_start_block = spec_.format->has_literal_call_delimiters() && !spec_.single_call;
        return to_mask(Delimiter::BlockEnd) | (may_start_block ? to_mask(Delimiter::BlockStart) : 0);
    }
    return (state.may_reason ? to_mask(Delimiter::ThinkStart) : 0) |
           (may_call(state) ? to_mask(Delimiter::BlockStart) : 0);
}

bool OutputAutomaton::may_call(const OutputState& state) const {
    return spec_.tool_grammar && !(spec_.single_call && state.has_call);
}

void OutputAutomaton::enter_top_level(OutputState& state) const {
    state.phase = allows_text() ? Phase::Text : Phase::Whitespace;
    state.space_count = 0;
}

}  // namespace runnel
