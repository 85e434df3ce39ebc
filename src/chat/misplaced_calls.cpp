#include "chat/misplaced_calls.h"

#include <algorithm>
#include <utility>

#include "grammar/lexical.h"

namespace runnel {

ReasoningCallParser::ReasoningCallParser(const ChatFormat& format, std::span<const grammar::ToolSchema> tools)
    : format_(format), tools_(tools) {
    push_delimiter(Delimiter::BlockStart, format.get_delimiters().calls_start);
}

bool ReasoningCallParser::push_byte(char byte) {
    if (parser_) {
        const ToolCallParser::Status status = parser_->push_byte(byte);
        if (status == ToolCallParser::Status::Malformed) return false;
        is_complete_ = status == ToolCallParser::Status::Complete;
    } else if (!grammar::is_space(byte)) {
        return false;
    }
    text_ += byte;
    return true;
}

bool ReasoningCallParser::push_delimiter(Delimiter delimiter, std::string_view text) {
    if (parser_) is_complete_ |= parser_->end_unclosed_value();
    const auto push = [this](char byte) { return push_byte(byte); };
    if (parser_ && parser_->is_in_raw_value()) return std::ranges::all_of(text, push);
    const bool ends_block = delimiter == Delimiter::BlockEnd || (parser_ && format_.has_literal_call_delimiters());
    if (ends_block ? !end_block() : parser_ != nullptr) return false;
    if (delimiter == Delimiter::BlockStart) parser_ = format_.make_tool_parser(tools_);
    if (format_.has_literal_call_delimiters()) text_ += text;
    return true;
}

bool ReasoningCallParser::end_block() {
    if (!std::exchange(is_complete_, false)) return false;
    for (ToolCallDelta& call : std::exchange(parser_, nullptr)->take_calls()) calls_.push_back(std::move(call));
    return true;
}

std::vector<ToolCallDelta> ReasoningCallParser::take_calls() {
    if (parser_) is_complete_ |= parser_->end_unclosed_value();
    if (parser_ && !end_block()) return {};
    return std::move(calls_);
}

JsonCallParser::JsonCallParser(const ChatFormat& format, std::span<const grammar::ToolSchema> tools)
    : delimiters_(format.get_delimiters()), parser_(format.make_tool_parser(tools)) {}

bool JsonCallParser::push_byte(char byte) {
    if (!parse_byte(byte)) return false;
    text_ += byte;
    return true;
}

bool JsonCallParser::parse_byte(char byte) {
    if (part_ != Part::Call) {
        const std::string_view tag = part_ == Part::Before ? delimiters_.json_call_start : delimiters_.json_call_end;
        const bool in_tag = !tag_.empty() && tag_ != tag;
        if (!in_tag && grammar::is_space(byte)) return true;
        if (in_tag || byte != '{' || part_ == Part::After) {
            tag_ += byte;
            return tag.starts_with(tag_) && (part_ == Part::Before || is_tagged_);
        }
        is_tagged_ = !std::exchange(tag_, {}).empty();
        part_ = Part::Call;
    }
    const ToolCallParser::Status status = parser_->push_byte(byte);
    if (status == ToolCallParser::Status::Complete) part_ = Part::After;
    return status != ToolCallParser::Status::Malformed && parser_->may_be_json_call();
}

std::vector<ToolCallDelta> JsonCallParser::take_calls() {
    const bool is_complete = part_ == Part::After && (tag_.empty() || tag_ == delimiters_.json_call_end);
    return is_complete ? parser_->take_calls() : std::vector<ToolCallDelta>();
}

}  // namespace runnel
