#include <gtest/gtest.h>

#include "chat/chat_template.h"

namespace runnel {
namespace {

TEST(History, UsesTransformersMessageFormatWhenRawJsonIsAbsent) {
    const ChatTemplate chat_template(R"({%- for message in messages %}{{ message | tojson }}
{% endfor %})",
                                     "", "");
    const Conversation conversation{
        .messages = {{.text = "Time?"},
                     {.role = Role::Assistant, .calls = {{"1", "now", R"({"zone": "UTC"})"}, {"2", "date", ""}}},
                     {.role = Role::Tool, .text = "May", .call_id = "2"},
                     {.role = Role::Tool, .text = "noon", .call_id = "1"}}};
    EXPECT_EQ(chat_template.render(conversation).text,
              R"({"role": "user", "content": "Time?"}
{"role": "assistant", "content": "", "tool_calls": [)"
              R"({"id": "1", "type": "function", "function": {"name": "now", "arguments": {"zone": "UTC"}}}, )"
              R"({"id": "2", "type": "function", "function": {"name": "date", "arguments": {}}}]}
{"role": "tool", "content": "<|tool_response_start|>noon<|tool_response_end|>", "tool_call_id": "1"}
{"role": "tool", "content": "<|tool_response_start|>May<|tool_response_end|>", "tool_call_id": "2"}
)");
}

}  // namespace
}  // namespace runnel
