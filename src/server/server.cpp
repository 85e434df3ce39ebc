#include "server/server.h"

#include <csignal>
#include <optional>
#include <type_traits>
#include <utility>

#include "base/os/os.h"
#include "server/http_router.h"
#include "server/http_server.h"
#include "server/signal_watcher.h"

namespace runnel {
namespace {

template <typename Models, typename Options>
void serve_models(const ServerOptions& server_options, const Options& options) {
    MemoryBudget::get_global().set_limit(server_options.memory_budget_bytes);
    std::optional<HttpRouter> router;  // router and models must outlive the connections
    std::optional<Models> models;
    HttpServer http(server_options.host, server_options.port, server_options.timeout);
    router.emplace(server_options, http.is_loopback());
    http.start([&router](HttpExchange& exchange) { router->handle_exchange(exchange); });
    models.emplace(options);

    // Before this point there are no requests to drain, so a signal terminates the process.
    const SignalWatcher signals({os::get_termination_signal(), SIGINT}, [&, is_draining = false]() mutable {
        if (std::exchange(is_draining, true)) return http.abort();
        http.drain();
        if constexpr (std::is_same_v<Models, ModelPool>) models->begin_shutdown();
        server_options.log("finishing the requests in progress; a second signal stops at once");
    });
    if (!http.is_loopback() && server_options.api_keys.empty()) {
        server_options.log("there is no --api-key, so anyone who can reach this machine can use the server");
    }
    router->set_models(*models);
    server_options.log("listening on " + http.get_url());
    http.wait();
}

}  // namespace

void serve(const ServerOptions& server_options, const ServiceOptions& service_options) {
    serve_models<Service>(server_options, service_options);
}

void serve(const ServerOptions& server_options, const PoolOptions& pool_options) {
    serve_models<ModelPool>(server_options, pool_options);
}

}  // namespace runnel
