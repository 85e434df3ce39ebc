#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <optional>
#include <stdexcept>
#include <stop_token>
#include <string>
#include <string_view>
#include <utility>

#include "server/http_message.h"

namespace runnel {

using Deadline = std::chrono::steady_clock::time_point;

inline Deadline make_deadline(std::chrono::milliseconds timeout) {
    return std::chrono::steady_clock::now() + timeout;
}

/// Thrown when the client has disconnected or stopped reading, so no response can be sent.
class Disconnected : public std::runtime_error {
public:
    Disconnected() : std::runtime_error("the client has disconnected") {}
};

/// Reads a request and sends its response; may block. An exception closes the connection.
using HttpHandler = std::function<void(class HttpExchange&)>;

struct HttpSharedState {
    HttpHandler handler;
    std::chrono::milliseconds timeout{0};
    std::atomic<bool> is_draining = false;

    // Accessed only by the network thread.
    size_t max_requests = 0;  ///< requests in progress beyond this limit get status 429
    int64_t handler_count = 0;
    std::deque<std::shared_ptr<class HttpConnection>> handler_queue;
};

/// The handler thread's interface to a connection.
struct HttpPeer {
    virtual ~HttpPeer() = default;
    /// Appends bytes to `input`, or returns false if none arrive by `deadline`. Throws Disconnected at end of stream.
    virtual bool read(Deadline deadline) = 0;
    /// Throws Disconnected if the client has disconnected, or reads nothing for the server's timeout.
    virtual void write(std::string_view bytes) = 0;
    /// Returns ownership of `input` to the network thread once the request is complete.
    virtual void watch_for_hangup() = 0;

    bool is_over_limit = false;  ///< the current request exceeds HttpSharedState::max_requests
    std::string input;           ///< read but not yet parsed
    std::stop_source hangup;
};

/// One request and its response. Any method may throw Disconnected; read_head and read_body may also throw HttpError.
class HttpExchange {
public:
    HttpExchange(HttpPeer& connection, HttpSharedState& shared) : connection_(connection), shared_(shared) {}

    /// The head and the body are read separately, so a request can be rejected without reading its body. The body is
    /// charged to the thread's RequestMemory as it arrives.
    const HttpRequest& read_head();
    std::string read_body();
    /// Also valid for a rejected head; empty if the request line could not be parsed.
    std::string_view get_path() { return parser_.get_request().path; }
    std::string_view get_query() { return parser_.get_request().query; }

    /// Returns a token that is stopped when the client closes the connection after a complete request.
    std::stop_token get_hangup_token() const { return connection_.hangup.get_token(); }

    void add_header(std::string name, std::string value) { headers_.emplace_back(std::move(name), std::move(value)); }
    void send_response(int status, std::string_view content_type, std::string_view body);

    /// Sends part of a body of unknown length, after the head on the first call. content_type must outlive this object.
    void send_body_chunk(std::string_view content_type, std::string_view chunk);
    void end_stream() { send_body_chunk(stream_type_, ""); }
    /// Returns the streamed body's content type, or an empty string before the first send_body_chunk.
    std::string_view get_stream_type() const { return stream_type_; }

private:
    friend class HttpConnection;
    enum class ConnectionAction { KeepAlive, Linger, Close };

    /// Called before the handler runs. Returns true once the buffered input determines the result of read_head.
    bool parse_head();
    ConnectionAction get_next_action() const;  ///< called after the handler has run
    std::string build_head(int status);

    HttpPeer& connection_;
    HttpSharedState& shared_;
    RequestParser parser_;
    std::optional<HttpError> head_error_;
    HttpHeaders headers_;
    std::string_view stream_type_;
    bool keep_alive_ = false;
};

}  // namespace runnel
