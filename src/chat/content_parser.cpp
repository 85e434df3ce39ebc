#include "chat/content_parser.h"

#include "base/text.h"

namespace runnel {
void ContentParser::push_byte(char byte) {
    // A failed candidate is rescanned as text and may contain further candidates. Once the backtracking budget is
    // exhausted, which takes adversarial nesting, failed candidates are not searched.
    constexpr int64_t backtrack_bytes_per_byte = 16;
    if (block_) return push_to_block(byte);
    buffer_ += byte;
    backtrack_budget_ += backtrack_bytes_per_byte;
    scan_text();
}

bool ContentParser::is_in_ordinary_text() const {
    if (block_ && block_->parser) return block_->is_complete;
    return (!candidate_ || candidate_->end) && !markdown_.is_code('<');
}

void ContentParser::end_unclosed_value() {
    if (block_ && block_->parser) block_->is_complete |= block_->parser->end_unclosed_value();
    if (candidate_ && candidate_->parser->end_unclosed_value()) candidate_->end = cursor_;
}

bool ContentParser::is_literal_here(Delimiter delimiter) const {
    if (block_) return block_->parser && block_->parser->is_in_raw_value();
    if (candidate_ && (candidate_->end || candidate_->parser->is_in_raw_value())) return !candidate_->end;
    return delimiter == Delimiter::BlockEnd && format_.has_literal_call_delimiters();
}

void ContentParser::start_block() {
    if (block_) has_xml_calls() ? end_block() : abandon_block();
    resolve_all_candidates(false);
    after_block_ = false;
    block_ = Block{.parser = options_.tools.empty() ? nullptr : format_.make_tool_parser(options_.tools),
                   .may_stream = options_.streams_calls && !(options_.single_call && has_call_)};
}

void ContentParser::end_block() {
    if (block_) {
        const bool is_complete = block_->parser && block_->is_complete;
        after_block_ = is_complete && !has_xml_calls();
        is_complete ? flush_block_calls() : abandon_block();
        block_.reset();
    } else if (candidate_ && candidate_->end && (after_block_ || has_xml_calls())) {
        // An unmatched end delimiter follows an XML call or a repetition of the previous block.
        if (has_xml_calls()) add_calls(candidate_->parser->take_calls());
        candidate_.reset();
        cursor_ = buffer_.size();
        scan_text();
    }
}

void ContentParser::finish() {
    if (block_ && block_->parser && block_->parser->is_in_raw_value()) drop_trailing_delimiter();
    if (block_) end_block();
    resolve_all_candidates(true);
}

void ContentParser::add_calls(std::vector<ToolCallDelta> calls) {
    for (ToolCallDelta& call : calls) {
        if (!options_.single_call || !has_call_ || call.is_continuation) append_call(calls_, std::move(call));
        has_call_ = true;
    }
    markdown_.push_byte('.');  // the line is no longer blank
}

void ContentParser::emit_text(char byte) {
    content_.push_byte(byte);
    markdown_.push_byte(byte);
    after_block_ &= grammar::is_space(byte);
}

void ContentParser::push_to_block(char byte) {
    if (!block_->parser) return emit_text(byte);
    block_->text += byte;
    const ToolCallParser::Status status = block_->parser->push_byte(byte);
    block_->is_complete = status == ToolCallParser::Status::Complete;
    if (status == ToolCallParser::Status::Malformed) return abandon_block();
    if (block_->may_stream) stream_block();
}

void ContentParser::stream_block() {
    constexpr size_t max_buffered_call_bytes = 100;  // such calls are not streamed, and become content if truncated
    const std::optional<PartialCall> partial = block_->parser->get_partial_call();
    const bool is_long = partial && partial->source_bytes > max_buffered_call_bytes && !partial->arguments.empty();
    block_->is_streamed |= is_long;
    if (block_->is_streamed) flush_block_calls();
    if (!is_long || partial->arguments.size() <= block_->sent_bytes) return;
    const size_t sent_bytes = std::exchange(block_->sent_bytes, partial->arguments.size());
    add_calls({{.name = std::string(partial->name),
                .arguments = std::string(partial->arguments.substr(sent_bytes)),
                .is_continuation = sent_bytes > 0,
                .is_unfinished = true}});
}

void ContentParser::flush_block_calls() {
    std::vector<ToolCallDelta> calls = block_->parser->take_calls();
    if (!calls.empty() && block_->sent_bytes > 0) {
        calls[0].arguments.erase(0, std::exchange(block_->sent_bytes, 0));
        calls[0].is_continuation = true;
    }
    add_calls(std::move(calls));
}

/// If the output ends inside a raw value, a trailing end delimiter belongs to the block and not to the value.
void ContentParser::drop_trailing_delimiter() {
    const std::string_view delimiter = format_.get_delimiters().calls_end;
    std::string& text = block_->text;
    const std::string_view trimmed = trim_end(text);
    if (trimmed.ends_with(delimiter)) text.erase(trimmed.size() - delimiter.size(), delimiter.size());
}

/// Emits the block's text as content, unless it was streamed. The rest of the block becomes content too.
void ContentParser::abandon_block() {
    if (block_->is_streamed) block_->text.clear();
    for (const char byte : block_->text) emit_text(byte);
    block_ = Block{};
}

void ContentParser::scan_text() {
    while (cursor_ < buffer_.size()) {
        const char byte = buffer_[cursor_];
        if (!candidate_ && cursor_ >= search_start_ && may_start_candidate(byte)) {
            candidate_ = Candidate{format_.make_tool_parser(options_.tools), cursor_};
        }
        ++cursor_;
        candidate_ ? push_to_candidate(byte) : emit_text(byte);
    }
    if (candidate_) return;
    buffer_.clear();
    cursor_ = search_start_ = 0;
}

bool ContentParser::may_start_candidate(char byte) const {
    if (has_xml_calls() && !markdown_.is_at_line_start()) return false;
    return format_.can_start_undelimited_calls(byte) && !options_.tools.empty() &&
           (after_block_ || !markdown_.is_code(byte));
}

void ContentParser::push_to_candidate(char byte) {
    if (candidate_->end) {
        const bool needs_lookahead = after_block_ || has_xml_calls() || !markdown_.is_at_line_start();
        if (!needs_lookahead || !grammar::is_space(byte)) resolve_candidate(false);
        return;
    }
    const ToolCallParser::Status status = candidate_->parser->push_byte(byte);
    if (status == ToolCallParser::Status::Malformed) return resolve_candidate(false);
    if (!after_block_ && !candidate_->parser->may_be_undelimited_call()) return resolve_candidate(false);
    if (status == ToolCallParser::Status::Complete) candidate_->end = cursor_;
}

/// Accepts the candidate as tool calls or emits its first byte as text, and rewinds the cursor to the unparsed input.
void ContentParser::resolve_candidate(bool at_output_end) {
    const Candidate candidate = *std::exchange(candidate_, std::nullopt);
    const char first = buffer_[candidate.begin];
    const bool is_link = candidate.end && !has_xml_calls() && buffer_[*candidate.end] == '(';
    if (candidate.end && !is_link && candidate.parser->may_be_undelimited_call() && !markdown_.is_code(first) &&
        (at_output_end || markdown_.is_at_line_start())) {
        add_calls(candidate.parser->take_calls());
        after_block_ = false;
        cursor_ = *candidate.end;
        return;
    }
    backtrack_budget_ -= static_cast<int64_t>(cursor_ - candidate.begin);
    if (backtrack_budget_ < 0) search_start_ = cursor_ - 1;
    emit_text(first);
    cursor_ = candidate.begin + 1;
}

void ContentParser::resolve_all_candidates(bool at_output_end) {
    while (candidate_) {
        resolve_candidate(at_output_end);
        scan_text();
    }
}

}  // namespace runnel
