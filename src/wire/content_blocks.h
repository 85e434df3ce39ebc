#pragma once

#include <span>

#include "chat/output_parser.h"

namespace runnel {

struct ContentBlock {
    enum class Kind { Reasoning, Text, ToolCall };
    Kind kind;
    std::string tool_name;
    std::string text;  ///< the arguments, for a tool call
    bool is_incomplete = false;
};

/// Splits output into blocks, for formats that stream one block at a time. The on_block hooks refer to the last block.
class ContentBlockBuilder {
public:
    virtual ~ContentBlockBuilder() = default;

protected:
    void consume_delta(const OutputDelta& delta);
    void close_block();  ///< does nothing if no block is open
    std::span<const ContentBlock> get_blocks() const { return blocks_; }

    virtual void on_block_start() = 0;
    virtual void on_block_delta(std::string_view fragment) = 0;
    virtual void on_block_end() = 0;

private:
    void open_block(ContentBlock::Kind kind, const std::string& tool_name = {});
    void append_to_block(std::string_view fragment);
    void append_text(ContentBlock::Kind kind, std::string_view text);
    void append_tool_call(const ToolCallDelta& fragment);

    std::vector<ContentBlock> blocks_;
    bool is_open_ = false;
};

}  // namespace runnel
