#pragma once

#include <string>
#include <vector>

#include "base/utf8.h"
#include "formats/metadata.h"
#include "formats/token_types.h"
#include "tokenizer/tokenizer.h"

namespace runnel {

/// Returns the GGUF metadata of an LFM2 tokenizer. Tokens without an entry in `types` get the type `normal`.
inline Metadata make_tokenizer_metadata(const std::vector<std::string>& tokens, std::vector<int32_t> types,
                                        const std::vector<std::string>& merges) {
    types.resize(tokens.size(), token_types::normal);
    Metadata metadata;
    metadata.set("general.architecture", "lfm2");
    metadata.set("tokenizer.ggml.model", "gpt2");
    metadata.set("tokenizer.ggml.pre", "lfm2");
    metadata.set("tokenizer.ggml.tokens", tokens);
    metadata.set("tokenizer.ggml.token_type", types);
    metadata.set("tokenizer.ggml.merges", merges);
    return metadata;
}

constexpr size_t piece_tokenizer_base_size = 5 + 256;

/// Returns a tokenizer with four chat control tokens, one unused token, the 256 bytes and `pieces` (arbitrary bytes).
inline Tokenizer make_piece_tokenizer(const std::vector<std::string>& pieces) {
    using namespace token_types;
    std::vector<std::string> tokens = {"<|im_end|>", "<|im_start|>", "<|tool_call_start|>", "<|tool_call_end|>",
                                       "[PAD]"};

    std::vector<std::string> encoded_bytes(256);
    char32_t next_code_point = 256;
    for (char32_t byte = 0; byte < 256; ++byte) {
        const bool is_printable = (byte > ' ' && byte <= '~') || (byte > 0xA0 && byte != 0xAD);
        utf8::append(encoded_bytes[byte], is_printable ? byte : next_code_point++);
    }
    tokens.append_range(encoded_bytes);
    for (const std::string& piece : pieces) {
        if (piece.size() < 2) continue;
        tokens.emplace_back();
        for (const char byte : piece) tokens.back() += encoded_bytes[static_cast<unsigned char>(byte)];
    }

    Metadata metadata = make_tokenizer_metadata(tokens, {control, control, control, control, unused}, {});
    metadata.set("tokenizer.ggml.add_bos_token", false);
    metadata.set("tokenizer.ggml.eos_token_id", 0U);
    return Tokenizer(metadata);
}

}  // namespace runnel
