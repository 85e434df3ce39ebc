#include "convert/output_file.h"

#include <format>
#include <fstream>

#include <gmock/gmock.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"

namespace runnel {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

class OutputFileTest : public testing::Test {
protected:
    void SetUp() override { std::filesystem::create_directory(directory); }
    void TearDown() override { std::filesystem::remove_all(directory); }

    std::filesystem::path directory = testing::TempDir() + std::format("runnel-output-{}", getpid());
    std::filesystem::path path = directory / "m.gguf";
};

TEST_F(OutputFileTest, ReserveThrowsWhenDiskSpaceIsInsufficient) {
    EXPECT_THAT([&] { OutputFile(path, false).reserve(uint64_t{1} << 62); },
                ThrowsMessage<Error>(HasSubstr("not enough disk space")));
    EXPECT_TRUE(std::filesystem::is_empty(directory));
}

TEST_F(OutputFileTest, CommitPreservesConcurrentlyCreatedFile) {
    {
        OutputFile file(path, false);
        std::ofstream(path) << "existing";
        EXPECT_THAT([&] { file.commit(); }, ThrowsMessage<Error>(HasSubstr("already exists")));
    }
    EXPECT_EQ(read_file(path, 100), "existing");
    std::filesystem::remove(path);
    EXPECT_TRUE(std::filesystem::is_empty(directory));
}

}  // namespace
}  // namespace runnel
