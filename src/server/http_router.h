#pragma once

#include <atomic>

#include "server/access.h"
#include "server/http_exchange.h"
#include "server/server.h"

namespace runnel {

class ModelPool;
class Service;
struct Route;

/// Routes HTTP requests to a Service or a ModelPool. Thread-safe.
class HttpRouter {
public:
    HttpRouter(const ServerOptions& options, bool is_loopback);

    /// API routes return status 503 until set_models is called.
    void set_models(const Service& service) { service_ = &service; }
    void set_models(ModelPool& pool) { pool_ = &pool; }

    void handle_exchange(HttpExchange& exchange) const;

private:
    void dispatch(HttpExchange& exchange, const HttpRequest& request, const Route* route) const;

    AccessRules access_;
    bool has_web_page_;
    LogSink log_;
    std::atomic<const Service*> service_ = nullptr;
    std::atomic<ModelPool*> pool_ = nullptr;
};

}  // namespace runnel
