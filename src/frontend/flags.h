#pragma once

#include <concepts>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "base/log.h"

namespace runnel {

using Arguments = std::vector<std::string>;

/// One entry of a preset file. `key` is a flag name without its leading dashes, or the flag's environment variable.
struct PresetValue {
    std::string key;
    std::string value;
};

/// Thrown after --help or completions are printed. main() then exits with status 0.
struct HelpShown {};

/// Completion scripts pass this flag before a partial command line to get the completions of its last word.
constexpr std::string_view completion_flag = "--complete";

// Each overload throws Error with the expected format if `text` is invalid. Flag prepends the flag name.
void parse_value(const std::string& text, std::string& out);
void parse_value(const std::string& text, std::filesystem::path& out);
template <typename Number>
    requires std::is_arithmetic_v<Number>
void parse_value(const std::string& text, Number& out);  ///< defined for int, int64_t, float and double
void parse_value(const std::string& text, bool& out);    ///< accepts on/off, true/false, 1/0, yes/no, enabled/disabled

template <typename T>
void parse_value(const std::string& text, std::optional<T>& out) {
    parse_value(text, out.emplace());
}

/// Appends one value per occurrence of a flag. The other overloads keep only the last value.
template <typename T>
void parse_value(const std::string& text, std::vector<T>& out) {
    parse_value(text, out.emplace_back());
}

template <typename T>
T parse_as(const std::string& text) {
    T value{};
    parse_value(text, value);
    return value;
}

/// Splits `text` at any character in `separators`, trims each item and drops empty items.
std::vector<std::string> split_list(std::string_view text, std::string_view separators = ",");

/// One declared flag or positional argument.
class Flag {
public:
    /// Sets the environment variable to read when the flag is absent.
    Flag& set_env(std::string variable);
    Flag& set_required();
    /// Rejects two different values on the command line. Flags::add_option calls this if the target is a single path.
    Flag& reject_repeats();
    /// Makes the flags mutually exclusive: the higher Origin takes precedence, and equal origins are an Error.
    Flag& exclude_flag(Flag& other);
    /// Requires a number from `min` to `max`, inclusive.
    Flag& set_range(double min, double max);
    /// Requires one of `values`, compared case-insensitively. The target receives the spelling in `values`.
    Flag& set_choices(std::vector<std::string> values);
    /// Makes the value optional: `value` is used unless the next argument is one of the choices.
    Flag& set_implicit_value(std::string value);
    /// Sets the function that lists shell completions for the value, instead of the choices or file names.
    Flag& set_completer(std::function<std::vector<std::string>()> completer);

    void set_help(std::string help) { help_ = std::move(help); }

    /// Returns the flag name or environment variable that supplied the value, or "" if unset. Valid after parsing.
    const std::string& get_source() const { return source_; }

private:
    friend class Flags;
    enum class Origin { None, Environment, Preset, CommandLine };  ///< in order of increasing precedence

    bool is_positional() const { return !names_[0].starts_with('-'); }
    const std::string* find_choice(std::string_view text) const;
    void read_env();
    void add_value(std::string name, std::string value, Origin origin = Origin::CommandLine);
    /// Returns true if an excluded flag has a higher Origin. Throws Error if one has the same Origin.
    bool is_overridden() const;
    void store_value(const std::string& text) const;

    std::string declaration_;
    std::vector<std::string> names_;
    std::vector<std::string> negated_names_;
    std::string placeholder_;  ///< empty for a switch
    std::string help_;
    std::string section_;
    std::string env_name_;
    std::string source_;
    std::vector<std::string> values_;  ///< in command-line order
    std::optional<std::string> implicit_value_;
    std::optional<std::pair<double, double>> range_;
    std::vector<std::string> choices_;
    std::function<std::vector<std::string>()> completer_;
    std::vector<const Flag*> excluded_flags_;
    Origin origin_ = Origin::None;  ///< of the last value
    bool rejects_repeats_ = false;
    bool is_required_ = false;
    std::function<void(const std::string&)> store_;
};

/// The command-line parser of one command:
///
///     Flags flags("inspect", "Describe a model file.");
///     flags.add_option("FILE", path, "GGUF file").set_required();
///     flags.add_option("-t, --threads N", thread_count, "number of threads").set_range(1, 1024);
///     flags.add_option("--json", as_json, "print JSON");
///     flags.parse(arguments);
///
/// A declaration lists the flag names, including single-dash long names such as -ngl, and then a placeholder for the
/// value. Without a placeholder the flag is boolean, and names after "|" set it to false, as in "--mmap | --no-mmap".
/// A name without a dash declares the next positional argument. A flag with empty help is hidden from --help. If two
/// flags share a name, the first declaration wins. Values are stored in declaration order, not command-line order.
class Flags {
public:
    Flags(std::string command, std::string description);
    /// Creates a parser for the C API, which has no --help, reads no environment variables and prints nothing.
    explicit Flags(LogSink log);

    bool is_command() const { return !command_.empty(); }
    /// Returns the log sink for the components that the flags configure. A command logs to stderr.
    const LogSink& get_log() const { return log_; }

    /// Sets the --help heading of the flags that are declared next.
    void begin_section(std::string title) { section_ = std::move(title); }

    /// Declares a flag that calls `store` for each value. An Error from `store` is rethrown with the flag name.
    Flag& add_callback(std::string_view declaration, std::string help, std::function<void(const std::string&)> store);

    template <typename T>
    Flag& add_option(std::string_view declaration, T& target, std::string help) {
        const auto store = [&target](const std::string& text) { parse_value(text, target); };
        Flag& flag = add_callback(declaration, std::move(help), store);
        using Path = std::filesystem::path;
        return std::same_as<T, Path> || std::same_as<T, std::optional<Path>> ? flag.reject_repeats() : flag;
    }

    /// Must be called before parse(), so that the command line overrides `preset`. Throws Error for an unknown key.
    void apply_preset(const PresetValue& preset);

    /// Throws Error for an unknown flag or an invalid or missing value, and HelpShown after --help.
    void parse(const Arguments& arguments);

private:
    Flag* find_flag(std::string_view name);
    Arguments parse_flags(const Arguments& arguments);
    void parse_positionals(const Arguments& words);
    std::string format_help() const;
    std::string format_help_hint() const;
    std::vector<std::string> list_completions(const Arguments& words, bool is_flag_prefix);
    std::string format_completions(Arguments words);

    std::string command_;
    std::string description_;
    LogSink log_;
    std::string section_ = "Options";
    std::deque<Flag> flags_;
};

}  // namespace runnel
