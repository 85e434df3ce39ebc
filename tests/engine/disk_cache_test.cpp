#include <format>
#include <fstream>
#include <random>

#include "base/digest.h"
#include "base/format.h"
#include "base/os/file.h"
#include "engine/simulation.h"

namespace runnel {
namespace {

namespace fs = std::filesystem;

class DiskCacheTest : public testing::Test {
protected:
    static constexpr int64_t entry_bytes = 8192;  // one entry, rounded up to 4 KiB blocks

    void TearDown() override { fs::remove_all(directory); }

    /// Runs `prompt` with an empty memory cache, as after a restart, and returns its cached token count.
    int run_in_new_engine(const std::vector<TokenId>& prompt, int64_t max_entries = 1000) const {
        Simulation simulation(1, 100, 100);
        simulation.enable_disk_cache(directory, max_entries * entry_bytes);
        return simulation.run_prompt(prompt);
    }

    std::vector<fs::path> list_entries() const {
        std::vector<fs::path> paths;
        for (const fs::path& path : fs::directory_iterator(directory)) {
            if (path.extension() == ".runnel-kv") paths.push_back(path);
        }
        return paths;
    }

    static int count_cached_tokens(int page_count) { return page_count * tokens_per_page - Simulation::lookback; }

    fs::path directory = fs::path(testing::TempDir()) / std::format("runnel pages {:x}", std::random_device()());
};

TEST(Checksum, MatchesGcmSpecificationTestCase1) {
    EXPECT_EQ(to_hex(compute_checksum({})), "58e2fccefa7e3061367f1d57a4e7455a");
}

TEST_F(DiskCacheTest, RestoresFullPagesOfMatchingPrefix) {
    EXPECT_EQ(run_in_new_engine(make_sequential_tokens(128)), 0);
    EXPECT_EQ(run_in_new_engine(make_sequential_tokens(128)), count_cached_tokens(4) - 1);
    EXPECT_EQ(run_in_new_engine(make_sequential_tokens(129)), count_cached_tokens(4));
    EXPECT_EQ(run_in_new_engine(make_sequential_tokens(100)), count_cached_tokens(3));
    std::vector<TokenId> edited = make_sequential_tokens(128);
    edited[70] = 7;
    EXPECT_EQ(run_in_new_engine(edited), count_cached_tokens(2));
    EXPECT_EQ(run_in_new_engine(make_sequential_tokens(96, 32)), 0);  // the same tokens at other positions
}

TEST_F(DiskCacheTest, ExtendsPrefixCachedInMemory) {
    run_in_new_engine(make_sequential_tokens(200));
    Simulation simulation(1, 100, 100);
    simulation.enable_disk_cache(directory);
    simulation.run_prompt(make_sequential_tokens(50));
    EXPECT_EQ(simulation.run_prompt(make_sequential_tokens(200)), count_cached_tokens(6));
}

TEST_F(DiskCacheTest, SharesRestoredPromptAmongChoices) {
    run_in_new_engine(make_sequential_tokens(193));
    Simulation simulation(4, 100, 100);
    simulation.enable_disk_cache(directory);
    simulation.add_request({.prompt = make_sequential_tokens(193), .max_tokens = 1}, 4);
    simulation.run_until_idle();
    EXPECT_EQ(simulation.computed_token_count, 4 * (Simulation::lookback + 1));
}

TEST_F(DiskCacheTest, EvictsTailOfLeastRecentlyUsedPrefix) {
    run_in_new_engine(make_sequential_tokens(129, 1000), 10);
    run_in_new_engine(make_sequential_tokens(129, 2000), 10);
    run_in_new_engine(make_sequential_tokens(129, 1000), 10);
    run_in_new_engine(make_sequential_tokens(129, 3000), 10);
    EXPECT_LE(list_entries().size(), 10);
    EXPECT_EQ(run_in_new_engine(make_sequential_tokens(129, 1000)), count_cached_tokens(4));
    EXPECT_EQ(run_in_new_engine(make_sequential_tokens(129, 3000)), count_cached_tokens(4));
    EXPECT_EQ(run_in_new_engine(make_sequential_tokens(129, 2000)), count_cached_tokens(2));
}

TEST_F(DiskCacheTest, KeepsLeadingPagesWhenPromptExceedsSizeLimit) {
    run_in_new_engine(make_sequential_tokens(1000), 10);
    EXPECT_EQ(list_entries().size(), 10);
    EXPECT_EQ(run_in_new_engine(make_sequential_tokens(1000), 10), count_cached_tokens(10));
    // A lower limit evicts down to 90% of that limit.
    EXPECT_EQ(run_in_new_engine(make_sequential_tokens(1000), 5), count_cached_tokens(4));
}

TEST_F(DiskCacheTest, EvictsEntriesWithFutureTimestamps) {
    run_in_new_engine(make_sequential_tokens(129), 4);
    for (const fs::path& entry : list_entries())
        fs::last_write_time(entry, fs::last_write_time(entry) + std::chrono::hours(24));
    run_in_new_engine(make_sequential_tokens(129, 1000), 4);
    EXPECT_EQ(run_in_new_engine(make_sequential_tokens(129, 1000)), count_cached_tokens(4));
}

TEST_F(DiskCacheTest, EnforcesSizeLimitWhenUsageFileIsCorrupt) {
    DiskPageStore store(directory, 4 * entry_bytes, discard_log);
    const std::vector<std::byte> page(entry_bytes / 2);
    for (uint8_t i = 0; i < 8; ++i) {
        std::ofstream(directory / "runnel-kv.ledger") << std::string(8 * i, '\0');
        store.write_page({{i}, fs::file_time_type::clock::now()}, page);
    }
    EXPECT_EQ(list_entries().size(), 4);
}

TEST_F(DiskCacheTest, BoundsMemoryAndDoesNotBlockWhenWriterStalls) {
    Simulation simulation(1, 100, 0);
    simulation.enable_disk_cache(directory);
    const os::File usage_file(directory / "runnel-kv.ledger", os::File::Mode::Private);
    ASSERT_TRUE(usage_file.try_lock());
    const int64_t budget_bytes = 10 * simulation.cache->get_page_bytes();
    simulation.disk_budget.set_limit(budget_bytes - MemoryBudget::headroom_bytes / 4);
    simulation.run_prompt(make_sequential_tokens(1000));
    EXPECT_TRUE(list_entries().empty());
    EXPECT_GT(simulation.disk_budget.get_reserved_bytes(), budget_bytes / 2);
    EXPECT_LE(simulation.disk_budget.get_reserved_bytes(), budget_bytes);

    std::this_thread::sleep_for(std::chrono::milliseconds(1100));
    simulation.disk_budget.request_eviction(budget_bytes);
    EXPECT_LE(simulation.disk_budget.get_reserved_bytes(), simulation.cache->get_page_bytes());
    usage_file.unlock();
}

TEST_F(DiskCacheTest, FinishesAllRequestsWhenPoolIsOversubscribed) {
    for (const int evictable_pages : {0, 5}) {
        std::mt19937 random(evictable_pages);
        const auto random_below = [&random](int end) { return static_cast<int>(random() % end); };
        Simulation simulation(6, 10, evictable_pages);
        simulation.enable_disk_cache(directory, 40 * entry_bytes);
        for (int i = 0; i < 200; ++i) {
            std::vector<TokenId> prompt = make_sequential_tokens(1 + random_below(200), random_below(3));
            prompt[random() % prompt.size()] = 7;
            const auto listener = simulation.add_request({.prompt = prompt, .max_tokens = 1 + random_below(100)});
            for (int steps = random_below(30); steps > 0; --steps) simulation.step(1 + random_below(40));
            if (random_below(5) == 0) listener->cancel();
        }
        simulation.run_until_idle();
        EXPECT_EQ(simulation.finished.size(), 200);
        EXPECT_GT(simulation.scheduler->get_stats().preemption_count, 0);
        simulation.disk_cache.reset();
        EXPECT_EQ(simulation.disk_budget.get_reserved_bytes(), 0);
        EXPECT_LE(list_entries().size(), 40);
    }
}

}  // namespace
}  // namespace runnel
