#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "base/token_constraint.h"
#include "chat/output_automaton.h"
#include "grammar/vocabulary_index.h"

namespace runnel {

class Tokenizer;

/// A tokenizer's vocabulary, partitioned for computing token masks.
class ConstraintVocabulary {
public:
    ConstraintVocabulary(const Tokenizer& tokenizer, const ChatFormat& format);

    const Tokenizer& get_tokenizer() const { return tokenizer_; }
    DelimiterMask get_single_token_delimiters() const { return single_token_delimiters_; }

    /// Returns the delimiter, control and end tokens, which are checked individually.
    const std::vector<TokenId>& get_special_tokens() const { return special_tokens_; }

    /// Returns the index of all other tokens that have text.
    const grammar::VocabularyIndex& get_index() const { return *index_; }

private:
    const Tokenizer& tokenizer_;
    DelimiterMask single_token_delimiters_ = 0;
    std::vector<TokenId> special_tokens_;
    std::optional<grammar::VocabularyIndex> index_;
};

/// Returns a constraint that follows `automaton` from `start`. A negative `reasoning_budget` means no limit.
std::unique_ptr<TokenConstraint> make_output_constraint(std::shared_ptr<const ConstraintVocabulary> vocabulary,
                                                        OutputAutomaton automaton, OutputState start,
                                                        int reasoning_budget);

}  // namespace runnel
