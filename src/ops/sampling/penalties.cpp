#include "ops/sampling/penalties.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "ops/sampling/logprobs.h"

namespace runnel {
namespace {

std::span<const TokenId> get_last_tokens(std::span<const TokenId> tokens, int count) {
    return count < 0 ? tokens : tokens.last(std::min<size_t>(tokens.size(), count));
}

void set_unless_masked(float& logit, double value) {
    if (logit == masked_logit) return;
    logit = static_cast<float>(std::clamp<double>(value, suppressed_logit, -suppressed_logit));
}

/// Matches all sequence breakers at once with the Shift-And algorithm, at a fixed cost per byte. Each breaker byte has
/// one bit, which is set while the text ends with the breaker's prefix through that byte.
class BreakerScanner {
public:
    explicit BreakerScanner(std::span<const std::string> breakers) {
        size_t bit = 0;
        for (const std::string& breaker : breakers) {
            if (breaker.empty()) continue;
            set_bit(start_bits_, bit);
            for (const char byte : breaker) set_bit(byte_masks_[static_cast<uint8_t>(byte)], bit++);
            set_bit(end_bits_, bit - 1);
            max_bytes_ = std::max(max_bytes_, breaker.size());
        }
        word_count_ = (bit + 63) / 64;
    }

    /// Appends `bytes` to the scanned text. Returns true if a breaker ends within them.
    bool scan_bytes(std::string_view bytes) {
        uint64_t matches = 0;
        for (const char byte : bytes) {
            const Bits& byte_mask = byte_masks_[static_cast<uint8_t>(byte)];
            uint64_t carry = 0;
            for (size_t word = 0; word < word_count_; ++word) {
                const uint64_t shifted = matched_[word] << 1 | std::exchange(carry, matched_[word] >> 63);
                matched_[word] = (shifted | start_bits_[word]) & byte_mask[word];
                matches |= matched_[word] & end_bits_[word];
            }
        }
        return matches != 0;
    }

    bool has_breaker(std::string_view text) {
        matched_ = {};
        return scan_bytes(text);
    }

    size_t get_max_bytes() const { return max_bytes_; }

private:
    using Bits = std::array<uint64_t, DryOptions::max_breaker_bytes / 64>;

    static void set_bit(Bits& bits, size_t bit) { bits.at(bit / 64) |= uint64_t{1} << bit % 64; }

    std::array<Bits, 256> byte_masks_{};
    Bits start_bits_{};
    Bits end_bits_{};
    Bits matched_{};
    size_t word_count_ = 0;  ///< the words of Bits in use: 1 for the default breakers
    size_t max_bytes_ = 0;
};

}  // namespace

void RepeatPenalty::apply(std::span<float> logits, std::span<const TokenId> context, const SamplingOptions& options) {
    counts_.resize(logits.size());
    distinct_.resize(logits.size() + 1);
    size_t distinct_count = 0;
    for (const TokenId token : get_last_tokens(context, options.repeat_last_n)) {
        distinct_[distinct_count] = token;
        distinct_count += counts_[token]++ == 0 ? 1 : 0;
    }
    for (const TokenId token : std::span(distinct_).first(distinct_count)) {
        logits[token] = penalize_logit(logits[token], std::exchange(counts_[token], 0), options.repeat_penalty,
                                       options.frequency_penalty, options.presence_penalty);
    }
}

/// Fills repeat_lengths_ by the Z algorithm on the reversed tokens. Returns the longest repeat length.
int DryPenalty::find_repeats(std::span<const TokenId> recent) {
    const int size = static_cast<int>(recent.size());
    const auto reversed = recent.rbegin();
    repeat_lengths_.assign(size, 0);
    int max_length = 0;
    for (int shift = 1, known_shift = 0, known_end = 0; shift < size; ++shift) {
        if (reversed[shift] != recent.back()) continue;
        int length = shift < known_end ? std::min(repeat_lengths_[shift - known_shift], known_end - shift) : 0;
        while (shift + length < size && reversed[length] == reversed[shift + length]) ++length;
        repeat_lengths_[shift] = length;
        max_length = std::max(max_length, length);
        if (shift + length <= known_end) continue;
        known_shift = shift;
        known_end = shift + length;
    }
    return max_length;
}

void DryPenalty::apply(std::span<float> logits, std::span<const TokenId> context, const DryOptions& options) {
    const std::span<const TokenId> recent = get_last_tokens(context, options.last_n);
    if (recent.empty()) return;
    int max_length = std::min(find_repeats(recent), DryOptions::max_length);
    if (max_length < options.allowed_length) return;

    // A repeat cannot extend back across a breaker, which may start in an earlier token.
    BreakerScanner breakers(options.breakers);
    int remaining = max_length;
    for (size_t bytes = 1; bytes < breakers.get_max_bytes() && remaining < std::ssize(recent);)
        bytes += get_piece_(recent.end()[-++remaining]).size();
    for (; remaining > 0; --remaining) {
        if (breakers.scan_bytes(get_piece_(recent.end()[-remaining]))) max_length = std::min(max_length, remaining - 1);
    }
    if (max_length < options.allowed_length) return;

    max_lengths_.resize(logits.size(), -1);
    penalized_tokens_.clear();
    penalized_tokens_.reserve(logits.size());  // so that nothing throws before max_lengths_ is reset
    for (size_t shift = 1; shift < recent.size(); ++shift) {
        if (repeat_lengths_[shift] < options.allowed_length) continue;
        const TokenId token = recent[recent.size() - shift];
        if (max_lengths_[token] < 0) penalized_tokens_.push_back(token);
        max_lengths_[token] = std::max(max_lengths_[token], std::min(repeat_lengths_[shift], max_length));
    }
    for (const TokenId token : penalized_tokens_) {
        const int excess = std::exchange(max_lengths_[token], -1) - options.allowed_length;
        if (breakers.has_breaker(get_piece_(token))) continue;
        set_unless_masked(logits[token], logits[token] - options.multiplier * std::pow(options.base, excess));
    }
}

void check_dry_breakers(std::span<const std::string> breakers) {
    size_t bytes = 0;
    for (const std::string& breaker : breakers) bytes += breaker.size();
    if (breakers.size() > DryOptions::max_breakers || bytes > DryOptions::max_breaker_bytes) {
        throw_error(
            "dry_sequence_breakers has {} strings of {} bytes in total; expected at most {} strings of {} bytes",
            breakers.size(), bytes, DryOptions::max_breakers, DryOptions::max_breaker_bytes);
    }
}

}  // namespace runnel
