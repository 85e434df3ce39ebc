#pragma once

#include <optional>
#include <string>

#include "base/memory_budget.h"
#include "engine/engine.h"

namespace runnel {

/// Error messages sent to a client are truncated to this length, because they can quote the request.
constexpr size_t max_failure_message_bytes = 2000;

/// The error that ended a request. Each wire format serializes it in its own schema.
struct Failure {
    int status = 500;  ///< HTTP status code
    std::string message;
    std::optional<ContextExceeded> context_overflow;
};

/// Thrown when all slots are busy and the client passed fail_on_no_slot.
class NoFreeSlot : public Error {
public:
    using Error::Error;
};

/// A failure that is reported with the given HTTP status.
class HttpError : public Error {
public:
    HttpError(int http_status, const std::string& message) : Error(message), status(http_status) {}

    int status;
};

inline Failure describe_failure(const std::exception& error) {
    if (const auto* overflow = dynamic_cast<const ContextExceeded*>(&error)) return {400, error.what(), *overflow};
    if (const auto* http_error = dynamic_cast<const HttpError*>(&error)) return {http_error->status, error.what()};
    if (dynamic_cast<const QueueFull*>(&error)) return {429, error.what()};
    if (dynamic_cast<const NoFreeSlot*>(&error)) return {503, error.what()};
    if (const auto* budget_error = dynamic_cast<const MemoryBudgetExceeded*>(&error))
        return {budget_error->is_retryable ? 429 : 400, error.what()};
    if (dynamic_cast<const std::bad_alloc*>(&error)) return {500, "there is not enough memory for this request"};
    return {dynamic_cast<const Error*>(&error) ? 400 : 500, error.what()};
}

}  // namespace runnel
