#include "cli/reference_logits.h"

#include <array>

#include "base/arithmetic.h"
#include "base/error.h"

namespace runnel {
namespace {

struct LogitsHeader {
    std::array<char, 8> magic;
    int32_t chunk_size;
    int32_t vocab_size;
    int32_t chunk_count;
};

}  // namespace

ReferenceLogits::ReferenceLogits(const std::filesystem::path& path) : file_(path) {
    LogitsHeader header{};
    file_.read(0, std::as_writable_bytes(std::span(&header, 1)));
    if (std::string_view(header.magic.data(), header.magic.size()) != "_logits_" || header.chunk_size < 4 ||
        header.vocab_size < 1 || header.chunk_count < 1) {
        throw_error("{} is not a file of logits from llama-perplexity --kl-divergence-base", path.string());
    }
    chunk_size_ = header.chunk_size;
    vocab_size_ = header.vocab_size;
    const uint64_t chunk_bytes = sizeof(TokenId) * chunk_size_ + get_row_bytes() * count_scored_positions(chunk_size_);
    if (const uint64_t complete_chunks = (file_.size() - sizeof header) / chunk_bytes;
        complete_chunks < static_cast<uint64_t>(header.chunk_count)) {
        throw_error("{} is truncated: it contains {} of {} chunks", path.string(), complete_chunks, header.chunk_count);
    }
    tokens_.resize(static_cast<size_t>(header.chunk_count) * chunk_size_);
    file_.read(sizeof header, std::as_writable_bytes(std::span(tokens_)));
    for (const TokenId token : tokens_) {
        if (token < 0 || token >= vocab_size_)
            throw_error("{} has token {}; expected 0 to {}", path.string(), token, vocab_size_ - 1);
    }
}

uint64_t ReferenceLogits::get_row_bytes() const {
    return 2 * sizeof(float) + sizeof(uint16_t) * round_up<uint64_t>(vocab_size_, 2);
}

std::vector<float> ReferenceLogits::read_logprobs(int64_t index) const {
    const uint64_t offset = sizeof(LogitsHeader) + sizeof(TokenId) * tokens_.size() + get_row_bytes() * index;
    std::array<float, 2> scale{};  // scale, minimum
    std::vector<uint16_t> codes(vocab_size_);
    file_.read(offset, std::as_writable_bytes(std::span(scale)));
    file_.read(offset + sizeof scale, std::as_writable_bytes(std::span(codes)));
    std::vector<float> values(codes.size());
    for (size_t i = 0; i < codes.size(); ++i) values[i] = scale[0] * codes[i] + scale[1];
    return values;
}

}  // namespace runnel
