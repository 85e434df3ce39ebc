#include <random>

#include "engine/simulation.h"

namespace runnel {
namespace {

TEST(Scheduler, RecomputesOnlyConvLookbackBeforeEdit) {
    for (const int edit_position : {1, 6, 7, 31, 32, 33, 64, 99}) {
        Simulation simulation(2, 10, 100);
        std::vector<TokenId> prompt = make_sequential_tokens(100);
        EXPECT_EQ(simulation.run_prompt(prompt), 0);
        prompt[edit_position] = 999;
        EXPECT_EQ(simulation.run_prompt(prompt), std::max(edit_position - Simulation::lookback, 0));
        EXPECT_EQ(simulation.computed_token_count, 200 - std::max(edit_position - Simulation::lookback, 0));
    }
}

TEST(Scheduler, SkipsConvLookbackWhenCheckpointMatches) {
    Simulation simulation(2, 10, 100);
    const auto make_edited_prompt = [](int position, TokenId token, TokenId first = 0) {
        std::vector<TokenId> prompt = make_sequential_tokens(100, first);
        prompt[position] = token;
        return prompt;
    };
    simulation.run_prompt(make_sequential_tokens(100));
    simulation.run_prompt(make_sequential_tokens(100, 200));
    EXPECT_EQ(simulation.run_prompt(make_edited_prompt(50, 901)), 50 - Simulation::lookback);
    EXPECT_EQ(simulation.run_prompt(make_edited_prompt(50, 902)), 50);
    EXPECT_EQ(simulation.run_prompt(make_edited_prompt(53, 903)), 50);
    EXPECT_EQ(simulation.run_prompt(make_edited_prompt(49, 904)), 49 - Simulation::lookback);
    EXPECT_EQ(simulation.run_prompt(make_edited_prompt(49, 905, 200)), 49 - Simulation::lookback);
    // Every branch point keeps its checkpoint.
    EXPECT_EQ(simulation.run_prompt(make_edited_prompt(50, 906)), 50);
    EXPECT_EQ(simulation.run_prompt(make_edited_prompt(49, 907, 200)), 49);
    EXPECT_EQ(simulation.run_prompt(make_edited_prompt(64, 908)), 64 - Simulation::lookback);
    EXPECT_EQ(simulation.run_prompt(make_edited_prompt(66, 909)), 64);
}

/// Returns each token's ID, rank and alternative count, as `request` receives them from `simulation`.
std::vector<std::array<int, 3>> score_prompt(Simulation& simulation, const GenerationRequest& request) {
    const auto listener = simulation.add_request(request);
    simulation.run_until_idle();
    std::vector<std::array<int, 3>> scores;
    for (const auto& [id, logprob, rank, alternatives] : listener->scores)
        scores.push_back({id, rank, static_cast<int>(alternatives.size())});
    return scores;
}

TEST(Scheduler, ReusesScoresOfSharedPrefix) {
    Simulation simulation(2, 10, 100);
    const auto count_cached_tokens = [&](int edit_position, int alternative_count, uint8_t scope = 0) {
        GenerationRequest request{.prompt = make_sequential_tokens(100),
                                  .max_tokens = 0,
                                  .cache_scope = {scope},
                                  .prompt_logprobs = alternative_count};
        request.prompt[edit_position] = 999;
        Simulation uncached(2, 10, 0);
        const auto expected = score_prompt(uncached, request);
        EXPECT_EQ(expected.size(), 100);
        EXPECT_EQ(score_prompt(simulation, request), expected);
        return simulation.finished.back().counts.cached_tokens;
    };
    simulation.run_prompt(make_sequential_tokens(100));
    EXPECT_EQ(count_cached_tokens(99, 2), 0);  // the cached pages have no scores
    // The last shared position predicts the edited token.
    EXPECT_EQ(count_cached_tokens(70, 2), 69 - Simulation::lookback);
    EXPECT_EQ(count_cached_tokens(32, 1), 31 - Simulation::lookback);
    EXPECT_EQ(count_cached_tokens(70, 2), 99 - Simulation::lookback);
    EXPECT_EQ(count_cached_tokens(70, 3), 0);
    EXPECT_EQ(count_cached_tokens(70, 2, /*scope=*/1), 0);
}

TEST(Scheduler, KeepsScoresOfPageThatGenerationExtends) {
    for (const int max_tokens : {3, 20}) {
        Simulation simulation(1, 10, 100);
        GenerationRequest request{.prompt = make_sequential_tokens(60), .max_tokens = max_tokens, .prompt_logprobs = 1};
        score_prompt(simulation, request);
        request.prompt[58] = 999;
        request.prompt.resize(70);
        Simulation uncached(1, 10, 0);
        EXPECT_EQ(score_prompt(simulation, request), score_prompt(uncached, request));
        EXPECT_EQ(simulation.finished.back().counts.cached_tokens, 57 - Simulation::lookback);
    }
}

TEST(Scheduler, ScoresSharedPrefixOnceForConcurrentRequests) {
    Simulation simulation(4, 100, 100);
    for (int i = 0; i < 4; ++i) {
        std::vector<TokenId> prompt = make_sequential_tokens(200);
        prompt[195] = 900 + i;
        simulation.add_request({.prompt = prompt, .max_tokens = 1, .prompt_logprobs = 1});
    }
    simulation.run_until_idle();
    EXPECT_EQ(simulation.computed_token_count, 200 + 3 * (200 - 194 + Simulation::lookback));
}

TEST(Scheduler, OverlappingStepsPreserveTokensAndStopPositions) {
    const auto generate_tokens = [](bool overlaps_steps) {
        std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): both runs must have the same requests
        Simulation simulation(3, 8, 20);
        simulation.overlaps_steps = overlaps_steps;
        std::vector<std::shared_ptr<RecordingListener>> listeners;
        for (int i = 0; i < 60; ++i) {
            const auto prompt = make_sequential_tokens(1 + static_cast<int>(random() % 70), i % 3);
            listeners.push_back(simulation.add_request({.prompt = prompt, .max_tokens = 60}));
            listeners.back()->stop_count = static_cast<int>(random() % 90);
            const auto cancelled = simulation.add_request({.prompt = prompt});
            for (int steps = static_cast<int>(random() % 80); steps > 0; --steps) simulation.step();
            cancelled->cancel();
        }
        simulation.run_until_idle();
        EXPECT_EQ(simulation.device_input_count > 1000, overlaps_steps);
        std::vector<std::vector<TokenId>> tokens;
        tokens.reserve(listeners.size());
        for (const auto& listener : listeners) tokens.push_back(simulation.find_finished(listener).at(0)->tokens);
        return tokens;
    };
    EXPECT_EQ(generate_tokens(true), generate_tokens(false));
}

TEST(Scheduler, ResumesNextTurnFromSavedConvState) {
    for (const int size : {40, 64}) {
        Simulation simulation(2, 10, 100);
        simulation.run_prompt(make_sequential_tokens(size));
        EXPECT_EQ(simulation.run_prompt(make_sequential_tokens(size + 20)), size);
    }
}

TEST(Scheduler, ComputesEntirePromptWhenCachePromptIsFalse) {
    Simulation simulation(2, 10, 100);
    simulation.run_prompt(make_sequential_tokens(80));
    simulation.add_request({.prompt = make_sequential_tokens(80), .max_tokens = 1, .cache_prompt = false});
    EXPECT_EQ(simulation.run_until_idle(), 0);
}

TEST(Scheduler, LeavesNoPagesWhenCachePromptIsFalse) {
    Simulation simulation(3, 10, 100);
    simulation.run_prompt(make_sequential_tokens(80));
    const int page_count = simulation.cache->count_evictable_pages();
    simulation.add_request({.prompt = make_sequential_tokens(70), .max_tokens = 150, .cache_prompt = false}, 3);
    simulation.run_until_idle();
    EXPECT_GT(simulation.scheduler->get_stats().preemption_count, 0);
    EXPECT_EQ(simulation.cache->count_evictable_pages(), page_count);
    EXPECT_EQ(simulation.run_prompt(make_sequential_tokens(100)), 80);
}

TEST(Scheduler, ConcurrentRequestsShareNothingAcrossCacheScopes) {
    Simulation simulation(4, 100, 100);
    for (uint8_t scope = 0; scope < 4; ++scope)
        simulation.add_request({.prompt = make_sequential_tokens(200), .max_tokens = 1, .cache_scope = {scope}});
    simulation.run_until_idle();
    EXPECT_EQ(simulation.computed_token_count, 4 * 200);
}

TEST(Scheduler, EndsPrefixMatchAtDifferentImage) {
    const auto make_image = [](uint8_t last_digest_byte) {
        ImageTile tile{.token_count = 40};
        tile.digest.back() = last_digest_byte;
        return std::vector{MultimodalInput{20, std::make_shared<const ImageTile>(tile)}};
    };
    Simulation simulation(2, 10, 100);
    simulation.run_prompt(make_sequential_tokens(80), make_image(1));
    EXPECT_EQ(simulation.run_prompt(make_sequential_tokens(80), make_image(2)), 20 - Simulation::lookback);
    EXPECT_EQ(simulation.run_prompt(make_sequential_tokens(80), make_image(1)), 79 - Simulation::lookback);
}

TEST(Scheduler, ComputesSharedPromptOnceForConcurrentRequests) {
    Simulation simulation(4, 100, 100);
    for (int i = 0; i < 4; ++i) simulation.add_request({.prompt = make_sequential_tokens(200), .max_tokens = 1});
    simulation.run_until_idle();
    EXPECT_EQ(simulation.computed_token_count, 200 + 3 * (Simulation::lookback + 1));
}

TEST(Scheduler, EvictsLeastRecentlyUsedPagesFirst) {
    Simulation simulation(1, 10, 4);
    simulation.run_prompt(make_sequential_tokens(64, 100));
    simulation.run_prompt(make_sequential_tokens(64, 200));
    simulation.run_prompt(make_sequential_tokens(64, 100));
    simulation.run_prompt(make_sequential_tokens(64, 300));
    EXPECT_EQ(simulation.cache->count_evictable_pages(), 4);
    EXPECT_GT(simulation.run_prompt(make_sequential_tokens(64, 100)), 32);
    EXPECT_EQ(simulation.run_prompt(make_sequential_tokens(64, 200)), 0);
}

TEST(Scheduler, LimitsEvictablePagesButKeepsLongestPrompt) {
    Simulation simulation(1, 1000, 1000);
    simulation.cache->limit_evictable_pages();
    for (int i = 0; i < 200; ++i) simulation.run_prompt(make_sequential_tokens(64, 100 * i));
    EXPECT_EQ(simulation.cache->count_evictable_pages(), 256);
    const std::vector<TokenId> prompt = make_sequential_tokens(300 * tokens_per_page, 50);
    simulation.run_prompt(prompt);
    EXPECT_GT(simulation.run_prompt(prompt), 299 * tokens_per_page);
}

TEST(Scheduler, PrefillsShortPromptBeforeLongPrompt) {
    Simulation simulation(2, 100, 0);
    simulation.add_request({.prompt = make_sequential_tokens(1000), .max_tokens = 1});
    simulation.add_request({.prompt = make_sequential_tokens(20, 5000), .max_tokens = 1});
    simulation.step(50);
    ASSERT_EQ(simulation.finished.size(), 1);
    EXPECT_EQ(simulation.finished.front().counts.prompt_tokens, 20);
    simulation.run_until_idle();
}

TEST(Scheduler, FinishesAllRequestsWhenPoolIsOversubscribed) {
    for (const int evictable_pages : {0, 5, 1000}) {
        std::mt19937 random(evictable_pages);
        Simulation simulation(6, 8, evictable_pages);
        std::vector<std::shared_ptr<GenerationListener>> listeners;
        for (int i = 0; i < 200; ++i) {
            std::vector<TokenId> prompt =
                make_sequential_tokens(1 + static_cast<int>(random() % 120), static_cast<TokenId>(random() % 3));
            prompt[random() % prompt.size()] = 7;
            listeners.push_back(
                simulation.add_request({.prompt = prompt, .max_tokens = 1 + static_cast<int>(random() % 130)}));
            if (random() % 5 == 0) listeners[random() % listeners.size()]->cancel();
            for (int steps = static_cast<int>(random() % 30); steps > 0; --steps)
                simulation.step(1 + static_cast<int>(random() % 40));
        }
        simulation.run_until_idle();
        EXPECT_EQ(simulation.finished.size(), 200);
        EXPECT_GT(simulation.scheduler->get_stats().preemption_count, 0);
        // A partial page takes fewer bytes, so the page count may exceed evictable_pages.
        EXPECT_LE(simulation.cache->count_evictable_pages(), evictable_pages + evictable_pages / 2);
    }
}

}  // namespace
}  // namespace runnel
