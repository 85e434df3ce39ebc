#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "base/log.h"
#include "service/model_pool.h"

namespace runnel {

struct ServerOptions {
    std::string host = "127.0.0.1";  ///< an IPv4 or IPv6 address, or a host name
    int port = 8080;                 ///< 0 selects a free port, which is logged
    std::vector<std::string> api_keys;
    std::chrono::seconds timeout{600};  ///< applies to receiving a request body, and to each write of a response
    /// Allowed origins, such as "https://example.com". "localhost" allows any local port, and "*" any origin.
    std::vector<std::string> cors_origins;
    std::vector<std::string> allowed_hosts;  ///< Host names accepted on loopback besides localhost; "*" allows any
    bool has_web_page = true;
    int64_t memory_budget_bytes = INT64_MAX;  ///< upper limit for requests and caches
    LogSink log = discard_log;
};

/// Listens, loads the model and serves requests until SIGTERM or SIGINT, then finishes the accepted requests unless a
/// second signal arrives. Throws Error if the address cannot be bound or the model fails to load.
void serve(const ServerOptions& server_options, const ServiceOptions& service_options);

/// Serves several models, which are loaded on demand.
void serve(const ServerOptions& server_options, const PoolOptions& pool_options);

}  // namespace runnel
