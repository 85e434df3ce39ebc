#include "server/signal_watcher.h"

#include <csignal>
#include <map>
#include <tuple>
#include <utility>

#include <boost/asio/io_context.hpp>
#include <boost/asio/signal_set.hpp>

#include "base/os/os.h"
#include "base/os/thread.h"

namespace runnel {

struct SignalWatcher::State {
    boost::asio::io_context context;
    boost::asio::signal_set signals{context};
    std::map<int, void (*)(int)> previous_handlers;  ///< Asio would restore only SIG_DFL
    os::Thread thread;
};

SignalWatcher::SignalWatcher(std::initializer_list<int> signals, std::function<void()> on_signal)
    : state_(std::make_unique<State>()) {
    for (const int signal : signals) {
        state_->previous_handlers[signal] = std::signal(signal, SIG_IGN);
        state_->signals.add(signal);
        os::enable_syscall_restart(signal);
    }
    state_->thread = os::Thread([&state = *state_, notify = std::move(on_signal)] {
        const auto work_guard = boost::asio::make_work_guard(state.context);
        do {
            state.signals.async_wait([&notify](boost::system::error_code /*error*/, int /*signal*/) { notify(); });
        } while (state.context.run_one() > 0);
    });
}

SignalWatcher::~SignalWatcher() {
    state_->context.stop();
    state_->thread.join();
    boost::system::error_code ignored_error;
    std::ignore = state_->signals.clear(ignored_error);
    for (const auto& [signal, handler] : state_->previous_handlers) std::signal(signal, handler);
}

}  // namespace runnel
