#pragma once

#include <optional>
#include <string>

#include "batch/fingerprint.h"
#include "batch/line_reader.h"

// Result lines use OpenAI's batch output format. The `id` field identifies the request, the model and the settings, so
// resuming a run requires only the input and output files.
namespace runnel::batch {

/// Stored as "batch_req_v2_INDEX_REQUEST_MODEL_SETTINGS". Version 1, which is only read, has no SETTINGS.
struct ResultId {
    int64_t index = 0;  ///< Line::index of the request
    uint32_t request_checksum = 0;
    uint32_t model_hash = 0;                ///< Fingerprint::v1_model_checksum in version 1
    std::optional<uint32_t> settings_hash;  ///< absent in version 1
};

/// Returns the CRC-32 of request.text.
uint32_t compute_line_checksum(const Line& request);

struct LineResponse {
    std::optional<std::string> custom_id;
    int status = 0;     ///< HTTP status, or 0 if the line is invalid
    std::string body;   ///< JSON from the route handler
    std::string error;  ///< empty if the status is 200
};

struct ResultLine {
    std::string text;   ///< includes the trailing newline
    std::string error;  ///< the error message, or empty
};

ResultLine make_result(const Line& request, const Fingerprint& fingerprint, LineResponse response);

/// Returns nullopt unless `text` starts with the result prefix and a complete id.
std::optional<ResultId> parse_result_id(std::string_view text);
/// Returns true if `text` is a result line that is truncated before the end of its id.
bool is_truncated_result_id(std::string_view text);
/// Returns true if the complete result line `text` has a non-null "error" field.
bool is_error_result(std::string_view text);

}  // namespace runnel::batch
