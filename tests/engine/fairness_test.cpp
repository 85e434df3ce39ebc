// Tests request isolation on the scheduler alone. Latency is measured in steps.

#include <random>

#include <gmock/gmock.h>

#include "engine/simulation.h"

namespace runnel {
namespace {

constexpr int pool_tokens = 4096;
constexpr int pool_pages = pool_tokens / tokens_per_page;
constexpr int chunk_tokens = 16;

/// Runs `delay_steps` steps, adds a request for one token, and returns the number of steps until it finishes.
int measure_latency_steps(Simulation& simulation, int delay_steps,
                          std::vector<TokenId> prompt = make_sequential_tokens(12, 9000)) {
    for (int i = 0; i < delay_steps; ++i) simulation.step(chunk_tokens);
    const auto listener = simulation.add_request({.prompt = std::move(prompt), .max_tokens = 1});
    int steps = 0;
    for (; simulation.find_finished(listener).empty() && steps < 1000; ++steps) simulation.step(chunk_tokens);
    return steps;
}

std::optional<MemoryBudgetExceeded> find_memory_error(const Sequence& sequence) try {
    if (sequence.result.failure) std::rethrow_exception(sequence.result.failure);
    return std::nullopt;
} catch (const MemoryBudgetExceeded& error) {
    return error;
}

TEST(Scheduler, StartsSmallRequestAheadOfPromptsWaitingForPages) {
    Simulation simulation(4, pool_pages, 0);
    simulation.add_request({.prompt = make_sequential_tokens(300), .max_tokens = 2000});
    for (int i = 1; i <= 20; ++i) simulation.add_request({.prompt = make_sequential_tokens(4000, i), .max_tokens = 1});
    EXPECT_EQ(measure_latency_steps(simulation, 30), 1);
}

TEST(Scheduler, PreemptsParallelChoiceToFreeSlot) {
    Simulation simulation(16, pool_pages, 100);
    const auto listener = simulation.add_request({.prompt = make_sequential_tokens(40), .max_tokens = 100}, 128);
    EXPECT_EQ(measure_latency_steps(simulation, 40), 1);
    simulation.run_until_idle();
    for (const Sequence* choice : simulation.find_finished(listener)) EXPECT_EQ(choice->counts.generated_tokens, 100);
    EXPECT_EQ(simulation.find_finished(listener).size(), 128);
}

TEST(Scheduler, PreemptsParallelChoicesToFreePages) {
    Simulation simulation(64, pool_pages, 100);
    simulation.add_request({.prompt = make_sequential_tokens(10), .max_tokens = 500}, 40);
    constexpr int size = 1600;
    EXPECT_LE(measure_latency_steps(simulation, 200, make_sequential_tokens(size, 9000)), 2 * size / chunk_tokens);
}

TEST(Scheduler, AssignsNoSlotsToChoicesWaitingForSharedPrompt) {
    Simulation simulation(16, pool_pages, 100);
    simulation.add_request({.prompt = make_sequential_tokens(3900), .max_tokens = 1}, 16);
    EXPECT_EQ(measure_latency_steps(simulation, 5), 1);
}

TEST(Scheduler, StartsSmallRequestWhenOnePromptFillsPool) {
    Simulation simulation(16, pool_pages, 0);
    simulation.add_request({.prompt = make_sequential_tokens(pool_tokens - 1), .max_tokens = 1});
    EXPECT_EQ(measure_latency_steps(simulation, 5), 1);
}

TEST(Scheduler, PrioritizesPrefillOfSharedPrefix) {
    Simulation simulation(16, 4 * pool_pages, 0);
    simulation.add_request({.prompt = make_sequential_tokens(2000, 100), .max_tokens = 1});
    simulation.add_request({.prompt = make_sequential_tokens(4000), .max_tokens = 1});
    std::vector<TokenId> prompt = make_sequential_tokens(70);
    prompt.back() = 9000;
    EXPECT_LE(measure_latency_steps(simulation, 1, prompt), 8);
}

TEST(Scheduler, PromptWaitingForImageBlocksNoOtherRequest) {
    Simulation simulation(4, pool_pages, 0);
    simulation.encodes_images = false;
    simulation.add_request(
        {.prompt = make_sequential_tokens(80),
         .images = {{25, std::make_shared<const ImageTile>(ImageTile{.token_count = 40, .digest = {1}})}}});
    EXPECT_EQ(measure_latency_steps(simulation, 5, make_sequential_tokens(10 * chunk_tokens)), 10);
}

TEST(Scheduler, SplitsSlotsEvenlyBetweenRequests) {
    Simulation simulation(16, pool_pages, 100);
    const auto first = simulation.add_request({.prompt = make_sequential_tokens(10), .max_tokens = 50}, 128);
    for (int i = 0; i < 10; ++i) simulation.step();
    const auto second = simulation.add_request({.prompt = make_sequential_tokens(10, 100), .max_tokens = 50}, 128);
    for (int i = 0; i < 400; ++i) simulation.step();
    EXPECT_NEAR(simulation.find_finished(first).size(), simulation.find_finished(second).size(), 8);
}

TEST(Scheduler, DoesNotStarveLargeRequestUnderSteadyLoad) {
    for (const int other_size : {12, 700}) {
        Simulation simulation(16, pool_pages, 100);
        std::shared_ptr<RecordingListener> large;
        int step = 0;
        for (; step < 1000 && simulation.find_finished(large).empty(); ++step) {
            if (step == 50) large = simulation.add_request({.prompt = make_sequential_tokens(4000), .max_tokens = 90});
            if (simulation.scheduler->count_requests() < 20)
                simulation.add_request({.prompt = make_sequential_tokens(other_size, step + 1), .max_tokens = 40});
            simulation.step(200);
        }
        ASSERT_LT(step, 1000) << other_size;
        EXPECT_EQ(simulation.find_finished(large)[0]->counts.generated_tokens, 90);
    }
}

TEST(SchedulerMemory, FailsOversizedPromptAndDefersPromptThatFitsLater) {
    Simulation simulation(4, pool_pages, 100);
    simulation.set_memory_limit(60);
    const auto running = simulation.add_request({.prompt = make_sequential_tokens(600), .max_tokens = 100});
    const auto oversized = simulation.add_request({.prompt = make_sequential_tokens(2000, 1), .max_tokens = 1});
    const auto deferred = simulation.add_request({.prompt = make_sequential_tokens(1000, 2), .max_tokens = 1});
    simulation.step();
    ASSERT_EQ(simulation.finished.size(), 1);
    const MemoryBudgetExceeded error = find_memory_error(*simulation.find_finished(oversized).at(0)).value();
    EXPECT_FALSE(error.is_retryable);
    EXPECT_THAT(error.what(), testing::ContainsRegex("2000 tokens needs 316.* KiB, and at most 240.* KiB"));
    simulation.run_until_idle();
    EXPECT_EQ(simulation.find_finished(running).at(0)->counts.generated_tokens, 100);
    EXPECT_EQ(simulation.finished.back().listener, deferred);
    EXPECT_EQ(simulation.finished.back().result.reason, FinishReason::Length);
    EXPECT_EQ(simulation.scheduler->get_stats().preemption_count, 0);
}

TEST(SchedulerMemory, FinishesAsContextFullWhenOutputExceedsBudget) {
    Simulation simulation(4, pool_pages, 100);
    simulation.set_memory_limit(40);
    simulation.add_request({.prompt = make_sequential_tokens(600), .max_tokens = 3000});
    simulation.run_until_idle();
    EXPECT_EQ(simulation.finished.back().result.reason, FinishReason::ContextFull);
    EXPECT_GT(simulation.finished.back().counts.generated_tokens, 100);
}

TEST(SchedulerMemory, WaitsForReservedMemoryUntilTimeout) {
    for (const bool has_long_timeout : {true, false}) {
        Simulation simulation(4, pool_pages, 100, std::chrono::hours(has_long_timeout ? 1 : 0));
        simulation.set_memory_limit(60);
        MemoryReservation other_reservation(simulation.budget, 50 * simulation.cache->get_page_bytes());
        simulation.add_request({.prompt = make_sequential_tokens(600), .max_tokens = 1});
        for (int i = 0; i < 20; ++i) simulation.step();
        EXPECT_EQ(simulation.finished.empty(), has_long_timeout);
        other_reservation = {};
        simulation.run_until_idle();
        const std::optional<MemoryBudgetExceeded> error = find_memory_error(simulation.finished.back());
        EXPECT_TRUE(has_long_timeout ? !error : error.value().is_retryable);
    }
}

TEST(SchedulerMemory, EvictsCachedPagesWhenBudgetShrinks) {
    Simulation simulation(4, pool_pages, 100);
    simulation.run_prompt(make_sequential_tokens(64 * tokens_per_page));
    simulation.set_memory_limit(10);
    simulation.run_prompt(make_sequential_tokens(12, 9000));
    EXPECT_LE(simulation.cache->count_evictable_pages(), 10);
    EXPECT_GE(simulation.cache->count_evictable_pages(), 5);
}

TEST(SchedulerMemory, PreservesOutputAndLeaksNoPagesWhenAllocationsFail) {
    const auto generate_outputs = [](unsigned failures_per_1000) {
        std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): both runs must have the same requests
        std::mt19937 failure_random(failures_per_1000);
        Simulation simulation(6, 12, 20);
        simulation.memory.should_fail = [&] { return failure_random() % 1000 < failures_per_1000; };
        std::vector<std::shared_ptr<GenerationListener>> listeners;
        for (int i = 0; i < 100; ++i) {
            const int size = 1 + static_cast<int>(random() % 150);
            listeners.push_back(
                simulation.add_request({.prompt = make_sequential_tokens(size, i % 3), .max_tokens = 80}, 1 + i % 2));
            for (int steps = static_cast<int>(random() % 40); steps > 0; --steps) simulation.step();
        }
        simulation.run_until_idle();
        std::vector<std::vector<TokenId>> tokens;
        for (const auto& listener : listeners) {
            const Sequence& sequence = *simulation.find_finished(listener).at(0);
            tokens.push_back(sequence.result.failure ? std::vector<TokenId>() : sequence.tokens);
        }
        return tokens;
    };
    const auto expected = generate_outputs(0);
    const auto actual = generate_outputs(30);
    for (size_t i = 0; i < actual.size(); ++i) EXPECT_TRUE(actual[i].empty() || actual[i] == expected[i]) << i;
    EXPECT_LT(std::ranges::count_if(actual, &std::vector<TokenId>::empty), 15);
}

}  // namespace
}  // namespace runnel
