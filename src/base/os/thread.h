#pragma once

#include <cstdint>
#include <functional>
#include <memory>

namespace runnel::os {

/// A thread with a fixed stack size, which std::thread cannot set: the default is 512 KiB on macOS, and on Linux 8 MiB
/// of a possibly limited address space. Joins on destruction and on assignment.
class Thread {
public:
    /// Sufficient for a Jinja template at the maximum recursion depth. Unoptimized builds need more.
#ifdef __OPTIMIZE__
    static constexpr int64_t stack_bytes = int64_t{2} << 20;
#else
    static constexpr int64_t stack_bytes = int64_t{8} << 20;
#endif

    Thread() = default;
    /// Runs and then destroys `task` on the new thread. Throws std::system_error if the thread cannot be created.
    explicit Thread(std::function<void()> task);

    void join() { state_.reset(); }

private:
    struct State;
    struct JoinDeleter {
        void operator()(State* state) const;
    };
    std::unique_ptr<State, JoinDeleter> state_;
};

}  // namespace runnel::os
