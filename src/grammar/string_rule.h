#pragma once

#include <compare>
#include <cstdint>
#include <memory>

#include "grammar/dfa.h"

namespace runnel::grammar {

constexpr uint32_t no_limit = UINT32_MAX;

/// A non-empty set of strings. Lengths are in code points.
struct StringRule {
    uint32_t min_length = 0;  ///< `dfa`, if set, also enforces this
    uint32_t max_length = no_limit;
    std::shared_ptr<const Dfa> dfa;  ///< null accepts any characters
};

/// A prefix of a string's value. It can always be extended to a string that its rule accepts.
class StringPrefix {
public:
    /// Accepts any string.
    StringPrefix() = default;

    explicit StringPrefix(const StringRule& rule)
        : dfa_(rule.dfa.get()), min_remaining_(rule.min_length), max_remaining_(rule.max_length) {}

    /// Accepts the strings that `dfa` accepts from `state`.
    StringPrefix(const Dfa& dfa, uint32_t state) : dfa_(&dfa), state_(state) {}

    /// Appends `code`. Returns false, leaving the object invalid, if no accepted string has the new prefix.
    bool push_character(char32_t code) {
        if (max_remaining_ == 0) return false;
        if (dfa_) {
            state_ = dfa_->get_next_state(state_, code);
            if (state_ == Dfa::dead_state || !can_finish_from(state_)) return false;
        }
        if (min_remaining_ > 0) --min_remaining_;
        if (max_remaining_ != no_limit) --max_remaining_;
        return true;
    }

    bool can_accept(CodePointRange range) const {
        if (!dfa_) return max_remaining_ > 0;
        for (const Dfa::Edge& edge : find_edges_from((*dfa_)[state_].edges, range.first)) {
            if (edge.range.first > range.last) break;
            if (can_finish_from(edge.target)) return true;
        }
        return false;
    }

    bool is_complete() const { return dfa_ ? (*dfa_)[state_].accepting : min_remaining_ == 0; }

    /// Returns whether any characters may follow, up to `get_max_remaining()` of them.
    bool accepts_any_character() const { return dfa_ == nullptr; }
    uint32_t get_max_remaining() const { return max_remaining_; }

    auto operator<=>(const StringPrefix&) const = default;

private:
    /// Returns whether the string can end within its maximum length if the next character leads to `state`.
    bool can_finish_from(uint32_t state) const { return (*dfa_)[state].distance < max_remaining_; }

    const Dfa* dfa_ = nullptr;
    uint32_t state_ = 0;
    uint32_t min_remaining_ = 0;
    uint32_t max_remaining_ = no_limit;
};

}  // namespace runnel::grammar
