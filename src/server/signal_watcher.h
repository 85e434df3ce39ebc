#pragma once

#include <functional>
#include <initializer_list>
#include <memory>

namespace runnel {

/// Calls on_signal for each of `signals` on a regular thread, where it may lock, log or request a stop. The destructor
/// restores the previous handlers. A signal may have only one SignalWatcher at a time.
class SignalWatcher {
public:
    SignalWatcher(std::initializer_list<int> signals, std::function<void()> on_signal);
    ~SignalWatcher();

private:
    struct State;
    std::unique_ptr<State> state_;
};

}  // namespace runnel
