#include <algorithm>
#include <optional>
#include <utility>

#include "base/utf8.h"
#include "chat/call_literals.h"
#include "chat/name_lexer.h"
#include "chat/tool_call_parser.h"
#include "grammar/lexical.h"
#include "grammar/tool_names.h"

namespace runnel {
namespace {

/// Incrementally parses a Pythonic list of calls, or JSON calls, and converts the arguments to JSON.
class PythonicToolParser final : public ToolCallParser {
public:
    explicit PythonicToolParser(std::span<const grammar::ToolSchema> tools) : tools_(tools) {}

    Status push_byte(char byte) override {
        ++source_bytes_;
        if (status_ != Status::Malformed && !parse_byte(byte)) status_ = Status::Malformed;
        return status_;
    }

    bool may_be_undelimited_call() const override {
        return !in_json_ && all_declared_ && (status_ != Status::Complete || has_call_);
    }

    bool may_be_json_call() const override { return all_declared_ && may_be_json_call_; }

    std::optional<PartialCall> get_partial_call() override {
        const auto call = std::ranges::find_if(stack_, [](const Frame& frame) { return frame.object.has_value(); });
        if (call == stack_.end() || name_.empty()) return std::nullopt;
        if (lexeme_ == Lexeme::String && stack_.back().expect == Expect::Value) flush_string();
        const std::optional<std::string_view> arguments = in_json_ ? call->object->find_value("arguments") : json_;
        return PartialCall{name_, arguments.value_or(""), source_bytes_};
    }

    std::vector<ToolCallDelta> take_calls() override { return std::exchange(calls_, {}); }

private:
    static constexpr size_t max_depth = grammar::Matcher::max_depth;

    enum class Bracket { Calls, Arguments, JsonCall, List, Tuple, Dict };
    enum class Expect { Item, Assignment, Value, Separator };
    enum class Lexeme { None, Name, Word, String };

    struct Frame {
        Bracket bracket;
        size_t start = 0;  ///< offset in `json_`
        Expect expect = Expect::Item;
        size_t item_count = 0;                                  ///< List and Tuple only
        std::optional<call_literals::JsonObjectWriter> object;  ///< Arguments, JsonCall and Dict only
        std::optional<NameLexer> name_lexer;                    ///< Calls and Arguments only
    };

    static char get_closing_bracket(Bracket bracket) {
        if (bracket == Bracket::Calls || bracket == Bracket::List) return ']';
        return bracket == Bracket::Arguments || bracket == Bracket::Tuple ? ')' : '}';
    }

    // Unless noted otherwise, the bool functions below return false if the input is malformed.

    bool parse_byte(char byte) {
        if (lexeme_ == Lexeme::Name) return extend_name(byte);
        if (lexeme_ == Lexeme::String) {
            if (extend_string(byte)) return true;
            end_string();
        } else if (lexeme_ == Lexeme::Word) {
            if (grammar::is_name_byte(byte) || byte == '+') {
                text_ += byte;
                return true;
            }
            if (!end_word()) return false;
        }
        if (grammar::is_space(byte)) return true;
        if (status_ == Status::Complete) return false;
        if (stack_.empty()) return byte == '[' ? open_bracket(Bracket::Calls) : open_json_call(byte);

        Frame& frame = stack_.back();
        switch (frame.expect) {
            case Expect::Item:
                return byte == get_closing_bracket(frame.bracket) ? close_bracket() : start_item(frame.bracket, byte);
            case Expect::Assignment:
                frame.expect = Expect::Value;
                if (frame.bracket == Bracket::Calls) return byte == '(' && open_bracket(Bracket::Arguments);
                return byte == (frame.bracket == Bracket::Arguments ? '=' : ':');
            case Expect::Value:
                return start_value(byte);
            case Expect::Separator:
                if (byte != ',') return byte == get_closing_bracket(frame.bracket) && close_bracket();
                frame.expect = Expect::Item;
                return true;
        }
        return false;
    }

    bool open_bracket(Bracket bracket) {
        Frame& frame = stack_.emplace_back(Frame{bracket, json_.size()});
        if (bracket == Bracket::Calls) {
            may_be_json_call_ = false;
            frame.name_lexer = NameLexer::from_tools(tools_);
        } else if (bracket == Bracket::List || bracket == Bracket::Tuple) {
            json_ += '[';
        } else {
            frame.object.emplace(json_);
            if (bracket == Bracket::Arguments) frame.name_lexer = NameLexer::from_parameters(tool_);
        }
        return stack_.size() <= max_depth;
    }

    bool open_json_call(char byte) {
        in_json_ = true;
        source_bytes_ = 1;
        return byte == '{' && open_bracket(Bracket::JsonCall);
    }

    bool start_item(Bracket bracket, char byte) {
        if (bracket == Bracket::List || bracket == Bracket::Tuple) {
            if (stack_.back().item_count++ > 0) json_ += ',';
            return start_value(byte);
        }
        if (bracket == Bracket::Dict || bracket == Bracket::JsonCall) return start_string(byte);
        if (bracket == Bracket::Calls && (in_json_ || (byte == '{' && !has_call_))) return open_json_call(byte);
        if (bracket == Bracket::Calls) source_bytes_ = 1;
        lexeme_ = Lexeme::Name;
        return extend_name(byte);
    }

    bool extend_name(char byte) {
        std::optional<NameLexer::Result> result = stack_.back().name_lexer->push_byte(byte);
        if (!result) return true;
        if (result->name.empty() || !utf8::is_valid(result->name)) return false;
        lexeme_ = Lexeme::None;
        add_key(std::move(result->name));
        return std::ranges::all_of(result->lookahead, [this](char next_byte) { return parse_byte(next_byte); });
    }

    bool start_value(char byte) {
        stack_.back().expect = Expect::Value;
        if (byte == '[') return open_bracket(Bracket::List);
        if (byte == '(') return open_bracket(Bracket::Tuple);
        if (byte == '{') return open_bracket(Bracket::Dict);
        if (!grammar::is_name_byte(byte) && byte != '+') {
            json_ += '"';
            return start_string(byte);
        }
        lexeme_ = Lexeme::Word;
        text_ = byte;
        return true;
    }

    bool start_string(char byte) {
        lexeme_ = Lexeme::String;
        text_.clear();
        string_ = {.quote = byte};
        return byte == '"' || byte == '\'';
    }

    /// Returns false if the string ended before `byte`.
    bool extend_string(char byte) {
        if (string_.end && grammar::can_follow_string(byte)) return false;
        if (!grammar::is_space(byte)) string_.end.reset();
        text_ += byte;
        string_.quote_run_length = byte == string_.quote && !string_.escaped ? string_.quote_run_length + 1 : 0;
        string_.escaped = byte == '\\' && !string_.escaped;
        if (string_.quote_count == 1 && string_.quote_run_length == 2 && text_.size() == 2) {
            text_.clear();
            string_ = {.quote = byte, .quote_count = 3};
        } else if (string_.quote_run_length >= string_.quote_count) {
            string_.end = text_.size() - string_.quote_count;
        }
        return true;
    }

    /// Returns the text that is certainly inside the string and not yet in `json_`.
    std::string_view get_unwritten_text() const {
        const size_t end = string_.end.value_or(text_.size() - string_.quote_run_length);
        return std::string_view(text_).substr(0, end).substr(string_.flushed_bytes);
    }

    void flush_string() {
        std::string_view rest = get_unwritten_text();
        json_ += call_literals::escape(call_literals::unescape_prefix(rest, in_json_));
        string_.flushed_bytes = rest.data() - text_.data();
    }

    void end_string() {
        lexeme_ = Lexeme::None;
        std::string text = call_literals::unescape(get_unwritten_text(), in_json_);
        if (stack_.back().expect == Expect::Item) return add_key(std::move(text));
        json_.append(call_literals::escape(text)).append("\"");
        end_value();
    }

    bool end_word() {
        lexeme_ = Lexeme::None;
        const std::optional<std::string> json = call_literals::word_to_json(text_);
        json_ += json.value_or("");
        end_value();
        return json.has_value();
    }

    void set_name(std::string name) {
        name_ = std::move(name);
        tool_ = grammar::resolve_tool(tools_, name_);
        all_declared_ &= tool_ != nullptr && tool_->name == name_;
        if (tool_ != nullptr) name_ = tool_->name;
    }

    void add_key(std::string key) {
        Frame& frame = stack_.back();
        frame.expect = Expect::Assignment;
        if (frame.bracket == Bracket::JsonCall) may_be_json_call_ &= key == "name" || key == "arguments";
        frame.object ? frame.object->add_key(std::move(key)) : set_name(std::move(key));
    }

    void end_value() {
        Frame& frame = stack_.back();
        frame.expect = Expect::Separator;
        if (frame.bracket == Bracket::JsonCall && frame.object->get_last_key() == "name") {
            set_name(decode_json_string(*frame.object->find_value("name")).value_or(""));
        }
    }

    bool close_bracket() {
        Frame frame = std::move(stack_.back());
        stack_.pop_back();
        if (stack_.empty()) status_ = Status::Complete;
        if (frame.bracket == Bracket::Calls) return true;
        if (frame.bracket == Bracket::Arguments) return frame.object->close_object() && add_call(json_);
        if (frame.bracket == Bracket::JsonCall) return add_json_call(*frame.object);
        if (frame.object) {
            frame.object->close_object();
        } else if (frame.bracket == Bracket::Tuple && frame.item_count == 1 && frame.expect == Expect::Separator) {
            json_.erase(frame.start, 1);  // as in Python, (1) is 1, and only (1,) is a tuple
        } else {
            json_ += ']';
        }
        end_value();
        return true;
    }

    bool add_call(std::string arguments) {
        calls_.push_back({std::exchange(name_, {}), std::move(arguments)});
        has_call_ = true;
        json_.clear();
        if (!stack_.empty()) stack_.back().expect = Expect::Separator;
        return true;
    }

    bool add_json_call(const call_literals::JsonObjectWriter& call) {
        const std::optional<std::string_view> arguments = call.find_value("arguments");
        may_be_json_call_ &= arguments.has_value();
        if (name_.empty()) return false;
        if (!arguments) return call.size() == 1 && add_call("{}");
        if (arguments == "null") return add_call("{}");
        const std::optional<std::string> quoted = decode_json_string(*arguments);
        std::string object = quoted ? parse_embedded_value(*quoted) : std::string(*arguments);
        return object.starts_with('{') && add_call(std::move(object));
    }

    static std::optional<std::string> decode_json_string(std::string_view json) {
        if (!json.starts_with('"')) return std::nullopt;
        return call_literals::unescape(json.substr(1, json.size() - 2), true);
    }

    /// Parses JSON embedded in a string, as in OpenAI's `arguments` field. Returns an empty string if it is malformed.
    static std::string parse_embedded_value(std::string_view text) {
        PythonicToolParser parser({});
        parser.in_json_ = true;
        parser.open_bracket(Bracket::List);
        parser.open_bracket(Bracket::List);
        for (const char byte : text) {
            if (!parser.parse_byte(byte) || parser.stack_.size() < 2) return {};
        }
        const Frame& frame = parser.stack_.back();
        if (parser.stack_.size() != 2 || frame.item_count != 1 || frame.expect != Expect::Separator) return {};
        return parser.json_.substr(frame.start + 1);
    }

    struct StringState {
        char quote = 0;
        size_t quote_count = 1;       ///< 1, or 3 for a triple-quoted string
        size_t quote_run_length = 0;  ///< consecutive unescaped quotes just read
        bool escaped = false;         ///< a backslash was just read
        std::optional<size_t> end;    ///< tentative end in `text_`, until the next lexeme confirms it
        size_t flushed_bytes = 0;     ///< bytes of `text_` already in `json_`
    };

    std::span<const grammar::ToolSchema> tools_;
    std::vector<Frame> stack_;
    std::vector<ToolCallDelta> calls_;
    Status status_ = Status::Incomplete;
    Lexeme lexeme_ = Lexeme::None;
    std::string text_;  ///< source text of the current lexeme
    StringState string_{};
    bool in_json_ = false;
    bool has_call_ = false;
    bool all_declared_ = true;
    bool may_be_json_call_ = true;

    // State of the current call.
    std::string name_;
    const grammar::ToolSchema* tool_ = nullptr;  ///< null for an undeclared tool
    std::string json_;
    size_t source_bytes_ = 0;
};

}  // namespace

std::unique_ptr<ToolCallParser> make_pythonic_tool_parser(std::span<const grammar::ToolSchema> tools) {
    return std::make_unique<PythonicToolParser>(tools);
}

}  // namespace runnel
