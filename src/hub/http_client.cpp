#include "hub/http_client.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <ctime>
#include <exception>
#include <format>
#include <memory>

#include <curl/curl.h>

#include "base/file.h"
#include "base/os/os.h"
#include "base/text.h"

namespace runnel {
namespace {

constexpr int max_redirects = 10;
constexpr long connect_timeout_seconds = 6;  // a DNS resolver tries its second server after 5 s
constexpr long stall_timeout_seconds = 60;
constexpr size_t max_error_body_bytes = 4096;

class Url {
public:
    explicit Url(const std::string& text) { set(text); }

    /// `text` may be relative to the current URL.
    void set(const std::string& text) {
        is_valid_ = !text.contains('\0') && curl_url_set(handle_.get(), CURLUPART_URL, text.c_str(), 0) == CURLUE_OK;
    }

    /// Returns an empty string if the URL is invalid or has no such part.
    std::string get_part(CURLUPart part, unsigned flags = 0) const {
        char* text = nullptr;
        if (!is_valid_ || curl_url_get(handle_.get(), part, &text, flags) != CURLUE_OK) return "";
        return std::unique_ptr<char, decltype(&curl_free)>(text, curl_free).get();
    }

    bool is_http() const { return get_part(CURLUPART_SCHEME) == "http" || get_part(CURLUPART_SCHEME) == "https"; }

    std::string get_origin() const {
        return std::format("{}://{}:{}", get_part(CURLUPART_SCHEME), to_lower(get_part(CURLUPART_HOST)),
                           get_part(CURLUPART_PORT, CURLU_DEFAULT_PORT));
    }

private:
    std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> handle_{curl_url(), curl_url_cleanup};
    bool is_valid_ = false;
};

/// Returns the target of the rel="next" entry in a Link header's `value`, or an empty string.
std::string parse_next_link(std::string_view value) {
    for (size_t open = value.find('<'); open != std::string_view::npos;) {
        const size_t close = value.find('>', open);
        if (close == std::string_view::npos) break;
        const size_t next_open = value.find('<', close);
        const std::string_view parameters = value.substr(close, next_open - close);
        if (parameters.contains("rel=\"next\"") || parameters.contains("rel=next")) {
            return std::string(value.substr(open + 1, close - open - 1));
        }
        open = next_open;
    }
    return "";
}

/// Parses the integer at the start of `text` as seconds, saturating at UINT32_MAX.
std::optional<std::chrono::seconds> parse_seconds_prefix(std::string_view text) {
    uint32_t second_count = 0;
    const std::errc error = std::from_chars(text.data(), text.data() + text.size(), second_count).ec;
    if (error == std::errc::invalid_argument) return std::nullopt;
    return std::chrono::seconds(error == std::errc() ? second_count : UINT32_MAX);
}

/// `value` is a number of seconds or an HTTP date.
std::optional<std::chrono::seconds> parse_retry_after(std::string_view value) {
    if (const auto second_count = parse_seconds_prefix(value)) return second_count;
    const time_t date = curl_getdate(std::string(value).c_str(), nullptr);
    if (date < 0) return std::nullopt;
    return std::chrono::seconds(std::clamp<int64_t>(date - std::time(nullptr), 0, UINT32_MAX));
}

/// Parses a value such as `"api";r=0;t=55` (r requests remain for t seconds). Returns t only if r is 0.
std::optional<std::chrono::seconds> parse_rate_limit_reset(std::string value) {
    std::erase(value, ' ');
    constexpr std::string_view exhausted = ";r=0;t=";
    const size_t offset = value.find(exhausted);
    return offset == std::string::npos ? std::nullopt : parse_seconds_prefix(value.substr(offset + exhausted.size()));
}

/// One request and its response. Does not follow redirects.
class CurlTransfer {
public:
    CurlTransfer(const HttpGetRequest& request, const BodyCallback& on_data)
        : url_(request.url), on_data_(on_data), stop_(request.stop) {
        static const CURLcode init_result = curl_global_init(CURL_GLOBAL_DEFAULT);
        handle_.reset(init_result == CURLE_OK ? curl_easy_init() : nullptr);
        if (!handle_) throw_error("cannot initialize libcurl");
        set_option(CURLOPT_URL, request.url.c_str());
        set_option(CURLOPT_USERAGENT, "runnel");
        set_option(CURLOPT_NOSIGNAL, 1L);
        set_option(CURLOPT_CONNECTTIMEOUT, connect_timeout_seconds);
        set_option(CURLOPT_LOW_SPEED_LIMIT, 1L);
        set_option(CURLOPT_LOW_SPEED_TIME, stall_timeout_seconds);
        set_option(CURLOPT_TIMEOUT_MS, static_cast<long>(request.timeout.count()));
        set_option(CURLOPT_BUFFERSIZE, 256L << 10);
        set_option(CURLOPT_ERRORBUFFER, error_buffer_.data());
        set_option(CURLOPT_WRITEFUNCTION, &invoke_callback<&CurlTransfer::on_body>);
        set_option(CURLOPT_WRITEDATA, this);
        set_option(CURLOPT_HEADERFUNCTION, &invoke_callback<&CurlTransfer::on_header>);
        set_option(CURLOPT_HEADERDATA, this);
        set_option(CURLOPT_NOPROGRESS, 0L);
        set_option(CURLOPT_XFERINFOFUNCTION, &poll_stop);
        set_option(CURLOPT_XFERINFODATA, this);
        if (request.first_byte > 0 || request.last_byte) {
            const std::string last = request.last_byte ? std::to_string(*request.last_byte) : "";
            set_option(CURLOPT_RANGE, std::format("{}-{}", request.first_byte, last).c_str());
        }
        if (!request.bearer_token.empty()) {
            set_option(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
            set_option(CURLOPT_XOAUTH2_BEARER, request.bearer_token.c_str());
        }
        // The curl command reads these variables, but libcurl does not. The last one that is set takes precedence.
        for (const char* variable : {"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"}) {
            const std::string bundle = os::get_env(variable).value_or("");
            if (!bundle.empty()) set_option(CURLOPT_CAINFO, bundle.c_str());
        }
    }

    HttpGetResponse perform() {
        const CURLcode code = curl_easy_perform(handle_.get());
        if (callback_exception_) std::rethrow_exception(callback_exception_);
        check_interrupt(stop_);
        if (code != CURLE_OK && response_.error_body.size() < max_error_body_bytes) {
            // The message names only the host, because a signed URL is a secret.
            const std::string message =
                std::format("the request to {} failed: {}", url_.get_part(CURLUPART_HOST),
                            error_buffer_[0] != '\0' ? error_buffer_.data() : curl_easy_strerror(code));
            if (get_info<long>(CURLINFO_REQUEST_SIZE) == 0) throw ConnectError(message);
            throw NetworkError(message);
        }
        response_.status = get_status();
        return response_;
    }

    /// Returns an empty string if the response is not a redirect.
    std::string get_redirect_url() const {
        const char* target = get_info<const char*>(CURLINFO_REDIRECT_URL);
        return target != nullptr ? target : "";
    }

private:
    template <typename Value>
    void set_option(CURLoption option, Value value) {
        curl_easy_setopt(handle_.get(), option, value);
    }

    template <typename Value>
    Value get_info(CURLINFO info) const {
        Value value{};
        curl_easy_getinfo(handle_.get(), info, &value);
        return value;
    }

    int get_status() const { return static_cast<int>(get_info<long>(CURLINFO_RESPONSE_CODE)); }

    /// Calls `Method`, which returns false to abort, and stores any exception so that it does not unwind libcurl.
    template <bool (CurlTransfer::*Method)(std::string_view)>
    static size_t invoke_callback(char* data, size_t /*item_size*/, size_t size, void* self) {
        auto& transfer = *static_cast<CurlTransfer*>(self);
        try {
            return (transfer.*Method)({data, size}) ? size : 0;
        } catch (...) {
            transfer.callback_exception_ = std::current_exception();
            return 0;
        }
    }

    /// Returns 1 to abort the transfer. libcurl calls this progress callback at least once per second.
    static int poll_stop(void* self, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
        return static_cast<CurlTransfer*>(self)->stop_.stop_requested() ? 1 : 0;
    }

    bool on_body(std::string_view bytes) {
        if (get_status() / 100 == 2) {
            on_data_(get_status(), bytes);
        } else {
            response_.error_body += bytes.substr(0, max_error_body_bytes - response_.error_body.size());
        }
        return response_.error_body.size() < max_error_body_bytes;
    }

    bool on_header(std::string_view line) {
        const std::string name = to_lower(line.substr(0, line.find(':') + 1));
        const std::string_view value = trim(line.substr(name.size()));
        if (name == "retry-after:") response_.retry_after = parse_retry_after(value);
        if (name == "ratelimit:") response_.rate_limit_reset = parse_rate_limit_reset(std::string(value));
        if (const std::string link = name == "link:" ? parse_next_link(value) : ""; !link.empty()) {
            Url next(url_.get_part(CURLUPART_URL));
            next.set(link);
            response_.next_page_url = next.get_part(CURLUPART_URL);
        }
        return true;
    }

    Url url_;
    const BodyCallback& on_data_;
    std::stop_token stop_;
    std::array<char, CURL_ERROR_SIZE> error_buffer_{};
    std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> handle_{nullptr, curl_easy_cleanup};
    HttpGetResponse response_;
    std::exception_ptr callback_exception_;
};

}  // namespace

void check_interrupt(const std::stop_token& stop) {
    if (stop.stop_requested()) throw_error("the download was interrupted");
}

// Redirects are followed manually, so that the handling of the bearer token does not depend on the libcurl version.
HttpGetResponse http_get(const HttpGetRequest& request, const BodyCallback& on_data) {
    using namespace std::chrono;
    const auto deadline = steady_clock::now() + request.timeout;
    HttpGetRequest current = request;
    for (int redirect_count = 0; redirect_count <= max_redirects; ++redirect_count) {
        if (!Url(current.url).is_http()) {
            throw_error("{} '{}' is not an http or https URL", redirect_count > 0 ? "the redirect to" : "the address",
                        current.url.substr(0, std::min<size_t>(current.url.find('?'), 200)));
        }
        if (!is_same_origin(current.url, request.url)) current.bearer_token.clear();
        if (request.timeout.count() > 0) {
            current.timeout = std::max(duration_cast<milliseconds>(deadline - steady_clock::now()), milliseconds(1));
        }
        CurlTransfer transfer(current, on_data);
        HttpGetResponse response = transfer.perform();
        current.url = transfer.get_redirect_url();
        if (current.url.empty()) return response;
    }
    throw_error("{} redirects more than {} times", Url(request.url).get_part(CURLUPART_HOST), max_redirects);
}

std::string fetch_url(const std::string& url, size_t max_bytes, std::chrono::milliseconds timeout) {
    std::string body;
    const HttpGetResponse response = http_get({.url = url, .timeout = timeout}, [&](int, std::string_view bytes) {
        if (bytes.size() > max_bytes - body.size()) {
            throw_error("the download is larger than the limit of {}", format_bytes(static_cast<int64_t>(max_bytes)));
        }
        body += bytes;
    });
    if (response.status / 100 != 2)
        throw_error("{} answered with status {}", Url(url).get_part(CURLUPART_HOST), response.status);
    return body;
}

bool is_same_origin(const std::string& a, const std::string& b) {
    const Url first(a);
    return first.is_http() && first.get_origin() == Url(b).get_origin();
}

std::string unescape_url(std::string_view escaped) {
    if (escaped.empty()) return "";  // libcurl calls strlen if the length is 0
    int size = 0;
    const std::unique_ptr<char, decltype(&curl_free)> decoded(
        curl_easy_unescape(nullptr, escaped.data(), static_cast<int>(escaped.size()), &size), curl_free);
    if (!decoded) throw std::bad_alloc();
    return {decoded.get(), static_cast<size_t>(size)};
}

std::string escape_url_path(std::string_view path) {
    std::string escaped;
    for (const char c : path) {
        const auto byte = static_cast<unsigned char>(c);
        const bool is_unreserved = (byte < 0x80 && std::isalnum(byte) != 0) || std::string_view("/-._~").contains(c);
        escaped += is_unreserved ? std::string(1, c) : std::format("%{:02X}", byte);
    }
    return escaped;
}

}  // namespace runnel
