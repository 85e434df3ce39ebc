#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>

#include "ops/fixture.h"

namespace runnel {
namespace {

using GraphCache = OpsTest;

/// The test counts lines in the emulator's trace, so it cannot run on a real GPU.
TEST_P(GraphCache, RetainsFrequentlyUsedGraphWhenCacheOverflows) {
    if (backend.get_name() != "Emulated GPU") GTEST_SKIP() << "only the emulator traces driver calls";
    constexpr int rare_step_count = 300;
    TestMatrix table = make_zeros(rare_step_count + 1, 1);
    const Rows rows = table.get_device_rows();
    const auto run_step = [&](int row_count) {
        backend.clear_rows(rows.slice(0, row_count));
        backend.download_rows({});
    };
    const std::string trace_path = testing::TempDir() + "runnel-graph-trace-" + std::to_string(std::random_device()());
    setenv("EMULATED_GPU_TRACE", trace_path.c_str(), 1);
    for (int i = 0; i < rare_step_count; ++i) {
        run_step(1);
        run_step(2 + i);
    }
    unsetenv("EMULATED_GPU_TRACE");

    std::ifstream trace(trace_path);
    const std::vector<std::string> calls(std::istream_iterator<std::string>(trace), {});
    std::filesystem::remove(trace_path);
    EXPECT_EQ(std::ranges::count(calls, "cuGraphInstantiateWithFlags"), 1);
    EXPECT_EQ(std::ranges::count(calls, "cuGraphLaunch"), rare_step_count - 1);
}

GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(GraphCache);
INSTANTIATE_TEST_SUITE_P(OnGpu, GraphCache, testing::ValuesIn(append_gpu({})), get_device_name);

}  // namespace
}  // namespace runnel
