#include "formats/tensor.h"

#include <numeric>

#include <gmock/gmock.h>

#include "base/error.h"
#include "formats/metadata.h"

namespace runnel {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// Returns an F32 tensor with the values `start`, `start` + 1, and so on.
Tensor make_iota_tensor(std::vector<int64_t> shape, float start = 0) {
    std::vector<float> values(std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies()));
    std::iota(values.begin(), values.end(), start);
    return make_memory_tensor("t", BlockType::F32, std::move(shape), std::as_bytes(std::span(values)));
}

TEST(Tensor, PermutesEachHeadForRope) {
    EXPECT_THAT(permute_for_rope(make_iota_tensor({8}), 8, RopeLayout::Neox).to_floats(),
                ElementsAre(0, 2, 4, 6, 1, 3, 5, 7));
    EXPECT_THAT(permute_for_rope(make_iota_tensor({8}), 8, RopeLayout::Interleaved).to_floats(),
                ElementsAre(0, 4, 1, 5, 2, 6, 3, 7));
    const Tensor across_two_heads = slice_rows(permute_for_rope(make_iota_tensor({2, 12}), 6, RopeLayout::Neox), 4, 4);
    EXPECT_THAT(across_two_heads.to_floats(), ElementsAre(6, 7, 10, 11, 12, 13, 16, 17));
    EXPECT_THROW(permute_for_rope(make_iota_tensor({2, 12}), 8, RopeLayout::Neox), Error);
}

TEST(Tensor, ReadsRowSliceAfterReshape) {
    EXPECT_THAT(slice_rows(reshape(make_iota_tensor({6, 2}), {4, 3}), 1, 1).to_floats(), ElementsAre(4, 5, 6, 7));
}

TEST(Tensor, ReadsAcrossStackedMatrices) {
    const Tensor stack =
        stack_matrices({make_iota_tensor({1, 2}), make_iota_tensor({1, 2}, 10), make_iota_tensor({1, 2}, 20)});
    EXPECT_THAT(stack.shape, ElementsAre(1, 2, 3));
    EXPECT_THAT(slice_rows(stack, 1, 4).to_floats(), ElementsAre(1, 10, 11, 20));
    EXPECT_THROW(stack_matrices({make_iota_tensor({1, 2}), make_iota_tensor({2, 1})}), Error);
}

TEST(Tensor, ChunkedConversionMatchesSingleRowConversion) {
    const Tensor converted = convert_type(make_iota_tensor({96, 1000}), BlockType::Q8_0);
    const std::vector<float> all_values = converted.to_floats();
    for (const int64_t row : {0, 340, 341, 999}) {
        EXPECT_THAT(slice_rows(converted, row, 1).to_floats(), testing::ElementsAreArray(&all_values[96 * row], 96));
    }
    EXPECT_THAT([] { convert_type(make_iota_tensor({96, 1}), BlockType::Q4_K); },
                ThrowsMessage<Error>(HasSubstr("multiple of 256")));
}

TEST(Metadata, ConvertsValuesToCompatibleTypes) {
    Metadata metadata;
    metadata.set("count", int32_t{-3});
    metadata.set("words", std::vector<std::string>{"a", "", "bc"});
    EXPECT_EQ(metadata.get<int64_t>("count"), -3);
    EXPECT_EQ(metadata.get<double>("count"), -3.0);
    EXPECT_THAT(metadata.get<std::vector<std::string_view>>("words"), ElementsAre("a", "", "bc"));
    metadata.set("count", true);
    EXPECT_TRUE(metadata.get<bool>("count"));
    metadata.erase("count");
    EXPECT_EQ(metadata.find<bool>("count"), std::nullopt);
}

TEST(Metadata, ErrorNamesKeyWhenValueIsMissingOrMistyped) {
    Metadata metadata;
    metadata.set("heads", 1.5F);
    EXPECT_THAT([&] { metadata.get<int64_t>("heads"); },
                ThrowsMessage<Error>(HasSubstr("heads must be an integer, but it is 1.5")));
    EXPECT_THAT([&] { metadata.get<std::vector<double>>("heads"); },
                ThrowsMessage<Error>(HasSubstr("heads must be an array")));
    EXPECT_THAT([&] { metadata.get<bool>("causal"); }, ThrowsMessage<Error>(HasSubstr("causal is missing")));
}

}  // namespace
}  // namespace runnel
