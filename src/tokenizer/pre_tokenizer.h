#pragma once

#include <functional>
#include <memory>
#include <string_view>

namespace runnel {

enum class SplitRule {
    Lfm2,    ///< both LFM2 vocabularies, and Llama 3
    Gpt2,    ///< GPT-2
    SmolLm,  ///< GPT-2, but each digit is a separate word
};

/// Splits text into the words that BPE encodes independently.
class PreTokenizer {
public:
    explicit PreTokenizer(SplitRule rule);
    ~PreTokenizer();

    /// Calls `on_word` for each word; the words cover all of `text`. Invalid UTF-8 bytes are treated as punctuation.
    void split(std::string_view text, const std::function<void(std::string_view)>& on_word) const;

private:
    struct Pattern;
    std::unique_ptr<const Pattern> pattern_;
};

}  // namespace runnel
