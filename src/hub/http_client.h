#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>

#include "base/error.h"

namespace runnel {

/// The connection failed, stalled or was interrupted, so a retry may succeed.
class NetworkError : public Error {
public:
    using Error::Error;
};

/// No request was sent: DNS resolution, connecting or the TLS handshake failed.
class ConnectError : public NetworkError {
public:
    using NetworkError::NetworkError;
};

struct HttpGetRequest {
    std::string url;                       ///< http or https; redirects are followed
    std::string bearer_token;              ///< sent only to the scheme, host and port of `url`
    int64_t first_byte = 0;                ///< start of the Range; a server may ignore it and send the full body
    std::optional<int64_t> last_byte;      ///< inclusive end of the Range
    std::chrono::milliseconds timeout{0};  ///< covers the entire transfer; with 0, only a stall times out
    std::stop_token stop;                  ///< aborts the transfer within 1 s, through check_interrupt
};

/// Throws Error if `stop` is requested. The Error is not a NetworkError, so the request is not retried.
void check_interrupt(const std::stop_token& stop);

struct HttpGetResponse {
    int status = 0;
    std::string error_body;                                ///< the start of the body, if the status is not 2xx
    std::string next_page_url;                             ///< the absolute URL in `Link: <...>; rel="next"`
    std::optional<std::chrono::seconds> retry_after;       ///< from Retry-After, in seconds or as a date
    std::optional<std::chrono::seconds> rate_limit_reset;  ///< from RateLimit, if the quota is exhausted
};

using BodyCallback = std::function<void(int status, std::string_view bytes)>;

/// Streams the body of a 2xx response to `on_data`. An exception from `on_data` aborts the transfer and propagates.
HttpGetResponse http_get(const HttpGetRequest& request, const BodyCallback& on_data);

/// Returns the body at an http(s) `url`. Throws Error for another scheme, a non-2xx status or an exceeded limit.
std::string fetch_url(const std::string& url, size_t max_bytes, std::chrono::milliseconds timeout);

/// Returns whether two http(s) URLs have the same scheme, host and port.
bool is_same_origin(const std::string& a, const std::string& b);

/// Percent-encodes every byte of `path` except slashes and unreserved characters.
std::string escape_url_path(std::string_view path);
std::string unescape_url(std::string_view escaped);

}  // namespace runnel
