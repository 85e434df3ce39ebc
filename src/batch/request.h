#pragma once

#include <stop_token>

#include "base/log.h"
#include "batch/result.h"
#include "service/service.h"

namespace runnel::batch {

/// Runs the request in `line` through its route handler, retrying on status 429. Returns nullopt if `stop` was
/// requested, because the response may be incomplete.
std::optional<LineResponse> execute_line(const Line& line, const Service& service, const std::stop_token& stop);

/// Throws Error if `requests` has lines but none has a custom_id, which indicates another format or encoding. Warns
/// about a duplicate custom_id, which makes lookups by id ambiguous. Uses 16 bytes of memory per line.
void validate_requests(const InputFile& requests, const LogSink& log);

}  // namespace runnel::batch
