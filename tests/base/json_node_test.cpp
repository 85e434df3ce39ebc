#include "base/json_node.h"

#include <format>

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace runnel {
namespace {

auto throws_message(const std::string& message) {
    return testing::ThrowsMessage<Error>(testing::StrEq(message));
}

TEST(JsonNode, TreatsNullAsMissingAndIntegralFloatAsInteger) {
    const Json json = Json::parse(R"({"none": null, "five": 5.0})");
    const JsonNode request(&json, "");
    EXPECT_EQ(request["none"]["deeper"].value_or<std::string>("fallback"), "fallback");
    EXPECT_TRUE(request["none"].get_items().empty());
    EXPECT_EQ(select_present({request["none"], request["missing"], request["five"]}).get_integer(0), 5);
}

TEST(JsonNode, RequestErrorIncludesFieldPath) {
    const Json json = Json::parse(R"({"a": [1, {"b": 2.5}]})");
    const JsonNode item = JsonNode(&json, "")["a"].get_items().at(1);
    EXPECT_THAT([&] { item["b"].get_integer(0, 9); }, throws_message("a[1].b must be an integer from 0 to 9, not 2.5"));
    EXPECT_THAT([&] { item["b"]["c"]; }, throws_message("a[1].b must be an object, not 2.5"));
    EXPECT_FALSE(item["b"].find("c"));
}

TEST(JsonNode, FileNodeOutlivesRootAndErrorIncludesFileName) {
    const JsonNode size = JsonNode::parse(R"({"text": {"size": "big"}})", "config.json")["text"]["size"];
    EXPECT_THAT([&] { size.as<int64_t>(); },
                throws_message(R"(config.json: text.size is "big", but it must be an integer)"));
}

TEST(JsonNode, StreamHandlerConsumesOnlyMatchingContainer) {
    std::string received;
    const auto record_element = [&received](std::string_view key, const JsonNode& value) {
        received += std::format("{}={} ", key, dump_json(*value.get_json()));
    };
    const JsonNode root =
        JsonNode::parse(R"({"vocab": [0], "model": {"vocab": {"a": 1, "b": {"c": 2}}, "merges": [[3]]}})", "file",
                        {{"model.vocab", record_element}, {"model.merges", record_element}});
    EXPECT_EQ(received, R"(a=1 b={"c":2} =[3] )");
    EXPECT_EQ(dump_json(*root.get_json()), R"({"vocab":[0],"model":{"vocab":{},"merges":[]}})");
}

}  // namespace
}  // namespace runnel
