#include "wire/content_blocks.h"

#include <utility>

#include "base/request_memory.h"

namespace runnel {

void ContentBlockBuilder::consume_delta(const OutputDelta& delta) {
    const bool continues_call = !delta.calls.empty() && delta.calls[0].is_continuation;
    if (continues_call) append_tool_call(delta.calls[0]);
    append_text(ContentBlock::Kind::Reasoning, delta.reasoning);
    append_text(ContentBlock::Kind::Text, delta.content);
    for (const ToolCallDelta& call : std::span(delta.calls).subspan(continues_call ? 1 : 0)) append_tool_call(call);
}

void ContentBlockBuilder::close_block() {
    if (std::exchange(is_open_, false)) on_block_end();
}

void ContentBlockBuilder::open_block(ContentBlock::Kind kind, const std::string& tool_name) {
    close_block();
    blocks_.push_back({kind, tool_name});
    is_open_ = true;
    on_block_start();
}

void ContentBlockBuilder::append_to_block(std::string_view fragment) {
    if (fragment.empty()) return;
    append_charged(blocks_.back().text, fragment);
    on_block_delta(fragment);
}

void ContentBlockBuilder::append_text(ContentBlock::Kind kind, std::string_view text) {
    if (!text.empty() && (!is_open_ || blocks_.back().kind != kind)) open_block(kind);
    append_to_block(text);
}

void ContentBlockBuilder::append_tool_call(const ToolCallDelta& fragment) {
    if (!fragment.is_continuation) open_block(ContentBlock::Kind::ToolCall, fragment.name);
    blocks_.back().is_incomplete = fragment.is_unfinished;
    append_to_block(fragment.arguments);
    if (!fragment.is_unfinished) close_block();
}

}  // namespace runnel
