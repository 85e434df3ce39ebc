#include "engine/encoder_runner.h"

#include <stdexcept>
#include <string>

#include <gtest/gtest.h>

namespace runnel {
namespace {

class EncoderRunnerTest : public testing::Test {
protected:
    /// Appends `name` to `trace` in each step. If `should_fail`, the last step throws.
    EncoderTask trace_steps(char name, int step_count, bool should_fail) {
        const std::shared_ptr<int> local_reference = resource;
        for (int i = 0; i < step_count; ++i) {
            if (i > 0) co_await next_step;
            trace += name;
        }
        if (should_fail) throw std::runtime_error("injected failure");
    }

    std::shared_ptr<const EncoderTask> add_task(char name, int step_count, bool should_fail = false) {
        return runner.add_task(trace_steps(name, step_count, should_fail));
    }

    /// Returns the names of the tasks that ran, one per step.
    std::string run_slices(int slice_count, double max_seconds = 0) {
        trace.clear();
        for (int i = 0; i < slice_count; ++i) runner.run_time_slice(max_seconds);
        return trace;
    }

    EncoderRunner runner;
    std::string trace;
    std::shared_ptr<int> resource = std::make_shared<int>();  ///< each started task holds one reference until it ends
};

TEST_F(EncoderRunnerTest, RunsTasksRoundRobinUntilEachFinishes) {
    const auto tasks = {add_task('a', 3), add_task('b', 1), add_task('c', 2)};
    EXPECT_EQ(run_slices(8), "abcaca");
    for (const auto& task : tasks) EXPECT_TRUE(task->is_finished() && !task->get_failure());
}

TEST_F(EncoderRunnerTest, SliceEndsWhenItsTaskFinishes) {
    constexpr double hour_seconds = 3600;
    [[maybe_unused]] const auto tasks = {add_task('a', 3), add_task('b', 2)};
    EXPECT_EQ(run_slices(1, hour_seconds), "aaa");
    EXPECT_EQ(run_slices(1, hour_seconds), "bb");
}

TEST_F(EncoderRunnerTest, NewTaskRunsNextButCannotStarveRunningTask) {
    const auto long_task = add_task('a', 10);
    EXPECT_EQ(run_slices(2), "aa");
    const auto first_task = add_task('b', 1);
    EXPECT_EQ(run_slices(1), "b");
    const auto second_task = add_task('c', 1);
    EXPECT_EQ(run_slices(2), "ac");
}

TEST_F(EncoderRunnerTest, FailureEndsOnlyItsTask) {
    const auto failing_task = add_task('a', 2, /*should_fail=*/true);
    const auto other_task = add_task('b', 3);
    EXPECT_EQ(run_slices(6), "ababb");
    ASSERT_TRUE(failing_task->is_finished() && failing_task->get_failure());
    EXPECT_THROW(std::rethrow_exception(failing_task->get_failure()), std::runtime_error);
    EXPECT_EQ(resource.use_count(), 1);
    EXPECT_TRUE(other_task->is_finished() && !other_task->get_failure());
}

TEST_F(EncoderRunnerTest, DestroyingTaskCancelsOnlyThatTask) {
    auto started_task = add_task('a', 5);
    auto unstarted_task = add_task('b', 5);
    const auto other_task = add_task('c', 2);
    EXPECT_EQ(run_slices(1), "a");
    EXPECT_EQ(resource.use_count(), 2);
    started_task.reset();
    unstarted_task.reset();
    EXPECT_EQ(resource.use_count(), 1);
    EXPECT_EQ(run_slices(3), "cc");
}

}  // namespace
}  // namespace runnel
