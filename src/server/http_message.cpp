#include "server/http_message.h"

#include <algorithm>
#include <format>

#include <boost/beast/http/basic_parser.hpp>
#include <boost/beast/http/status.hpp>
#include <boost/version.hpp>

#include "base/file.h"
#include "base/request_memory.h"
#include "base/text.h"

namespace runnel {

namespace http = boost::beast::http;

class RequestParser::Parser : public http::basic_parser<true> {
public:
    Parser() {
        header_limit(max_head_bytes);
        body_limit(max_body_bytes);
    }

    void consume(std::string& input) { is_header_done() ? consume_body(input) : consume_head(input); }

    HttpRequest request;

private:
    using StringView = boost::beast::string_view;
    using ErrorCode = boost::beast::error_code;

    /// Passes the head to Beast in one call, because Beast applies header_limit to each call separately.
    void consume_head(std::string& input) {
        if (search_offset_ == 0) input.erase(0, input.find_first_not_of("\r\n"));
        if (!input.empty() && (input[0] < 'A' || input[0] > 'Z')) {
            throw HttpError(400, "this port serves plain HTTP/1.1, not HTTPS or another protocol");
        }
        const size_t end = input.find("\r\n\r\n", search_offset_);
        if (std::min(end, input.size()) + 4 > max_head_bytes) {
            throw HttpError(431, "the request's headers are larger than " + format_bytes(max_head_bytes));
        }
        if (end == std::string::npos) {
            search_offset_ = std::max<size_t>(input.size(), 3) - 3;
            return;
        }
        input.erase(0, parse_bytes(std::string_view(input).substr(0, end + 4)));
        if (!is_header_done()) throw HttpError(400, "malformed HTTP request");
        const auto encoding = request.headers.find("transfer-encoding");
        if (encoding != request.headers.end() && to_lower(encoding->second) != "chunked") {
            throw HttpError(400, "the only supported Transfer-Encoding is chunked");
        }
        if (!request.is_http_1_0 && !request.headers.contains("host"))
            throw HttpError(400, "the Host header is missing");
        request.keep_alive = keep_alive() && !request.is_http_1_0;
        eager(true);
    }

    /// Limits chunk headers and trailers, which Beast's body_limit does not count.
    void consume_body(std::string& input) {
        if (input.empty()) return;
        const size_t consumed = parse_bytes(input);
        input.erase(0, consumed);
        wire_bytes_ += consumed;
        if (!is_done() && (input.size() > max_head_bytes || wire_bytes_ > 2 * max_body_bytes)) {
            throw HttpError(413, "the request body's chunk headers or trailers are too large");
        }
    }

    size_t parse_bytes(std::string_view bytes) {
        ErrorCode code;
        const size_t consumed = put(boost::asio::const_buffer(bytes.data(), bytes.size()), code);
        if (code == http::error::body_limit) {
            throw HttpError(413, "the request body is larger than " + format_bytes(max_body_bytes));
        }
        if (code && code != http::error::need_more) throw HttpError(400, "malformed HTTP request: " + code.message());
        return consumed;
    }

    void on_request_impl(http::verb /*verb*/, StringView method, StringView target, int version,
                         ErrorCode& /*code*/) override {
        request.method = std::string(method);
        request.path = std::string(target.substr(0, target.find('?')));
        request.query = std::string(target.substr(std::min(request.path.size() + 1, target.size())));
        request.is_http_1_0 = version < 11;
    }

    void on_field_impl(http::field /*field*/, StringView name, StringView value, ErrorCode& /*code*/) override {
        if (is_header_done()) return;  // ignores trailers
        const auto [entry, is_first] = request.headers.try_emplace(to_lower({name.data(), name.size()}));
        entry->second.append(is_first ? "" : ", ").append(value.data(), value.size());
    }

    size_t on_body_impl(StringView bytes, ErrorCode& /*code*/) override {
        append_charged(request.body, {bytes.data(), bytes.size()});
        return bytes.size();
    }

    size_t on_chunk_body_impl(uint64_t /*remain*/, StringView bytes, ErrorCode& code) override {
        return on_body_impl(bytes, code);
    }
    void on_response_impl(int /*status*/, StringView /*reason*/, int /*version*/, ErrorCode& /*code*/) override {}
    void on_header_impl(ErrorCode& /*code*/) override {}
    void on_body_init_impl(const boost::optional<uint64_t>& /*size*/, ErrorCode& /*code*/) override {}
    void on_chunk_header_impl(uint64_t /*size*/, StringView /*extensions*/, ErrorCode& /*code*/) override {}
    void on_finish_impl(ErrorCode& /*code*/) override {}
#if BOOST_VERSION >= 109000
    void on_trailer_field_impl(http::field /*field*/, StringView /*name*/, StringView /*value*/,
                               ErrorCode& /*code*/) override {}
#endif

    size_t search_offset_ = 0;  ///< where the search for the end of the head resumes
    size_t wire_bytes_ = 0;
};

RequestParser::RequestParser() : parser_(std::make_unique<Parser>()) {}

RequestParser::~RequestParser() = default;

void RequestParser::consume(std::string& input) {
    parser_->consume(input);
}

bool RequestParser::has_head() const {
    return parser_->is_header_done();
}

bool RequestParser::is_complete() const {
    return parser_->is_done();
}

HttpRequest& RequestParser::get_request() {
    return parser_->request;
}

std::string_view HttpRequest::get_header(std::string_view lower_case_name) const {
    const auto it = headers.find(lower_case_name);
    return it == headers.end() ? std::string_view() : it->second;
}

std::string format_response_head(int status, const HttpHeaders& headers) {
    const std::string reason(http::obsolete_reason(http::int_to_status(status)));
    std::string head = std::format("HTTP/1.1 {} {}\r\n", status, reason);
    for (const auto& [name, value] : headers) head.append(name).append(": ").append(value).append("\r\n");
    return head + "\r\n";
}

}  // namespace runnel
