#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>  // Boost 1.74's Asio needs this header but does not include it

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/steady_timer.hpp>

#include "base/memory_budget.h"
#include "base/os/thread.h"
#include "server/http_exchange.h"
#include "server/server.h"

namespace runnel {

namespace asio = boost::asio;
using Tcp = asio::ip::tcp;

/// Repeats `step` every 10 ms until it stops throwing std::bad_alloc. Use it where no caller can handle the error.
template <typename Step>
void retry_on_bad_alloc(const Step& step) {
    for (;; std::this_thread::sleep_for(std::chrono::milliseconds(10))) {
        try {
            step();
            return;
        } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the loop tries again
        }
    }
}

/// One client connection. The network thread does everything except run the handler, which gets its own thread for each
/// request. That thread calls only the HttpPeer methods and writes to the socket directly, so sending a token wakes no
/// other thread.
class HttpConnection final : public HttpPeer, public std::enable_shared_from_this<HttpConnection> {
public:
    HttpConnection(Tcp::socket socket, HttpSharedState& shared);

    /// Starts or restarts the wait for a request. Does nothing while a request is in progress.
    void await_request();
    void close();
    /// Returns when the wait for a request's headers began; nullopt if a request is in progress or input is unread.
    std::optional<Deadline> get_idle_start();

private:
    enum class Phase {
        Idle,
        Head,
        Queued,    ///< waiting for a handler thread
        Body,      ///< the handler is running and has exclusive access to `input`
        Response,  ///< the handler has the full request; reading continues to detect a hangup
        Linger,
        Closed,
    };

    bool read(Deadline deadline) override;
    void write(std::string_view bytes) override;
    void watch_for_hangup() override;

    void enter_phase(Phase phase, std::optional<std::chrono::milliseconds> timeout = {});
    void enter_idle();
    void process_input();
    void on_head();
    bool start_handler();
    void on_handler_finished();
    template <typename Step>
    auto make_guarded(Step step);

    bool receive_available();
    bool wait_for_socket(Tcp::socket::wait_type event, Deadline deadline);

    HttpSharedState& shared_;
    const asio::any_io_executor executor_;
    std::mutex mutex_;  ///< guards each socket call; no such call blocks
    Tcp::socket socket_;

    // Owned by the handler thread while it runs.
    std::optional<HttpExchange> exchange_;
    HttpExchange::ConnectionAction next_action_{};

    // Accessed only by the network thread.
    asio::steady_timer timer_;
    Phase phase_ = Phase::Idle;
    Deadline idle_start_;
    bool is_awaiting_input_ = false;
    MemoryReservation stack_reservation_;
    os::Thread handler_thread_;
};

}  // namespace runnel
