#include "chat/output_parser.h"

#include <optional>
#include <utility>

#include "base/text.h"
#include "chat/content_parser.h"
#include "chat/misplaced_calls.h"

namespace runnel {
namespace {

LeadingWhitespace select_leading_whitespace(const OutputParserOptions& options) {
    const bool shows_reasoning = options.reasoning_format != ReasoningFormat::Deepseek;
    if (options.continues_prefill && (!options.in_reasoning || shows_reasoning)) return LeadingWhitespace::Keep;
    if (options.is_verbatim) return LeadingWhitespace::Keep;
    return options.expects_json ? LeadingWhitespace::Strip : LeadingWhitespace::KeepIndentation;
}

}  // namespace

/// Scans for delimiters and routes the text between them to the reasoning or to the ContentParser.
class OutputParser::Impl {
public:
    Impl(const ChatFormat& format, OutputParserOptions options)
        : format_(format),
          options_(options),
          delimiter_texts_(get_delimiter_texts(format)),
          reasoning_(options.continues_prefill && options.in_reasoning ? LeadingWhitespace::Keep
                                                                       : LeadingWhitespace::Strip),
          content_(select_leading_whitespace(options), options.is_verbatim),
          content_parser_(std::in_place, format, options_, content_) {
        if (options_.continues_prefill) {
            phase_ = options_.in_reasoning ? Phase::Reasoning : Phase::Content;
        } else if (options_.in_reasoning) {
            handle_delimiter(Delimiter::ThinkStart);
        } else {
            prepare_content();
        }
    }

    OutputDelta feed(std::string_view bytes) {
        scan_bytes(bytes);
        return take_delta();
    }

    OutputDelta finish(bool turn_ended) {
        if (phase_ != Phase::Ended) {
            flush_pending(pending_.size());
            end_output(turn_ended);
        }
        return take_delta();
    }

private:
    enum class Phase { Start, Reasoning, Content, Ended };

    std::string_view get_text(Delimiter delimiter) const { return delimiter_texts_[static_cast<size_t>(delimiter)]; }

    void scan_bytes(std::string_view bytes) {
        for (const char byte : bytes) {
            if (phase_ == Phase::Ended) break;
            if (can_retract_ && (phase_ != Phase::Reasoning || deferred_whitespace_)) retractable_output_ += byte;
            pending_ += byte;
            const std::optional<Delimiter> delimiter = scanner_.push_byte(byte, delimiter_texts_);
            if (should_retract(delimiter)) {
                retract_content();
            } else if (delimiter) {
                pending_.clear();
                handle_delimiter(*delimiter);
            } else {
                flush_pending(pending_.size() - scanner_.size());
            }
        }
    }

    /// Other reasoning formats keep the reasoning tags in the content, and constrained output may quote them.
    bool detects_unmatched_think_end() const {
        return options_.after_reasoning && options_.reasoning_format == ReasoningFormat::Deepseek &&
               !options_.expects_json && !options_.is_verbatim;
    }

    bool is_unmatched_think_end() const {
        return detects_unmatched_think_end() && phase_ != Phase::Reasoning && content_parser_->is_in_ordinary_text() &&
               !(json_call_ && !trim(json_call_->get_text()).empty());
    }

    /// Returns whether `pending_` supersedes the output before an unmatched </think>.
    bool should_retract(std::optional<Delimiter> delimiter) const {
        if (!think_end_offset_ || !can_retract_) return false;
        if (delimiter) return delimiter == Delimiter::BlockStart;
        return pending_.size() > scanner_.size() && !grammar::is_space(pending_[0]);
    }

    /// Parses the output before an unmatched </think> again, as reasoning.
    void retract_content() {
        json_call_.reset();
        content_ = OutputBuffer(LeadingWhitespace::KeepIndentation);
        content_parser_.emplace(format_, options_, content_);
        phase_ = Phase::Reasoning;
        const std::string output = std::exchange(retractable_output_, {});
        const size_t offset = std::exchange(think_end_offset_, std::nullopt).value_or(0);
        pending_.clear();
        scanner_ = {};
        is_replaying_ = true;  // a tag before `offset` was inside code or a call, so it does not end the reasoning
        scan_bytes(output.substr(0, offset));
        flush_pending(pending_.size());
        scanner_ = {};
        is_replaying_ = false;
        handle_delimiter(Delimiter::ThinkEnd);
        scan_bytes(output.substr(offset));
    }

    void flush_pending(size_t size) {
        handle_text(std::string_view(pending_).substr(0, size));
        pending_.erase(0, size);
    }

    void prepare_content() {
        if (options_.tools.empty() || options_.expects_json || format_.get_delimiters().json_call_start.empty()) return;
        json_call_.emplace(format_, options_.tools);
    }

    void handle_text(std::string_view text) {
        for (const char byte : text) {
            if (deferred_whitespace_ && grammar::is_space(byte)) {
                *deferred_whitespace_ += byte;
                continue;
            }
            apply_deferred_think_end();
            if (phase_ == Phase::Reasoning) {
                if (reasoning_calls_ && reasoning_calls_->push_byte(byte)) continue;
                flush_misplaced_as_text();
                add_reasoning({&byte, 1});
            } else {
                if (!grammar::is_space(byte)) phase_ = Phase::Content;
                if (json_call_ && json_call_->push_byte(byte)) continue;
                flush_misplaced_as_text();
                content_parser_->push_byte(byte);
            }
        }
    }

    /// Emits the buffered candidates for misplaced calls as ordinary text.
    void flush_misplaced_as_text() {
        if (reasoning_calls_) add_reasoning(reasoning_calls_->get_text());
        const std::string_view content = json_call_ ? std::string_view(json_call_->get_text()) : "";
        for (const char byte : content) content_parser_->push_byte(byte);
        reasoning_calls_.reset();
        json_call_.reset();
    }

    void add_reasoning(std::string_view text) {
        copy_to_content(text);
        if (options_.reasoning_format == ReasoningFormat::None) return;
        for (const char byte : text) reasoning_.push_byte(byte);
    }

    void copy_to_content(std::string_view reasoning) {
        if (options_.reasoning_format == ReasoningFormat::Deepseek) return;
        for (const char byte : reasoning) content_.push_byte(byte);
    }

    void handle_delimiter(Delimiter delimiter) {
        if (delimiter == Delimiter::TurnEnd) return end_output(true);
        apply_deferred_think_end();
        if (delimiter == Delimiter::BlockStart || delimiter == Delimiter::BlockEnd) {
            return phase_ == Phase::Reasoning ? handle_reasoning_block(delimiter) : handle_content_block(delimiter);
        }
        if (delimiter == Delimiter::ThinkEnd && is_unmatched_think_end()) {
            if (!can_retract_) return;
            retractable_output_.resize(retractable_output_.size() - get_text(delimiter).size());
            if (!think_end_offset_) think_end_offset_ = retractable_output_.size();
            return;
        }
        const Phase expected_phase = delimiter == Delimiter::ThinkStart ? Phase::Start : Phase::Reasoning;
        if (phase_ != expected_phase || is_replaying_) return handle_text(get_text(delimiter));
        retractable_output_.clear();
        if (!reasoning_calls_) return apply_reasoning_delimiter(delimiter);
        deferred_whitespace_.emplace();
    }

    void apply_deferred_think_end() {
        if (!deferred_whitespace_) return;
        const std::string whitespace = *std::exchange(deferred_whitespace_, std::nullopt);
        apply_reasoning_delimiter(Delimiter::ThinkEnd);
        handle_text(whitespace);
    }

    void apply_reasoning_delimiter(Delimiter delimiter) {
        flush_misplaced_as_text();
        content_.drop_leading_spaces();
        copy_to_content(get_text(delimiter));
        phase_ = delimiter == Delimiter::ThinkStart ? Phase::Reasoning : Phase::Content;
        if (phase_ != Phase::Content) return;
        prepare_content();
        if (options_.is_verbatim && options_.reasoning_format == ReasoningFormat::Deepseek) {
            content_.restart(LeadingWhitespace::KeepIndentation);
        }
    }

    void handle_reasoning_block(Delimiter delimiter) {
        if (reasoning_calls_ && reasoning_calls_->push_delimiter(delimiter, get_text(delimiter))) return;
        flush_misplaced_as_text();
        if (delimiter == Delimiter::BlockStart && !options_.tools.empty()) {
            reasoning_calls_.emplace(format_, options_.tools);
        } else if (format_.has_literal_call_delimiters()) {
            add_reasoning(get_text(delimiter));
        }
    }

    void handle_content_block(Delimiter delimiter) {
        flush_misplaced_as_text();
        content_parser_->end_unclosed_value();
        const bool is_literal = options_.is_verbatim || content_parser_->is_literal_here(delimiter);
        if (is_literal) return handle_text(get_text(delimiter));
        phase_ = Phase::Content;
        delimiter == Delimiter::BlockStart ? content_parser_->start_block() : content_parser_->end_block();
    }

    void end_output(bool turn_ended) {
        std::vector<ToolCallDelta> misplaced;
        if (reasoning_calls_ && turn_ended) misplaced = reasoning_calls_->take_calls();
        if (json_call_) misplaced = json_call_->take_calls();
        if (!misplaced.empty()) reasoning_calls_.reset();
        apply_deferred_think_end();
        misplaced.empty() ? flush_misplaced_as_text() : content_parser_->add_calls(std::move(misplaced));
        if (turn_ended) content_parser_->end_unclosed_value();
        content_parser_->finish();
        phase_ = Phase::Ended;
    }

    OutputDelta take_delta() {
        OutputDelta delta{reasoning_.take_text(phase_ != Phase::Reasoning), content_.take_text(phase_ == Phase::Ended),
                          content_parser_->take_calls()};
        can_retract_ &= delta.content.empty() && delta.calls.empty();
        return delta;
    }

    const ChatFormat& format_;
    const OutputParserOptions options_;
    const DelimiterTexts delimiter_texts_;
    Phase phase_ = Phase::Start;
    DelimiterScanner scanner_;
    std::string pending_;  ///< a prefix of a delimiter
    OutputBuffer reasoning_;
    OutputBuffer content_;
    std::optional<ContentParser> content_parser_;  ///< always present
    std::optional<ReasoningCallParser> reasoning_calls_;
    std::optional<JsonCallParser> json_call_;
    /// Whitespace after a </think> that directly follows `reasoning_calls_`, which are calls if the turn ends here.
    std::optional<std::string> deferred_whitespace_;
    bool can_retract_ = detects_unmatched_think_end();  ///< no content or call has been returned yet
    bool is_replaying_ = false;
    std::string retractable_output_;          ///< output since the last reasoning delimiter
    std::optional<size_t> think_end_offset_;  ///< where an unmatched </think> was removed from `retractable_output_`
};

OutputDelta& OutputDelta::operator+=(const OutputDelta& later) {
    reasoning += later.reasoning;
    content += later.content;
    for (const ToolCallDelta& delta : later.calls) append_call(calls, delta);
    return *this;
}

OutputParser::OutputParser(const ChatFormat& format, OutputParserOptions options)
    : impl_(std::make_unique<Impl>(format, options)) {}
OutputParser::OutputParser(OutputParser&&) noexcept = default;
OutputParser& OutputParser::operator=(OutputParser&&) noexcept = default;
OutputParser::~OutputParser() = default;

OutputDelta OutputParser::feed(std::string_view bytes) {
    return impl_->feed(bytes);
}

OutputDelta OutputParser::finish(bool turn_ended) {
    return impl_->finish(turn_ended);
}

}  // namespace runnel
