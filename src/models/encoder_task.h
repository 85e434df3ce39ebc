#pragma once

#include <coroutine>
#include <exception>
#include <utility>

namespace runnel {

/// `co_await next_step` ends a step of an EncoderTask. Other work may then use the backend and free its scratch.
constexpr std::suspend_always next_step;

/// A coroutine that encodes one input, such as an image tile or a batch of texts, in short steps. It allocates no
/// buffers before its first step, and frees them when it finishes, throws or is destroyed.
class [[nodiscard]] EncoderTask {
public:
    struct Promise {
        EncoderTask get_return_object() { return EncoderTask(*this); }
        std::suspend_always initial_suspend() noexcept { return {}; }
        std::suspend_always final_suspend() noexcept { return {}; }
        void return_void() noexcept {}
        void unhandled_exception() noexcept { failure = std::current_exception(); }

        std::exception_ptr failure;
    };
    using promise_type = Promise;

    EncoderTask(EncoderTask&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
    ~EncoderTask() {
        if (handle_) handle_.destroy();
    }

    /// Requires that the task is not finished.
    void run_step() { handle_.resume(); }
    bool is_finished() const { return handle_.done(); }
    std::exception_ptr get_failure() const { return handle_.promise().failure; }

private:
    explicit EncoderTask(Promise& promise) : handle_(std::coroutine_handle<Promise>::from_promise(promise)) {}

    std::coroutine_handle<Promise> handle_;
};

}  // namespace runnel
