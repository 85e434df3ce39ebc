#include <utility>

#include "base/text.h"
#include "base/utf8.h"
#include "chat/call_literals.h"
#include "chat/tool_call_parser.h"
#include "grammar/parameter_types.h"
#include "grammar/schema_graph.h"
#include "grammar/tags.h"
#include "grammar/tool_names.h"

namespace runnel {
namespace {

namespace tags = grammar::tags;

bool remove_value_suffix(std::string_view& value, std::string_view suffix) {
    const bool found = value.ends_with(suffix);
    if (found) value.remove_suffix(suffix.size());
    return found;
}

/// Incrementally parses one call in the XML syntax of grammar/tags.h.
class XmlToolParser final : public ToolCallParser {
public:
    explicit XmlToolParser(std::span<const grammar::ToolSchema> tools) : tools_(tools) {}

    Status push_byte(char byte) override {
        ++source_bytes_;
        if (part_ == Part::Malformed) return Status::Malformed;
        const Part previous = std::exchange(part_, parse_byte(byte));
        if (part_ != Part::Done) return part_ == Part::Malformed ? Status::Malformed : Status::Incomplete;
        if (previous != Part::Done) end_call();
        return Status::Complete;
    }

    bool may_be_undelimited_call() const override { return name_.empty() || is_declared_; }
    bool is_in_raw_value() const override { return part_ == Part::Value; }

    bool end_unclosed_value() override {
        std::string_view value = trim_end(text_);
        if (part_ != Part::Value || !remove_value_suffix(value, tags::function_end)) return false;
        end_raw_value(value);
        part_ = Part::Done;
        end_call();
        return true;
    }

    std::optional<PartialCall> get_partial_call() override {
        if (name_.empty() || part_ == Part::Done || has_sole_wrapper()) return std::nullopt;
        if (part_ == Part::Value) flush_value();
        return PartialCall{name_, json_, source_bytes_};
    }

    std::vector<ToolCallDelta> take_calls() override { return std::exchange(calls_, {}); }

private:
    enum class Part { BeforeFunction, Name, BeforeParameter, Key, Value, Done, Malformed };
    enum class ValueType { Unknown, String, Json };

    /// Each parse function returns the part that the next byte belongs to.
    Part parse_byte(char byte) {
        if (part_ == Part::Value) return parse_value(byte);
        if (part_ == Part::Name || part_ == Part::Key) return parse_name(byte);
        if (text_.empty() && grammar::is_space(byte)) return part_;
        text_ += byte;
        if (part_ == Part::BeforeFunction) return parse_tag(tags::function_start, Part::Name);
        if (part_ == Part::Done) return Part::Malformed;
        return text_.starts_with("</") ? parse_tag(tags::function_end, Part::Done)
                                       : parse_tag(tags::parameter_start, Part::Key);
    }

    Part parse_tag(std::string_view tag, Part next_part) {
        if (text_ != tag) return tag.starts_with(text_) ? part_ : Part::Malformed;
        text_.clear();
        return next_part;
    }

    Part parse_name(char byte) {
        if (grammar::is_tag_name_byte(byte)) {
            text_ += byte;
            return part_;
        }
        if (byte != '>' || text_.empty()) return Part::Malformed;
        std::string name = utf8::sanitize(std::exchange(text_, {}));
        if (part_ == Part::Key) {
            arguments_.add_key(std::move(name));
            return Part::Value;
        }
        const grammar::ToolSchema* tool = grammar::resolve_tool(tools_, name);
        is_declared_ = tool != nullptr && tool->name == name;
        name_ = tool != nullptr ? tool->name : name;
        if (tool != nullptr) types_ = grammar::ParameterTypes(*tool);
        return Part::BeforeParameter;
    }

    Part parse_value(char byte) {
        if (byte == '\n') end_value_at_start_tag();
        text_ += byte;
        std::string_view value = text_;
        if (!remove_value_suffix(value, byte == '=' ? tags::parameter_start : tags::function_end)) return Part::Value;
        value = trim_end(value);
        if (!remove_value_suffix(value, tags::parameter_end)) return Part::Value;
        end_raw_value(value);
        return byte == '=' ? Part::Key : Part::Done;
    }

    /// Starts the next value if the current line is the start tag of an unused declared parameter.
    void end_value_at_start_tag() {
        const size_t line_start = text_.rfind('\n') + 1;
        if (line_start == 0) return;
        std::string key(grammar::parse_parameter_tag(std::string_view(text_).substr(line_start)));
        if (key.empty() || !types_.get_declared().contains(key) || arguments_.find_value(key)) return;
        end_raw_value(std::string_view(text_).substr(0, line_start));
        arguments_.add_key(std::move(key));
    }

    /// `value` is a prefix of `text_` that includes the newlines around the value.
    void end_raw_value(std::string_view value) {
        if (value_type_ == ValueType::Unknown && value.starts_with('\n')) value.remove_prefix(1);
        remove_value_suffix(value, "\n");
        const std::string text = utf8::sanitize(value);
        unwrapped_ = has_sole_wrapper() ? grammar::parse_typed_value(text, grammar::types::object).value_or("") : "";
        end_value(text);
        text_.clear();
    }

    bool has_sole_wrapper() const { return arguments_.size() == 1 && types_.is_wrapper(arguments_.get_last_key()); }

    void end_call() {
        arguments_.close_object();
        calls_.push_back({name_, unwrapped_.empty() ? json_ : unwrapped_});
    }

    /// Returns whether `text` is a prefix of a sequence that ends a parameter value.
    bool is_terminator_prefix(std::string_view text) const {
        if (text.starts_with('\n')) {
            text.remove_prefix(1);
            if (may_become_declared_tag(text)) return true;
        }
        if (text.starts_with(tags::function_end)) return trim_end(text) == tags::function_end;
        if (tags::function_end.starts_with(text)) return true;
        if (!text.starts_with(tags::parameter_end)) return tags::parameter_end.starts_with(text);
        text = trim(text.substr(tags::parameter_end.size()));
        return tags::parameter_start.starts_with(text) || tags::function_end.starts_with(text);
    }

    bool may_become_declared_tag(std::string_view line) const {
        if (!line.starts_with(tags::parameter_start)) return tags::parameter_start.starts_with(line);
        if (line.ends_with('>')) return types_.get_declared().contains(grammar::parse_parameter_tag(line));
        const std::string_view key_prefix = line.substr(tags::parameter_start.size());
        const auto candidate = types_.get_declared().lower_bound(key_prefix);
        return candidate != types_.get_declared().end() && candidate->first.starts_with(key_prefix);
    }

    void end_value(const std::string& rest) {
        const unsigned types = value_type_ == ValueType::Unknown ? types_.get_types(arguments_.get_last_key()) : 0;
        if (value_type_ == ValueType::Json) {
            json_ += trim_end(rest);
        } else if (const auto typed = grammar::parse_typed_value(rest, types)) {
            json_ += *typed;
        } else {
            json_.append(value_type_ == ValueType::String ? "" : "\"").append(call_literals::escape(rest)).append("\"");
        }
        value_type_ = ValueType::Unknown;
    }

    /// Once the value's type is known, moves the text that cannot belong to its terminator to `json_`.
    void flush_value() {
        if (value_type_ == ValueType::Unknown && !infer_type()) return;
        const bool is_json = value_type_ == ValueType::Json;
        const std::string_view stable = is_json ? trim_end(get_stable_text()) : get_stable_text();
        json_ += is_json ? utf8::sanitize(stable) : call_literals::escape(utf8::sanitize(stable));
        text_.erase(0, stable.size());
    }

    bool infer_type() {
        const std::string_view key = arguments_.get_last_key();
        const size_t first = text_.find_first_not_of(trimmed_whitespace);
        if (first == std::string::npos) return false;
        if (!types_.may_be_string(key) && (text_[first] == '[' || text_[first] == '{')) {
            value_type_ = ValueType::Json;
            text_.erase(0, first);
        } else if (is_certainly_string(types_.get_types(key))) {
            value_type_ = ValueType::String;
            json_ += '"';
            text_.erase(0, text_.starts_with('\n') ? 1 : 0);
        }
        return value_type_ != ValueType::Unknown;
    }

    bool is_certainly_string(unsigned types) const {
        if (grammar::may_be_typed_prefix(text_, types)) return false;
        const std::string_view stable = get_stable_text();
        return !stable.empty() && !grammar::may_be_typed_prefix(stable, types);
    }

    std::string_view get_stable_text() const {
        const std::string_view text = text_;
        size_t size = 0;
        while (!is_terminator_prefix(text.substr(size))) ++size;
        return text.substr(0, size == text.size() ? utf8::get_complete_size(text) : size);
    }

    std::span<const grammar::ToolSchema> tools_;
    Part part_ = Part::BeforeFunction;
    std::string text_;  ///< input of the current part that is not yet in `json_`
    size_t source_bytes_ = 0;
    std::string name_;
    bool is_declared_ = false;  ///< the name matches a tool exactly, not as an alias
    std::string unwrapped_;     ///< the JSON object in a sole wrapper parameter, or empty
    grammar::ParameterTypes types_;
    std::string json_;
    call_literals::JsonObjectWriter arguments_{json_};
    ValueType value_type_ = ValueType::Unknown;  ///< Unknown until part of the current value is in `json_`
    std::vector<ToolCallDelta> calls_;
};

}  // namespace

std::unique_ptr<ToolCallParser> make_xml_tool_parser(std::span<const grammar::ToolSchema> tools) {
    return std::make_unique<XmlToolParser>(tools);
}

}  // namespace runnel
