#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "engine/clock.h"
#include "models/encoder_task.h"

namespace runnel {

/// Time-slices encoder tasks round-robin. Not thread-safe.
class EncoderRunner {
public:
    /// The result owns the task, so releasing it cancels the task.
    [[nodiscard]] std::shared_ptr<const EncoderTask> add_task(EncoderTask task) {
        auto owner = std::make_shared<EncoderTask>(std::move(task));
        tasks_.push_back(owner);
        return owner;
    }

    /// Runs at least one step of the next task, if any, and continues until it finishes or `max_seconds` elapse.
    void run_time_slice(double max_seconds) {
        std::erase_if(tasks_, [](const auto& task) { return task.expired() || task.lock()->is_finished(); });
        if (tasks_.empty()) return;
        // Rotating here lets a task that arrived during the previous slice precede the task that ran in it.
        if (tasks_.front().lock() == latest_task_.lock()) std::ranges::rotate(tasks_, tasks_.begin() + 1);
        latest_task_ = tasks_.front();
        const std::shared_ptr<EncoderTask> task = latest_task_.lock();
        const auto start = Clock::now();
        task->run_step();
        while (!task->is_finished() && get_elapsed_seconds(start) < max_seconds) task->run_step();
    }

private:
    std::vector<std::weak_ptr<EncoderTask>> tasks_;
    std::weak_ptr<EncoderTask> latest_task_;
};

}  // namespace runnel
