#include <format>

#include <nlohmann/json.hpp>

#include "wire/openai/handlers.h"

namespace runnel::openai {

std::string_view get_error_type(int status) {
    if (status == 401) return "authentication_error";
    if (status == 403) return "permission_error";
    if (status == 404) return "not_found_error";
    if (status == 429) return "rate_limit_error";
    if (status == 501) return "not_supported_error";
    if (status == 503) return "unavailable_error";
    return status < 500 ? "invalid_request_error" : "server_error";
}

std::string serialize_failure(const Failure& failure) {
    Json error = {{"message", failure.message}, {"type", get_error_type(failure.status)}, {"code", failure.status}};
    if (const auto& overflow = failure.context_overflow) {
        error["type"] = "exceed_context_size_error";
        error["n_prompt_tokens"] = overflow->prompt_tokens;
        error["n_ctx"] = overflow->context_length;
    }
    return dump_json({{"error", std::move(error)}});
}

std::string format_chat_error(const Failure& failure) {
    if (!failure.context_overflow) return failure.message;
    return std::format("prompt is too long: {}, the maximum context length", failure.message);
}

std::string serialize_chat_failure(const Failure& failure) {
    return serialize_failure({failure.status, format_chat_error(failure), failure.context_overflow});
}

}  // namespace runnel::openai
