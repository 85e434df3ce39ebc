#include "batch/result.h"

#include <algorithm>
#include <charconv>
#include <format>

#include <boost/crc.hpp>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "service/failure.h"

namespace runnel::batch {
namespace {

constexpr std::string_view result_prefix = R"({"id":"batch_req_v2_)";
constexpr std::string_view v1_result_prefix = R"({"id":"batch_req_v1_)";
constexpr std::string_view success_suffix = R"("error":null})";

std::string format_result_id(const ResultId& id) {
    return std::format("{}_{:08x}_{:08x}{}", id.index, id.request_checksum, id.model_hash,
                       id.settings_hash ? std::format("_{:08x}", *id.settings_hash) : "");
}

}  // namespace

uint32_t compute_line_checksum(const Line& request) {
    boost::crc_32_type crc;
    crc.process_bytes(request.text.data(), request.text.size());
    return crc.checksum();
}

ResultLine make_result(const Line& request, const Fingerprint& fingerprint, LineResponse response) {
    const uint32_t checksum = compute_line_checksum(request);
    const std::string id = format_result_id(
        {request.index, checksum, fingerprint.model_hash, fingerprint.hash_line_settings(request.text)});
    ResultLine result;
    result.text = std::format(R"({}{}","custom_id":{},"response":)", result_prefix, id,
                              response.custom_id ? dump_json(*response.custom_id) : "null");
    if (response.status == 0) {
        result.text += "null,";
    } else {
        // Model-generated JSON can contain newlines between values.
        std::ranges::replace_if(response.body, [](char c) { return c == '\n' || c == '\r'; }, ' ');
        result.text +=
            std::format(R"({{"status_code":{},"request_id":"req_{}","body":{}}},)", response.status, id, response.body);
    }
    if (response.status == 200) {
        result.text += success_suffix;
    } else {
        result.error = std::format("line {}: {}", request.number, response.error.substr(0, max_failure_message_bytes));
        const Json error = {{"code", response.status == 0 ? "invalid_line" : "request_failed"},
                            {"message", result.error},
                            {"line", request.number}};
        result.text += std::format(R"("error":{}}})", dump_json(error));
    }
    result.text += '\n';
    return result;
}

std::optional<ResultId> parse_result_id(std::string_view text) {
    const bool has_settings = text.starts_with(result_prefix);
    if (!has_settings && !text.starts_with(v1_result_prefix)) return std::nullopt;
    text.remove_prefix(result_prefix.size());
    auto parse_field = [next = text.data(), end = text.data() + text.size()](auto& value, int base) mutable {
        next = std::from_chars(next, end, value, base).ptr;
        if (next != end) ++next;  // skip the separator
    };
    ResultId id;
    parse_field(id.index, 10);
    parse_field(id.request_checksum, 16);
    parse_field(id.model_hash, 16);
    if (has_settings) parse_field(id.settings_hash.emplace(), 16);
    return text.starts_with(format_result_id(id) + '"') ? std::optional(id) : std::nullopt;
}

bool is_truncated_result_id(std::string_view text) {
    const std::string_view prefix = text.substr(0, result_prefix.size());
    return (result_prefix.starts_with(prefix) || v1_result_prefix.starts_with(prefix)) &&
           text.find_first_not_of("0123456789abcdef_", result_prefix.size()) == std::string_view::npos;
}

bool is_error_result(std::string_view text) {
    return !text.ends_with(success_suffix);
}

}  // namespace runnel::batch
