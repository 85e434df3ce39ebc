#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "service/failure.h"

namespace runnel {

constexpr size_t max_head_bytes = size_t{64} << 10;
constexpr size_t max_body_bytes = size_t{64} << 20;

struct HttpRequest {
    std::string method;
    std::string path;                                         ///< without the query
    std::string query;                                        ///< without the "?"
    std::map<std::string, std::string, std::less<>> headers;  ///< keys are lower case; repeats are joined with ", "
    std::string body;
    bool is_http_1_0 = false;  ///< HTTP/1.0 has no chunked encoding
    bool keep_alive = false;

    /// Returns an empty string if the header is absent.
    std::string_view get_header(std::string_view lower_case_name) const;
};

using HttpHeaders = std::vector<std::pair<std::string, std::string>>;

/// Parses one request incrementally. Throws HttpError if the request is malformed or exceeds a size limit.
class RequestParser {
public:
    RequestParser();
    ~RequestParser();

    /// Removes the parsed bytes from the front of `input`. The call that completes the head consumes none of the body.
    void consume(std::string& input);

    bool has_head() const;
    bool is_complete() const;
    HttpRequest& get_request();

private:
    class Parser;
    std::unique_ptr<Parser> parser_;
};

/// Returns the status line, the headers and the terminating blank line.
std::string format_response_head(int status, const HttpHeaders& headers);

}  // namespace runnel
