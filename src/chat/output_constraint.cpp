#include "chat/output_constraint.h"

#include <algorithm>
#include <array>
#include <limits>
#include <list>
#include <string>
#include <utility>

#include "tokenizer/tokenizer.h"

namespace runnel {
namespace {

class OutputConstraint final : public TokenConstraint {
public:
    OutputConstraint(std::shared_ptr<const ConstraintVocabulary> vocabulary, OutputAutomaton automaton,
                     OutputState start, int reasoning_budget)
        : vocabulary_(std::move(vocabulary)),
          tokenizer_(vocabulary_->get_tokenizer()),
          automaton_(std::move(automaton)),
          state_(std::move(start)),
          remaining_reasoning_tokens_(reasoning_budget) {
        apply_reasoning_budget();
    }

    bool is_allowed(TokenId token) override {
        return tokenizer_.is_eog(token) ? automaton_.can_end(state_) : try_token(token);
    }

    void apply_mask(std::span<float> logits) override {
        // The model's first choice was not to reason, so mask the reasoning delimiter. A model that was not trained to
        // reason could otherwise prefer it to the first byte of the content, and never close the block.
        if (state_.phase == Phase::Whitespace && state_.scanner.size() == 0) state_.may_reason = false;
        TokenMask& allowed = get_cached_mask();
        allowed.resize(std::max(allowed.size(), logits.size()));
        // A table lookup avoids a frequently mispredicted branch.
        constexpr float infinity = std::numeric_limits<float>::infinity();
        constexpr std::array<float, 2> upper_bounds = {-infinity, infinity};
        for (size_t i = 0; i < logits.size(); ++i) logits[i] = std::min(upper_bounds[allowed[i]], logits[i]);
    }

    void accept_token(TokenId token) override {
        if (tokenizer_.is_eog(token) || !is_allowed(token)) return;
        if (state_.phase == Phase::Reasoning && remaining_reasoning_tokens_ > 0) --remaining_reasoning_tokens_;
        (gbnf_ ? gbnf_->get_budget() : matcher_budget_).refill();
        charge_matcher_work(token_work_);
        std::swap(state_, next_state_);
        apply_reasoning_budget();
        if (gbnf_ && gbnf_->commit_position(state_.gbnf_state)) masks_.clear();
    }

    std::vector<TokenId> get_forced_tokens() override {
        if (gbnf_) gbnf_->set_draft_budget(grammar::StepBudget(max_drafting_grammar_work));
        std::vector<TokenId> tokens;
        try {
            tokens = find_forced_tokens();
        } catch (const grammar::ConstraintLimitError&) {  // NOLINT(bugprone-empty-catch): a draft is optional
        }
        if (gbnf_) gbnf_->set_draft_budget(std::nullopt);
        return tokens;
    }

private:
    using Phase = OutputState::Phase;
    using TokenMask = std::vector<uint8_t>;  ///< indexed by token id

    static constexpr size_t max_forced_bytes = 48;
    static constexpr size_t max_forced_states = 8;
    static constexpr size_t max_drafting_grammar_work = 20'000;
    static constexpr size_t matcher_work_per_unit = 16;

    std::vector<TokenId> find_forced_tokens() {
        std::string text;
        next_state_ = state_;
        while (OutputAutomaton::is_in_grammar(next_state_) && text.size() < max_forced_bytes) {
            const std::optional<char> byte = find_forced_byte(next_state_);
            if (!byte) break;
            text += *byte;
            automaton_.consume_byte(next_state_, *byte, scratch_state_);
            std::swap(next_state_, scratch_state_);
            const bool is_separator = (*byte == ',' || *byte == ':') && !next_state_.matcher.is_in_string();
            if (is_separator && automaton_.consume_byte(next_state_, ' ', scratch_state_)) {
                text += ' ';
                std::swap(next_state_, scratch_state_);
            }
        }
        // A trailing space would be tokenized with the text that follows.
        if (text.ends_with(' ')) text.pop_back();
        std::vector<TokenId> tokens = text.empty() ? std::vector<TokenId>() : tokenizer_.encode_literal(text);
        if (const std::optional<Delimiter> delimiter = automaton_.find_forced_delimiter(next_state_)) {
            const std::string_view delimiter_text = automaton_.get_delimiters()[static_cast<size_t>(*delimiter)];
            tokens.append_range(tokenizer_.encode(delimiter_text.substr(next_state_.scanner.size())));
        }
        return tokens;
    }

    /// A parse state that accepts a byte is copied, which costs more than a rejection. The few states of unambiguous
    /// text count as part of the vocabulary traversal and are not charged.
    static size_t measure_matcher_work(const OutputState& from, const OutputState* to) {
        constexpr size_t free_work = 16;
        const size_t work = from.matcher.count_states() + (to ? 3 * to->matcher.count_states() : 0);
        return work - std::min(work, free_work);
    }

    void charge_matcher_work(size_t work) {
        uncharged_work_ += work;
        matcher_budget_.spend_units(uncharged_work_ / matcher_work_per_unit);
        uncharged_work_ %= matcher_work_per_unit;
    }

    void apply_reasoning_budget() {
        if (state_.phase == Phase::Reasoning && remaining_reasoning_tokens_ == 0) automaton_.end_reasoning(state_);
    }

    /// Returns whether `token` is allowed, and leaves the state after it in `next_state_`.
    bool try_token(TokenId token) {
        const bool is_valid_text = try_token_text(token);
        grammar::GbnfAutomaton* gbnf = automaton_.find_active_gbnf(state_);
        if (!gbnf || tokenizer_.is_unused(token)) return is_valid_text;
        const bool is_in_gbnf = is_valid_text && next_state_.phase == Phase::Gbnf;
        if (is_valid_text && !is_in_gbnf) return true;
        const std::optional<grammar::GbnfPosition> next = gbnf->consume_token(
            state_.gbnf_state, token, is_in_gbnf ? std::optional(next_state_.gbnf_state) : std::nullopt);
        if (!next) return false;
        if (!is_in_gbnf) next_state_ = {.phase = Phase::Gbnf};
        next_state_.gbnf_state = *next;
        return true;
    }

    bool try_token_text(TokenId token) {
        const std::string_view piece = tokenizer_.get_piece(token);
        if (piece.empty()) return false;
        const DelimiterTexts& texts = automaton_.get_delimiters();
        const bool is_delimiter = std::ranges::contains(texts, piece);
        if (tokenizer_.is_control(token) && !OutputAutomaton::is_unconstrained(state_)) {
            if (!is_delimiter || OutputAutomaton::is_in_grammar(state_)) return false;
        }
        const OutputState* from = &state_;
        token_work_ = 0;
        for (const char byte : piece) {
            if (!automaton_.consume_byte(*from, byte, scratch_state_, is_delimiter)) return false;
            token_work_ += measure_matcher_work(*from, &scratch_state_);
            std::swap(next_state_, scratch_state_);
            from = &next_state_;
        }
        return true;
    }

    /// Caches masks by state. Consecutive states are equal in a string or in free text; GBNF states also recur later.
    TokenMask& get_cached_mask() {
        const size_t max_cached_masks = gbnf_ ? 16 : 1;
        const auto cached = std::ranges::find(masks_, state_, &std::pair<OutputState, TokenMask>::first);
        if (cached != masks_.end()) {
            masks_.splice(masks_.begin(), masks_, cached);
        } else {
            if (masks_.size() == max_cached_masks) masks_.pop_back();
            masks_.emplace_front(state_, compute_mask());
        }
        return masks_.front().second;
    }

    TokenMask compute_mask() {
        TokenMask allowed(tokenizer_.size());
        if (grammar::GbnfAutomaton* gbnf = automaton_.find_active_gbnf(state_)) mark_token_terminals(*gbnf, allowed);
        mark_ordinary_tokens(allowed);
        for (const TokenId token : vocabulary_->get_special_tokens()) allowed[token] = is_allowed(token) ? 1 : 0;
        if (!std::ranges::contains(allowed, 1)) {
            // This happens only if the vocabulary has no token for some byte.
            for (const TokenId token : tokenizer_.get_eog_tokens()) allowed[token] = 1;
        }
        return allowed;
    }

    void mark_token_terminals(grammar::GbnfAutomaton& gbnf, TokenMask& allowed) {
        const auto [listed, allows_unlisted] = gbnf.find_token_terminals(state_.gbnf_state);
        for (TokenId token = 0; allows_unlisted && token < tokenizer_.size(); ++token) {
            allowed[token] = tokenizer_.is_unused(token) ? 0 : 1;
        }
        for (const auto& [token, is_allowed] : listed) allowed[token] = is_allowed ? 1 : 0;
    }

    void mark_ordinary_tokens(TokenMask& allowed) {
        const grammar::VocabularyIndex& index = vocabulary_->get_index();
        const auto advance = [&](const OutputState& from, char byte, OutputState& to) {
            const bool is_allowed = automaton_.consume_byte(from, byte, to);
            charge_matcher_work(measure_matcher_work(from, is_allowed ? &to : nullptr));
            return is_allowed;
        };
        index.get_non_literal_trie().mark_tokens(state_, advance, allowed);
        if (OutputAutomaton::is_unconstrained(state_)) {
            index.mark_literal_tokens({}, allowed);
            return;
        }
        if (grammar::GbnfAutomaton* gbnf = automaton_.find_active_gbnf(state_)) {
            return index.mark_literal_tokens(*gbnf, state_.gbnf_state, allowed);
        }

        OutputState rest = state_;  // the parse states outside strings
        size_t max_node_count = 0;
        for (const grammar::StringPrefix& value : rest.matcher.extract_open_strings()) {
            const size_t node_count = index.mark_literal_tokens(value, allowed);
            charge_matcher_work(std::min(node_count, max_node_count));  // the longest traversal is free
            max_node_count = std::max(node_count, max_node_count);
        }
        const auto mark_names = [&](const grammar::TokenTrie& names, const OutputState& before_name) {
            before_name.matcher.accepts_any_name() ? names.mark_all(allowed)
                                                   : names.mark_tokens(rest, advance, allowed);
        };
        mark_names(index.get_name_trie(), rest);
        if (OutputState after_space; advance(rest, ' ', after_space))
            mark_names(index.get_spaced_name_trie(), after_space);
        index.get_other_literal_trie().mark_tokens(rest, advance, allowed);
    }

    /// Returns the only byte that can follow, ignoring optional whitespace and alternative spellings in JSON and calls.
    std::optional<char> find_forced_byte(const OutputState& state) {
        if (state.matcher.count_states() > max_forced_states || automaton_.can_end(state)) return std::nullopt;
        if (grammar::GbnfAutomaton* gbnf = automaton_.find_active_gbnf(state)) {
            const std::optional<char> forced = gbnf->find_forced_byte(state.gbnf_state);
            return forced && automaton_.consume_byte(state, *forced, scratch_state_) ? forced : std::nullopt;
        }
        if (state.matcher.expects_newline() && automaton_.consume_byte(state, '\n', scratch_state_)) return '\n';
        const bool in_string = state.matcher.is_in_string();
        std::optional<char> forced;
        for (char byte = in_string ? ' ' : '!'; byte <= '~'; ++byte) {
            if (byte == '\\' || (byte == '\'' && forced == '"')) continue;
            if (!automaton_.consume_byte(state, byte, scratch_state_)) continue;
            if (forced) return std::nullopt;
            forced = byte;
        }
        return forced;
    }

    std::shared_ptr<const ConstraintVocabulary> vocabulary_;
    const Tokenizer& tokenizer_;
    OutputAutomaton automaton_;
    grammar::GbnfAutomaton* gbnf_ = automaton_.get_gbnf_automaton();  ///< null without a GBNF grammar
    OutputState state_;
    int remaining_reasoning_tokens_;
    grammar::StepBudget matcher_budget_;
    size_t uncharged_work_ = 0;                           ///< less than one unit
    size_t token_work_ = 0;                               ///< matcher work of the last `try_token`
    std::list<std::pair<OutputState, TokenMask>> masks_;  ///< LRU cache, most recent first

    // These states are members so that their allocations are reused.
    OutputState next_state_;
    OutputState scratch_state_;
};

}  // namespace

ConstraintVocabulary::ConstraintVocabulary(const Tokenizer& tokenizer, const ChatFormat& format)
    : tokenizer_(tokenizer) {
    const DelimiterTexts texts = get_delimiter_texts(format);
    std::vector<grammar::TokenText> ordinary;
    for (TokenId token = 0; token < tokenizer.size(); ++token) {
        const std::string_view piece = tokenizer.get_piece(token);
        const size_t index = std::find(texts.begin(), texts.end(), piece) - texts.begin();
        if (index < texts.size()) single_token_delimiters_ |= to_mask(static_cast<Delimiter>(index));
        if (index < texts.size() || tokenizer.is_control(token) || tokenizer.is_eog(token)) {
            special_tokens_.push_back(token);
        } else if (!piece.empty()) {
            ordinary.push_back({token, piece});
        }
    }
    std::string special_bytes = "<>";
    for (char byte = ' '; byte <= '~'; ++byte) {
        if (format.confirms_undelimited_calls(byte)) special_bytes += byte;
    }
    index_.emplace(ordinary, tokenizer.size(), special_bytes);
}

std::unique_ptr<TokenConstraint> make_output_constraint(std::shared_ptr<const ConstraintVocabulary> vocabulary,
                                                        OutputAutomaton automaton, OutputState start,
                                                        int reasoning_budget) {
    return std::make_unique<OutputConstraint>(std::move(vocabulary), std::move(automaton), std::move(start),
                                              reasoning_budget);
}

}  // namespace runnel
