#pragma once

#include <atomic>
#include <memory>

#include "base/os/os.h"

namespace runnel {

/// Returns the process-wide T, which is created on first use and never destroyed. A forked child gets a new instance,
/// since the parent's may be locked by, or refer to, threads that do not exist in the child.
template <typename T>
T& get_process_singleton() {
    struct Instance {
        int64_t process_id = os::get_process_id();
        Instance* parent_instance = nullptr;  ///< kept reachable so that leak checkers do not report it
        T value;
    };
    static std::atomic<Instance*> latest = nullptr;
    Instance* current = latest;
    if (current != nullptr && current->process_id == os::get_process_id()) return current->value;
    auto created = std::make_unique<Instance>();
    created->parent_instance = current;
    return (latest.compare_exchange_strong(current, created.get()) ? created.release() : current)->value;
}

}  // namespace runnel
