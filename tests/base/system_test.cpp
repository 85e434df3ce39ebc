#include <atomic>
#include <format>
#include <fstream>

#include <gmock/gmock.h>
#include <sched.h>
#include <unistd.h>

#include "base/arena.h"
#include "base/error.h"
#include "base/file.h"
#include "base/machine.h"
#include "base/thread_pool.h"

namespace runnel {
namespace {

namespace fs = std::filesystem;

class FileTest : public testing::Test {
protected:
    void TearDown() override { fs::remove_all(root); }

    fs::path write_file(const fs::path& name, std::string_view content) const {
        fs::create_directories((root / name).parent_path());
        std::ofstream(root / name, std::ios::binary) << content;
        return root / name;
    }

    fs::path root = fs::path(testing::TempDir()) / ("runnel é " + std::to_string(getpid()));
};

TEST_F(FileTest, ReadThrowsWhenFileIsTruncated) {
    const InputFile file(write_file("a", "abcdef"));
    std::array<std::byte, 3> bytes{};
    file.read(3, bytes);
    EXPECT_EQ(bytes[0], std::byte{'d'});
    fs::resize_file(file.get_path(), 4);
    EXPECT_THROW(file.read(3, bytes), Error);
    EXPECT_THROW(InputFile{root}, Error);
}

TEST_F(FileTest, ReadTextDecodesByteOrderMarksAndLineEndings) {
    using namespace std::string_view_literals;
    EXPECT_EQ(read_text_file(write_file("a", "\xEF\xBB\xBFh\xC3\xA9"), 9), "hé");
    EXPECT_EQ(read_text_file(write_file("a", "\xFF\xFEh\0\xE9\0"sv), 9), "hé");
    EXPECT_EQ(read_text_file(write_file("a", "\xFE\xFF\0h\0\xE9"sv), 9), "hé");
    EXPECT_EQ(read_text_file(write_file("a", "\uFEFFx\n\uFEFFy"), 9), "x\ny");
    EXPECT_EQ(read_text_file(write_file("a", "a\r\n\rb\n\r"), 9), "a\n\nb\n\n");
    EXPECT_EQ(read_text_file(write_file("a", ""), 9), "");
}

TEST_F(FileTest, ReadTextRejectsInvalidEncodingAndOversizedFile) {
    using namespace std::string_view_literals;
    const std::pair<std::string_view, const char*> cases[] = {
        {"a\r\nh\xE9", "line 2 has the byte 0xE9"},
        {"h\0i\0"sv, "UTF-16 without a byte-order mark"},
        {"\xFF\xFEh\0\0\0"sv, "it has the byte 0x00"},
        {"\xFF\xFE\0\0h\0\0\0"sv, "UTF-32"},
        {"\xFF\xFEh\0i"sv, "starts as UTF-16 but has an invalid sequence at byte 4"},
        {"0123456789", "larger than the limit of 9 bytes"},
    };
    for (const auto& test_case : cases) {
        EXPECT_THAT([&] { read_text_file(write_file("a", test_case.first), 9); },
                    testing::ThrowsMessage<Error>(testing::HasSubstr(test_case.second)));
    }
}

#if defined(__linux__)
TEST_F(FileTest, ResourceQueriesApplyParentCgroupLimits) {
    write_file("proc/self/cgroup", "0::/outer/inner\n");
    write_file("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 4000 kB\nSwapFree: 1000 kB\n");
    write_file("sys/fs/cgroup/outer/inner/memory.max", "max\n");
    EXPECT_EQ(query_available_memory(root), 5000 * 1024);
    write_file("sys/fs/cgroup/outer/memory.max", "3000\n");
    write_file("sys/fs/cgroup/outer/memory.stat", "anon 1000\nfile 2000\n");
    EXPECT_EQ(query_available_memory(root), 2000);
    write_file("sys/fs/cgroup/outer/cpu.max", "50000 100000\n");
    EXPECT_EQ(get_default_thread_count(root), 1);
}

TEST_F(FileTest, DefaultThreadCountIgnoresSmtSiblings) {
    cpu_set_t allowed;
    ASSERT_EQ(sched_getaffinity(0, sizeof allowed, &allowed), 0);
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
        if (!CPU_ISSET(cpu, &allowed)) continue;
        write_file(std::format("sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu), "0-1023\n");
    }
    EXPECT_EQ(get_default_thread_count(root), 1);
}
#endif

TEST(Thread, HasRequestedStackSizeAndJoinsOnAssignment) {
    int byte_sum = 0;
    os::Thread thread([&] {
        std::array<volatile char, os::Thread::stack_bytes / 2> stack_buffer;
        for (volatile char& byte : stack_buffer) byte = 1;
        for (const volatile char& byte : stack_buffer) byte_sum += byte;
    });
    thread = {};
    EXPECT_EQ(byte_sum, os::Thread::stack_bytes / 2);
}

TEST(ThreadPool, RunsEachIndexOnce) {
    ThreadPool pool(5);
    for (int count = 0; count < 300; ++count) {
        std::vector<int> call_counts(count);
        pool.parallel_for(count, [&](int index, int thread) { call_counts[index] += thread < 5 ? 1 : 2; });
        ASSERT_THAT(call_counts, testing::Each(1));
    }
}

TEST(ThreadPool, StealsWorkFromStalledThread) {
    constexpr int count = 100;
    ThreadPool pool(4);
    for (const int stalled_index : {0, 25, 60}) {
        std::atomic<int> done_count = 0;
        bool others_finished_first = false;
        pool.parallel_for(count, [&](int index, int /*thread*/) {
            const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
            while (index == stalled_index && done_count < count - 1 && std::chrono::steady_clock::now() < deadline)
                std::this_thread::yield();
            if (index == stalled_index) others_finished_first = done_count == count - 1;
            ++done_count;
        });
        EXPECT_TRUE(others_finished_first);
    }
}

TEST(ThreadPool, WakesSleepingWorkersAndPropagatesExceptions) {
    ThreadPool pool(2);
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    std::atomic<int> call_count = 0;
    const auto throw_after_barrier = [&](int /*index*/, int thread) {
        for (++call_count; call_count < 2;) std::this_thread::yield();
        if (thread == 1) throw_error("from the worker");
    };
    EXPECT_THROW(pool.parallel_for(2, throw_after_barrier), Error);
    pool.parallel_for(3, [&](int /*index*/, int /*thread*/) { ++call_count; });
    EXPECT_EQ(call_count, 5);
}

TEST(Arena, ReturnsZeroedAlignedMemoryOrThrows) {
    Arena arena;
    arena.allocate(1);
    const std::byte* const bytes = arena.allocate(100);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(bytes) % 64, 0);
    EXPECT_EQ(bytes[99], std::byte{0});
    EXPECT_THROW(arena.allocate(size_t{1} << 60), Error);
}

}  // namespace
}  // namespace runnel
