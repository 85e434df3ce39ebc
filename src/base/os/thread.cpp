#include "base/os/thread.h"

#include <system_error>
#include <utility>

#include <pthread.h>  // also provided by mingw-w64

namespace runnel::os {

struct Thread::State {
    // NOLINTNEXTLINE(bugprone-exception-escape): an exception terminates the process, as with std::thread
    static void* run_task(void* state) noexcept {
        std::exchange(static_cast<State*>(state)->task, nullptr)();
        return nullptr;
    }

    std::function<void()> task;
    pthread_t id{};
};

Thread::Thread(std::function<void()> task) {
    auto state = std::make_unique<State>();
    state->task = std::move(task);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, stack_bytes);
    const int error_number = pthread_create(&state->id, &attributes, State::run_task, state.get());
    pthread_attr_destroy(&attributes);
    if (error_number != 0) throw std::system_error(error_number, std::generic_category());
    state_.reset(state.release());
}

void Thread::JoinDeleter::operator()(State* state) const {
    pthread_join(state->id, nullptr);
    delete state;
}

}  // namespace runnel::os
