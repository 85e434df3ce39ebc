#include "frontend/flags.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <format>

#include "base/error.h"
#include "base/format.h"
#include "base/os/os.h"
#include "base/text.h"
#include "frontend/console.h"

namespace runnel {
namespace {

template <typename Number>
void parse_number(std::string_view text, Number& out, std::string_view expected) {
    const std::string_view digits = trim(text.starts_with('+') ? text.substr(1) : text);
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), out);
    if (error == std::errc::result_out_of_range) throw_error("{} is out of range", text);
    if (error != std::errc() || end != digits.data() + digits.size() || !std::isfinite(static_cast<double>(out))) {
        throw_error("expected {}, got '{}'", expected, text);
    }
}

bool has_name(const std::vector<std::string>& names, std::string_view name) {
    return std::ranges::contains(names, name);
}

/// Returns false for text that merely starts with a dash, such as "-5 degrees" or "- a list item".
bool is_flag_syntax(std::string_view word) {
    return word.size() > 1 && word[0] == '-' && (word[1] == '-' || std::isalpha(static_cast<unsigned char>(word[1]))) &&
           word.substr(0, word.find('=')).find_first_of(" \n") == std::string_view::npos;
}

}  // namespace

void parse_value(const std::string& text, std::string& out) {
    out = text;
}

void parse_value(const std::string& text, std::filesystem::path& out) {
    if (text.empty()) throw_error("expected a path, got an empty string");
    out = text;
}

template <typename Number>
    requires std::is_arithmetic_v<Number>
void parse_value(const std::string& text, Number& out) {
    parse_number(text, out, std::integral<Number> ? "an integer" : "a number such as 0.5");
}
template void parse_value(const std::string&, int&);
template void parse_value(const std::string&, int64_t&);
template void parse_value(const std::string&, float&);
template void parse_value(const std::string&, double&);

void parse_value(const std::string& text, bool& out) {
    const std::string word = to_lower(trim(text));
    out = has_name({"on", "true", "1", "yes", "enabled"}, word);
    if (!out && !has_name({"off", "false", "0", "no", "disabled"}, word))
        throw_error("expected on or off, got '{}'", text);
}

std::vector<std::string> split_list(std::string_view text, std::string_view separators) {
    std::vector<std::string> items;
    for (size_t begin = 0; begin < text.size();) {
        const size_t end = std::min(text.find_first_of(separators, begin), text.size());
        const std::string_view item = trim(text.substr(begin, end - begin));
        if (!item.empty()) items.emplace_back(item);
        begin = end + 1;
    }
    return items;
}

Flag& Flag::set_env(std::string variable) {
    env_name_ = std::move(variable);
    return *this;
}

Flag& Flag::set_required() {
    is_required_ = true;
    return *this;
}

Flag& Flag::reject_repeats() {
    rejects_repeats_ = true;
    return *this;
}

Flag& Flag::exclude_flag(Flag& other) {
    excluded_flags_.push_back(&other);
    other.excluded_flags_.push_back(this);
    return *this;
}

Flag& Flag::set_range(double min, double max) {
    range_ = {min, max};
    return *this;
}

Flag& Flag::set_choices(std::vector<std::string> values) {
    choices_ = std::move(values);
    return *this;
}

Flag& Flag::set_implicit_value(std::string value) {
    implicit_value_ = std::move(value);
    return *this;
}

Flag& Flag::set_completer(std::function<std::vector<std::string>()> completer) {
    completer_ = std::move(completer);
    return *this;
}

const std::string* Flag::find_choice(std::string_view text) const {
    for (const std::string& choice : choices_) {
        if (to_lower(choice) == to_lower(trim(text))) return &choice;
    }
    return nullptr;
}

void Flag::read_env() {
    if (env_name_.empty()) return;
    // As in llama-server, setting LLAMA_ARG_NO_X disables LLAMA_ARG_X.
    if (constexpr std::string_view prefix = "LLAMA_ARG_"; !negated_names_.empty() && env_name_.starts_with(prefix)) {
        const std::string negated = std::format("{}NO_{}", prefix, env_name_.substr(prefix.size()));
        if (!trim(os::get_env(negated).value_or("")).empty()) return add_value(negated, "off", Origin::Environment);
    }
    std::string value = os::get_env(env_name_).value_or("");
    if (value.ends_with('\r')) value.pop_back();  // left by an env file with CRLF line endings
    if (!value.empty()) add_value(env_name_, std::move(value), Origin::Environment);
}

bool Flag::is_overridden() const {
    const auto has_precedence = [this](const Flag* other) { return other->origin_ > origin_; };
    if (std::ranges::any_of(excluded_flags_, has_precedence)) return true;
    for (const Flag* other : excluded_flags_) {
        if (origin_ != Origin::None && other->origin_ == origin_)
            throw_error("{} and {} cannot both be applied; specify only one", source_, other->source_);
    }
    return false;
}

void Flag::add_value(std::string name, std::string value, Origin origin) {
    if (rejects_repeats_ && origin_ == Origin::CommandLine && value != values_.back()) {
        throw_error("{} takes one value, but got both '{}' and '{}'", name, values_.back(), value);
    }
    origin_ = origin;
    source_ = std::move(name);
    values_.push_back(std::move(value));
}

void Flag::store_value(const std::string& text) const {
    try {
        if (range_) {
            double number = 0;
            parse_number(text, number, "a number");
            if (number < range_->first || number > range_->second) {
                throw_error("expected a number from {} to {}, got {}", format_float(range_->first),
                            format_float(range_->second), text);
            }
        }
        const std::string* choice = choices_.empty() ? &text : find_choice(text);
        if (choice == nullptr) throw_error("expected one of {}, got '{}'", join_items(choices_, ", "), text);
        store_(*choice);
    } catch (const Error& error) {
        throw_error("{}: {}", source_, error.what());
    }
}

Flags::Flags(std::string command, std::string description)
    : command_(std::move(command)), description_(std::move(description)), log_(log_line) {
    add_callback("-h, --help, --usage", "print this help and exit", [](const std::string&) {});
}

Flags::Flags(LogSink log) : log_([sink = std::move(log)](std::string_view line) { sink(escape_log_line(line)); }) {}

Flag& Flags::add_callback(std::string_view declaration, std::string help,
                          std::function<void(const std::string&)> store) {
    Flag& flag = flags_.emplace_back();
    flag.declaration_ = declaration;
    flag.help_ = std::move(help);
    flag.section_ = section_;
    flag.store_ = std::move(store);
    std::vector<std::string>* names = &flag.names_;
    for (std::string& word : split_list(declaration, ", ")) {
        if (word == "|") {
            names = &flag.negated_names_;
        } else if (word.starts_with('-') || flag.names_.empty()) {
            names->push_back(std::move(word));
        } else {
            flag.placeholder_ = std::move(word);
            break;
        }
    }
    return flag;
}

Flag* Flags::find_flag(std::string_view name) {
    for (Flag& flag : flags_) {
        if (has_name(flag.names_, name) || has_name(flag.negated_names_, name)) return &flag;
    }
    return nullptr;
}

/// Records the values of each flag and returns the positional arguments.
Arguments Flags::parse_flags(const Arguments& arguments) {
    Arguments positionals;
    for (auto next = arguments.begin(); next != arguments.end();) {
        const std::string& word = *next++;
        if (word == "--") {
            positionals.insert(positionals.end(), next, arguments.end());
            break;
        }
        if (!is_flag_syntax(word)) {
            positionals.push_back(word);
            continue;
        }
        std::string name = word.substr(0, word.find('='));
        std::replace(name.begin(), name.end(), '_', '-');
        Flag* flag = find_flag(name);
        if (flag == nullptr) throw_error("unknown flag {}; see {}", name, format_help_hint());

        const bool has_inline_value = name.size() < word.size();
        if (flag->placeholder_.empty()) {
            if (has_inline_value) throw_error("{} takes no value", name);
            flag->add_value(name, has_name(flag->names_, name) ? "on" : "off");
        } else if (has_inline_value) {
            flag->add_value(name, word.substr(name.size() + 1));
        } else if (flag->implicit_value_ && (next == arguments.end() || flag->find_choice(*next) == nullptr)) {
            flag->add_value(name, *flag->implicit_value_);
        } else if (next == arguments.end()) {
            throw_error("{} needs a value: {}", name, flag->placeholder_);
        } else {
            flag->add_value(name, *next++);
        }
    }
    return positionals;
}

void Flags::apply_preset(const PresetValue& preset) {
    std::string name = preset.key;
    std::ranges::replace(name, '_', '-');
    name.insert(0, find_flag("--" + name) != nullptr ? "--" : "-");
    Flag* flag = find_flag(name);
    if (const auto it = std::ranges::find(flags_, preset.key, &Flag::env_name_); it != flags_.end()) flag = &*it;
    if (flag == nullptr || flag == &flags_.front())
        throw_error("unknown key {}; see {}", preset.key, format_help_hint());
    if (!has_name(flag->negated_names_, name)) return flag->add_value(name, preset.value, Flag::Origin::Preset);
    flag->add_value(name, parse_as<bool>(preset.value) ? "off" : "on", Flag::Origin::Preset);
}

void Flags::parse_positionals(const Arguments& words) {
    auto next = words.begin();
    for (Flag& flag : flags_) {
        if (flag.is_positional() && next != words.end()) flag.add_value(flag.names_[0], *next++);
    }
    if (next != words.end()) {
        throw_error("unexpected argument '{}'; put text with spaces in quotes, or see {}", *next, format_help_hint());
    }
}

std::string Flags::format_help_hint() const {
    return is_command() ? std::format("`runnel {} --help`", command_) : "docs/c-api.md";
}

void Flags::parse(const Arguments& arguments) {
    if (is_command() && arguments.size() > 1 && arguments[0] == completion_flag) {
        write_output(format_completions({arguments.begin() + 1, arguments.end()}));
        throw HelpShown();
    }
    parse_positionals(parse_flags(arguments));
    if (is_command() && !flags_.front().source_.empty()) {
        write_output(format_help());
        throw HelpShown();
    }
    for (Flag& flag : flags_) {
        const bool is_shadowed = find_flag(flag.names_[0]) != &flag;
        if (is_command() && flag.source_.empty() && !is_shadowed) flag.read_env();
    }
    for (const Flag& flag : flags_) {
        if (flag.is_overridden()) continue;
        for (const std::string& value : flag.values_) flag.store_value(value);
    }
    for (const Flag& flag : flags_) {
        if (flag.is_required_ && flag.source_.empty())
            throw_error("{} is required; see {}", flag.names_[0], format_help_hint());
    }
}

}  // namespace runnel
