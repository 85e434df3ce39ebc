#include "engine/drafting/draft_context.h"

#include <numeric>

#include <gmock/gmock.h>

#include "ops/cpu/cpu_backend.h"

namespace runnel {
namespace {

class DraftContextTest : public testing::Test {
protected:
    DraftContextTest() {
        model.cache.kv.add_layer(1, 64);
        std::iota(sequential_tokens.begin(), sequential_tokens.end(), 0);
    }

    std::vector<TokenId> take_uncomputed_tokens() {
        ForwardBatch batch;
        context.add_slice(context.count_uncomputed_tokens(), batch);
        position = batch.slices.at(0).position;
        return batch.tokens;
    }

    CpuBackend backend{1, cpu::select_kernels()};
    DraftModel model{Decoder(backend, {}), {}, 1000, 4096};
    MemoryBudget budget{[] { return int64_t{1} << 30; }};
    DraftContext context{model, backend.get_memory(), budget};
    std::vector<TokenId> sequential_tokens = std::vector<TokenId>(100);
    int position = -1;
};

TEST_F(DraftContextTest, WindowKeepsSinkAndLatestTokensAndOmitsImages) {
    const MultimodalInput image{90, std::make_shared<ImageTile>(ImageTile{.token_count = 8})};
    context.sync_tokens(sequential_tokens);
    context.reset_window(9, {&image, 1});
    EXPECT_THAT(take_uncomputed_tokens(), testing::ElementsAre(0, 1, 2, 3, 87, 88, 89, 98, 99));
    EXPECT_EQ(context.get_tokens().size(), 100U);
}

TEST_F(DraftContextTest, RollsBackRejectedDraftTokens) {
    context.sync_tokens(std::vector{1, 2});
    for (const TokenId draft_token : {3, 4, 5, 6}) {
        take_uncomputed_tokens();
        context.append_token(draft_token);
    }
    context.sync_tokens(std::vector{1, 2, 3, 9, 5});
    EXPECT_THAT(take_uncomputed_tokens(), testing::ElementsAre(9, 5));
    EXPECT_EQ(position, 3);
}

TEST_F(DraftContextTest, RecomputesLastTokenWhenItMatchesUnverifiedDraft) {
    context.sync_tokens(std::vector{1, 2});
    context.append_token(3);
    take_uncomputed_tokens();
    context.sync_tokens(std::vector{1, 2, 3});
    EXPECT_THAT(take_uncomputed_tokens(), testing::ElementsAre(3));
}

TEST_F(DraftContextTest, ReservesAtMostHalfOfAvailableMemory) {
    const auto page_bytes = static_cast<int64_t>(model.cache.kv.get_page_bytes());
    context.sync_tokens(sequential_tokens);
    budget.set_limit(7 * page_bytes);
    EXPECT_FALSE(context.reserve_cache(8));
    EXPECT_EQ(budget.get_reserved_bytes(), 0);
    budget.set_limit(8 * page_bytes);
    EXPECT_TRUE(context.reserve_cache(8));
    EXPECT_EQ(budget.get_reserved_bytes(), 4 * page_bytes);
    context.release_cache();
    EXPECT_EQ(budget.get_reserved_bytes(), 0);
}

}  // namespace
}  // namespace runnel
