#include "server/http_exchange.h"

#include <format>
#include <utility>

#include "base/text.h"

namespace runnel {

bool HttpExchange::parse_head() try {
    parser_.consume(connection_.input);
    return parser_.has_head();
} catch (const HttpError& error) {
    head_error_ = error;
    return true;
}

const HttpRequest& HttpExchange::read_head() {
    if (head_error_) throw HttpError(*head_error_);
    if (connection_.is_over_limit) throw HttpError(429, "the server has too many requests in progress; try again soon");
    return parser_.get_request();
}

std::string HttpExchange::read_body() {
    HttpRequest& request = parser_.get_request();
    const std::string encoding = to_lower(request.get_header("content-encoding"));
    if (!encoding.empty() && encoding != "identity") {
        throw HttpError(415, "a Content-Encoding is not supported; send the body uncompressed");
    }
    if (!parser_.is_complete() && !request.is_http_1_0 && to_lower(request.get_header("expect")) == "100-continue") {
        connection_.write(format_response_head(100, {}));
    }
    const Deadline deadline = make_deadline(shared_.timeout);
    while (!parser_.is_complete()) {
        parser_.consume(connection_.input);
        if (!parser_.is_complete() && !connection_.read(deadline)) {
            throw HttpError(408, "timeout while reading the request body");
        }
    }
    connection_.watch_for_hangup();
    return std::move(request.body);
}

std::string HttpExchange::build_head(int status) {
    const bool must_close = connection_.is_over_limit || shared_.is_draining;
    keep_alive_ = parser_.is_complete() && parser_.get_request().keep_alive && !must_close;
    if (!keep_alive_) add_header("Connection", "close");
    add_header("Cache-Control", "no-store");
    add_header("X-Content-Type-Options", "nosniff");
    return format_response_head(status, headers_);
}

void HttpExchange::send_response(int status, std::string_view content_type, std::string_view body) {
    if (!content_type.empty()) add_header("Content-Type", std::string(content_type));
    if (status != 204) add_header("Content-Length", std::to_string(body.size()));
    connection_.write(build_head(status).append(parser_.get_request().method == "HEAD" ? "" : body));
}

void HttpExchange::send_body_chunk(std::string_view content_type, std::string_view chunk) {
    const bool is_chunked = !parser_.get_request().is_http_1_0;
    std::string bytes;
    if (std::exchange(stream_type_, content_type).empty()) {
        add_header("Content-Type", std::string(content_type));
        add_header("X-Accel-Buffering", "no");  // stops nginx from buffering the events
        if (is_chunked) add_header("Transfer-Encoding", "chunked");
        bytes = build_head(200);
    }
    bytes += is_chunked ? std::format("{:x}\r\n{}\r\n", chunk.size(), chunk) : std::string(chunk);
    connection_.write(bytes);
}

HttpExchange::ConnectionAction HttpExchange::get_next_action() const {
    if (!parser_.is_complete()) return ConnectionAction::Linger;
    return keep_alive_ ? ConnectionAction::KeepAlive : ConnectionAction::Close;
}

}  // namespace runnel
