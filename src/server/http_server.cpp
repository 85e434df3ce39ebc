#include "server/http_server.h"

#include <algorithm>
#include <format>
#include <list>
#include <set>

#include "base/os/os.h"
#include "base/os/thread.h"
#include "server/http_connection.h"

namespace runnel {
namespace {

constexpr size_t max_connections = 1024;
/// Connections accepted beyond HttpSharedState::max_requests, so that their requests can get status 429.
constexpr size_t max_overflow_connections = 64;

/// Raises the process's open file limit if necessary and possible. Returns the number of connections that fit.
size_t raise_connection_limit() {
    constexpr size_t reserved_files = max_overflow_connections + 128;
    return std::max(os::raise_open_file_limit(max_connections + reserved_files), reserved_files + 1) - reserved_files;
}

}  // namespace

/// After start, only the network thread accesses this state.
struct HttpServer::Network {
    struct Listener {
        Tcp::acceptor acceptor;
        asio::steady_timer retry_timer{acceptor.get_executor()};
    };

    /// Accepts all pending connections, then waits asynchronously for more.
    void accept_pending(Listener& listener) {
        if (!listener.acceptor.is_open()) return;
        const auto retry = [this, &listener](boost::system::error_code /*cancelled*/) { accept_pending(listener); };
        try {
            while (connections.size() < shared.max_requests + max_overflow_connections) {
                boost::system::error_code error;
                Tcp::socket socket = listener.acceptor.accept(error);
                if (error == asio::error::would_block)
                    return listener.acceptor.async_wait(Tcp::socket::wait_read, retry);
                if (error != asio::error::connection_aborted) add_connection(std::move(socket));
            }
            close_longest_idle();
        } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): out of files or memory; retried below
        }
        // The listener may still be readable; without a pause, that would be a busy loop.
        listener.retry_timer.expires_after(std::chrono::milliseconds(50));
        listener.retry_timer.async_wait(retry);
    }

    /// Frees a descriptor for the next client, so that idle connections cannot exclude it.
    void close_longest_idle() {
        HttpConnection* oldest = nullptr;
        Deadline oldest_start = Deadline::max();
        for (HttpConnection* connection : connections) {
            const Deadline start = connection->get_idle_start().value_or(Deadline::max());
            if (start >= oldest_start) continue;
            oldest = connection;
            oldest_start = start;
        }
        if (oldest != nullptr) oldest->close();
    }

    /// Throws if `socket` is not open. A connection lives as long as it has a pending operation.
    void add_connection(Tcp::socket socket) {
        const auto deleter = [this](HttpConnection* closed) {
            connections.erase(closed);
            delete closed;
            for (Listener& listener : listeners) listener.retry_timer.cancel();
        };
        const std::shared_ptr<HttpConnection> connection(new HttpConnection(std::move(socket), shared), deleter);
        connections.insert(connection.get());
        connection->await_request();
    }

    void drain() {
        for (Listener& listener : listeners) {
            accept_pending(listener);
            listener.acceptor.close();
            listener.retry_timer.cancel();
        }
        for (HttpConnection* connection : connections) connection->await_request();
    }

    HttpSharedState shared;
    std::set<HttpConnection*> connections;
    asio::io_context context;
    std::list<Listener> listeners;
    os::Thread thread;
};

HttpServer::HttpServer(const std::string& host, int port, std::chrono::milliseconds timeout)
    : network_(std::make_unique<Network>()) {
    network_->shared.timeout = timeout;
    network_->shared.max_requests = raise_connection_limit();
    os::use_single_heap();
    if (port < 0 || port > 65535) throw_error("the port must be from 0 to 65535, not {}", port);
    const std::string name = host.starts_with('[') && host.ends_with(']') ? host.substr(1, host.size() - 2) : host;
    boost::system::error_code error;
    const auto endpoints = Tcp::resolver(network_->context).resolve(name, "", Tcp::resolver::numeric_service, error);
    if (error == asio::error::host_not_found) throw_error("cannot listen on \"{}\": Name or service not known", host);
    if (error) throw_error("cannot listen on \"{}\": {}", host, error.message());

    std::set<asio::ip::address> seen;
    for (const auto& entry : endpoints) {
        const asio::ip::address address = entry.endpoint().address();
        if (!seen.insert(address).second) continue;
        try {
            const Tcp::endpoint endpoint(address, port);
            Tcp::acceptor acceptor(network_->context, endpoint.protocol());
            os::enable_address_reuse(acceptor.native_handle());
            acceptor.bind(endpoint);
            acceptor.listen();
            acceptor.non_blocking(true);
            acceptor.set_option(Tcp::acceptor::enable_connection_aborted(true));  // otherwise accept would block
            port = acceptor.local_endpoint().port();
            is_loopback_ = is_loopback_ && is_loopback_address(address.to_string());
            network_->listeners.push_back({std::move(acceptor)});
        } catch (const boost::system::system_error& exception) {
            error = exception.code();  // "localhost" can resolve to ::1 on a machine without IPv6
        }
        if (error == asio::error::address_in_use) {
            throw_error("port {} on {} is already in use; choose another with --port", port, host);
        }
    }
    if (network_->listeners.empty()) throw_error("cannot listen on {} port {}: {}", host, port, error.message());
    url_ = std::format("http://{}:{}", name.contains(':') ? "[" + name + "]" : name, port);
}

// NOLINTNEXTLINE(bugprone-exception-escape): posting throws only if a small allocation fails
HttpServer::~HttpServer() {
    abort();
}

void HttpServer::start(HttpHandler handler) {
    network_->shared.handler = std::move(handler);
    network_->thread = os::Thread([&network = *network_] {
        for (Network::Listener& listener : network.listeners) network.accept_pending(listener);
        retry_on_bad_alloc([&network] { network.context.run(); });
    });
}

void HttpServer::drain() {
    network_->shared.is_draining = true;
    asio::post(network_->context, [&network = *network_] { network.drain(); });
}

void HttpServer::abort() {
    drain();
    asio::post(network_->context, [&network = *network_] {
        for (HttpConnection* connection : network.connections) connection->close();
    });
}

void HttpServer::wait() {
    network_->thread.join();
}

bool is_loopback_address(const std::string& text) {
    boost::system::error_code parse_error;
    const asio::ip::address address = asio::ip::make_address(text, parse_error);
    if (parse_error || text.contains('%')) return false;  // Asio accepts any text as a zone ID
    if (address.is_v4() || !address.to_v6().is_v4_mapped()) return address.is_loopback();
    return asio::ip::make_address_v4(asio::ip::v4_mapped, address.to_v6()).is_loopback();
}

}  // namespace runnel
