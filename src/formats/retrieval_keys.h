#pragma once

#include <cstdint>
#include <string_view>

namespace runnel {

/// The enumerator values match GGUF's `pooling_type`.
enum class Pooling : uint8_t { None, Mean, First, Last };

/// Runnel-specific GGUF keys for sentence-transformers settings that llama.cpp does not store.
namespace retrieval_keys {

constexpr uint32_t current_version = 1;

constexpr std::string_view version = "runnel.retrieval.version";
constexpr std::string_view max_tokens = "runnel.retrieval.max_tokens";
constexpr std::string_view dimensions = "runnel.retrieval.dimensions";  ///< default size of a pooled vector
constexpr std::string_view prompt_names = "runnel.retrieval.prompt_names";
constexpr std::string_view prompts = "runnel.retrieval.prompts";  ///< one for each of prompt_names
constexpr std::string_view default_prompt = "runnel.retrieval.default_prompt";
// The remaining keys apply to ColBERT models.
constexpr std::string_view query_prefix = "runnel.retrieval.query_prefix";
constexpr std::string_view document_prefix = "runnel.retrieval.document_prefix";
constexpr std::string_view query_tokens = "runnel.retrieval.query_tokens";
constexpr std::string_view pads_queries = "runnel.retrieval.fills_queries";
constexpr std::string_view padding_token = "runnel.retrieval.filler";
constexpr std::string_view attends_to_padding = "runnel.retrieval.attends_to_fillers";
constexpr std::string_view skipped_words = "runnel.retrieval.skipped_words";

}  // namespace retrieval_keys
}  // namespace runnel
