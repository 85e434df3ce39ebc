// The input is a GBNF grammar. If it compiles, every token mask must be non-empty and contain only allowed tokens.

#include <random>

#include "chat/chat_format.h"
#include "chat/constraint_compiler.h"
#include "fuzz_target.h"
#include "support/piece_tokenizer.h"

namespace runnel::fuzz {
namespace {

void fuzz_gbnf(std::string_view input) {
    constexpr int max_tokens = 24;
    static const Tokenizer tokenizer =
        make_piece_tokenizer({"ab", " a", "12", "é", "\xF0\x9F", "\",", "<think>", "</think>"});
    static const ConstraintCompiler compiler(tokenizer, detect_chat_format());
    const CompiledConstraints constraints =
        compiler.compile({.response_format = ResponseFormat{.gbnf = input}, .in_reasoning = input.size() % 4 == 0});
    TokenConstraint& constraint = *constraints.per_sequence[0];

    std::minstd_rand random(input.size() + 1);
    std::string text;
    for (int i = 0; i < max_tokens; ++i) {
        constraint.get_forced_tokens();
        std::vector<float> logits(tokenizer.size());
        constraint.apply_mask(logits);
        std::vector<TokenId> unmasked;
        for (TokenId token = 0; token < tokenizer.size(); ++token) {
            if (logits[token] == 0) unmasked.push_back(token);
        }
        expect(!unmasked.empty(), "the mask is empty after {}", text);
        const TokenId token = unmasked[random() % unmasked.size()];
        if (text.ends_with("<|im_end|")) return;  // a grammar that spells the end-of-turn text cannot continue
        expect(constraint.is_allowed(token), "after {} the mask contains token {}, which is not allowed", text, token);
        if (tokenizer.is_eog(token)) return;
        constraint.accept_token(token);
        text += tokenizer.get_piece(token);
    }
}

const Target gbnf_target("gbnf", Target::InputFormat::Bytes, fuzz_gbnf);

}  // namespace
}  // namespace runnel::fuzz
