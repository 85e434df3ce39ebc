#pragma once

#include "convert/convert.h"

namespace runnel {

/// Tokenizes a text file, or a JSONL file of chats or texts, into calibration sequences for `model`. A file with more
/// than `max_tokens` tokens is subsampled evenly. Throws Error if it has fewer than min_calibration_tokens.
TokenSequences read_calibration_text(const std::filesystem::path& path, const Checkpoint& model, int max_tokens,
                                     const LogSink& log);

/// Tokenizes a text or JSONL file into one sequence, concatenating its records. Throws Error for a chat with an image.
std::vector<TokenId> read_corpus_tokens(const std::filesystem::path& path, const Checkpoint& model);

}  // namespace runnel
