#include "server/http_connection.h"

#include <algorithm>
#include <array>
#include <tuple>

#include <boost/asio/post.hpp>
#include <boost/asio/use_future.hpp>

#include "base/os/os.h"

namespace runnel {
namespace {

/// Exceeds the usual 60-second idle timeout of proxies, so that the proxy closes the connection first.
constexpr std::chrono::milliseconds idle_timeout = std::chrono::seconds(75);
/// Time allowed for a request that was in transit when draining began.
constexpr std::chrono::milliseconds drain_grace_period{250};
constexpr std::chrono::milliseconds head_timeout = std::chrono::seconds(30);
constexpr std::chrono::milliseconds linger_timeout = std::chrono::seconds(5);
/// Limit on pipelined input that is read to detect a hangup behind it. Exceeds the kernel's default receive buffer.
constexpr size_t max_read_ahead_bytes = size_t{256} << 10;
constexpr int64_t min_handlers = 4;

}  // namespace

HttpConnection::HttpConnection(Tcp::socket socket, HttpSharedState& shared)
    : shared_(shared), executor_(socket.get_executor()), socket_(std::move(socket)), timer_(executor_) {
    socket_.non_blocking(true);
    socket_.set_option(Tcp::no_delay(true));
    // Detects after about two minutes a client that disappears while it waits for a non-streaming response.
    os::enable_tcp_keepalive(socket_.native_handle(), std::chrono::seconds(60), std::chrono::seconds(7));
}

/// Wraps `step` for the network thread: keeps the connection alive, then calls process_input; closes on exception.
template <typename Step>
auto HttpConnection::make_guarded(Step step) {
    return [self = shared_from_this(), step](auto... result) {
        try {
            step(result...);
            self->process_input();
        } catch (const std::exception&) {
            self->close();
        }
    };
}

void HttpConnection::await_request() {
    if (phase_ == Phase::Idle) make_guarded([this] { enter_idle(); })();
}

void HttpConnection::close() {
    enter_phase(Phase::Closed);
    hangup.request_stop();
    const std::scoped_lock lock(mutex_);
    boost::system::error_code ignored_error;
    std::ignore = socket_.shutdown(Tcp::socket::shutdown_both, ignored_error);
    std::ignore = socket_.close(ignored_error);
}

std::optional<Deadline> HttpConnection::get_idle_start() {
    if (phase_ != Phase::Idle && phase_ != Phase::Head && phase_ != Phase::Linger) return std::nullopt;
    boost::system::error_code ignored_error;
    const std::scoped_lock lock(mutex_);
    return socket_.available(ignored_error) == 0 ? std::optional(idle_start_) : std::nullopt;
}

void HttpConnection::enter_phase(Phase phase, std::optional<std::chrono::milliseconds> timeout) {
    phase_ = phase;
    timer_.expires_at(timeout ? make_deadline(*timeout) : Deadline::max());
    if (!timeout) return;
    timer_.async_wait(make_guarded([this](boost::system::error_code /*cancelled*/) {
        if (timer_.expiry() > std::chrono::steady_clock::now()) return;  // stale timer of an earlier phase
        if (phase_ != Phase::Head) return close();
        exchange_->head_error_ = HttpError(408, "timeout while reading the request headers");
        on_head();
    }));
}

void HttpConnection::enter_idle() {
    idle_start_ = std::chrono::steady_clock::now();
    enter_phase(Phase::Idle, shared_.is_draining ? drain_grace_period : std::min(shared_.timeout, idle_timeout));
}

/// Processes the buffered input, and waits for more if the current phase reads input.
void HttpConnection::process_input() {
    if (phase_ == Phase::Idle && !input.empty()) {
        exchange_.emplace(*this, shared_);
        enter_phase(Phase::Head, std::min(shared_.timeout, head_timeout));
    }
    if (phase_ == Phase::Head && exchange_->parse_head()) on_head();
    if (phase_ == Phase::Linger) input.clear();
    if (phase_ == Phase::Queued || phase_ == Phase::Body || phase_ == Phase::Closed) return;
    if (phase_ == Phase::Response && hangup.stop_requested()) return;
    if (std::exchange(is_awaiting_input_, true)) return;

    const bool is_full = input.size() >= max_read_ahead_bytes;
    const auto on_ready = [this, is_full](boost::system::error_code error) {
        is_awaiting_input_ = false;
        if (error || phase_ == Phase::Queued || phase_ == Phase::Body || (!is_full && receive_available())) return;
        if (phase_ != Phase::Response) return close();
        hangup.request_stop();  // the client may have closed only its sending side and still be reading
    };
    const std::scoped_lock lock(mutex_);
    socket_.async_wait(is_full ? Tcp::socket::wait_error : Tcp::socket::wait_read, make_guarded(on_ready));
}

/// A request without a body is handled quickly, so it skips the queue for handler threads.
void HttpConnection::on_head() {
    enter_phase(Phase::Queued);
    is_over_limit = static_cast<size_t>(shared_.handler_count) + shared_.handler_queue.size() >= shared_.max_requests;
    if ((shared_.handler_queue.empty() || exchange_->parser_.is_complete()) && start_handler()) return;
    shared_.handler_queue.push_back(shared_from_this());
}

/// Returns false if the request must wait for another handler to finish.
bool HttpConnection::start_handler() try {
    // Stacks use much address space. If address space is limited, they may use a quarter of the memory budget.
    const bool has_body = !exchange_->parser_.is_complete();
    if (has_body && shared_.handler_count >= min_handlers && query_available_address_space()) {
        if (shared_.handler_count * os::Thread::stack_bytes > MemoryBudget::get_global().get_capacity() / 4)
            return false;
        stack_reservation_ = MemoryReservation(MemoryBudget::get_global(), os::Thread::stack_bytes);
    }
    // The tracked executor keeps the network thread running until the handler has posted its completion.
    const auto executor = asio::prefer(executor_, asio::execution::outstanding_work.tracked);
    handler_thread_ = os::Thread([this, executor, notify = make_guarded([this] { on_handler_finished(); })]() mutable {
        try {
            shared_.handler(*exchange_);
            next_action_ = exchange_->get_next_action();
        } catch (const std::exception&) {
            next_action_ = HttpExchange::ConnectionAction::Close;
        }
        exchange_.reset();
        retry_on_bad_alloc([&] { asio::post(executor, notify); });
    });
    ++shared_.handler_count;
    phase_ = has_body ? Phase::Body : Phase::Response;
    return true;
} catch (const std::system_error&) {
    stack_reservation_ = {};
    if (shared_.handler_count == 0) throw;
    return false;
}

void HttpConnection::on_handler_finished() {
    handler_thread_.join();
    stack_reservation_ = {};
    --shared_.handler_count;
    for (bool is_started = true; is_started && !shared_.handler_queue.empty();) {
        HttpConnection& next = *shared_.handler_queue.front();
        next.make_guarded([&] { is_started = next.phase_ == Phase::Closed || next.start_handler(); })();
        if (is_started) shared_.handler_queue.pop_front();
    }

    if (phase_ == Phase::Closed || next_action_ == HttpExchange::ConnectionAction::Close) return close();
    const std::scoped_lock lock(mutex_);
    socket_.cancel();  // the next phase may wait for a different event
    if (next_action_ == HttpExchange::ConnectionAction::KeepAlive) return enter_idle();
    // Closing with unread input would reset the connection, and the client could lose the response.
    socket_.shutdown(Tcp::socket::shutdown_send);
    idle_start_ = std::chrono::steady_clock::now();
    enter_phase(Phase::Linger, linger_timeout);
}

/// Appends available bytes to `input` without blocking. Returns false at end of stream or on an error.
bool HttpConnection::receive_available() {
    std::array<char, 16384> buffer;
    boost::system::error_code error;
    const std::scoped_lock lock(mutex_);
    input.append(buffer.data(), socket_.read_some(asio::buffer(buffer), error));
    return !error || error == asio::error::would_block;
}

/// Blocks the handler thread until the network thread reports `event`. Returns false at `deadline`.
bool HttpConnection::wait_for_socket(Tcp::socket::wait_type event, Deadline deadline) {
    std::unique_lock lock(mutex_);
    const std::future<void> ready = socket_.async_wait(event, asio::use_future);
    lock.unlock();
    return ready.wait_until(deadline) == std::future_status::ready;
}

bool HttpConnection::read(Deadline deadline) {
    const size_t old_size = input.size();
    while (std::chrono::steady_clock::now() < deadline) {
        if (!receive_available()) throw Disconnected();
        if (input.size() > old_size) return true;
        wait_for_socket(Tcp::socket::wait_read, deadline);
    }
    return false;
}

void HttpConnection::write(std::string_view bytes) {
    while (!bytes.empty()) {
        boost::system::error_code error;
        std::unique_lock lock(mutex_);
        bytes.remove_prefix(socket_.write_some(asio::buffer(bytes), error));
        lock.unlock();
        if (!error) continue;
        if (error != asio::error::would_block ||
            !wait_for_socket(Tcp::socket::wait_write, make_deadline(shared_.timeout))) {
            throw Disconnected();
        }
    }
}

void HttpConnection::watch_for_hangup() {
    asio::post(executor_, make_guarded([this] { phase_ = phase_ == Phase::Body ? Phase::Response : phase_; }));
}

}  // namespace runnel
