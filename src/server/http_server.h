#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "server/http_exchange.h"

namespace runnel {

/// One network thread accepts and manages all connections; each request's handler runs on its own thread.
class HttpServer {
public:
    /// Listens on each address of `host`. Throws Error if `host` does not resolve or `port` cannot be bound.
    HttpServer(const std::string& host, int port, std::chrono::milliseconds timeout);
    ~HttpServer();  ///< calls abort and waits for the handlers

    const std::string& get_url() const { return url_; }
    bool is_loopback() const { return is_loopback_; }  ///< true if no other machine can connect

    void start(HttpHandler handler);
    /// Stops listening and closes each connection after its current response. Thread-safe.
    void drain();
    /// Stops listening and closes all connections immediately. Thread-safe.
    void abort();
    /// Blocks until the last connection has closed after drain or abort.
    void wait();

private:
    struct Network;
    std::unique_ptr<Network> network_;
    std::string url_;
    bool is_loopback_ = true;
};

/// Returns whether `text` is an IPv4 or IPv6 address of this machine's loopback interface.
bool is_loopback_address(const std::string& text);

}  // namespace runnel
