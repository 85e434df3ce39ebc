// Generates --help text and shell completions from the declared flags.
#include <algorithm>
#include <format>

#include "base/format.h"
#include "frontend/flags.h"

namespace runnel {
namespace {

/// Formats one --help entry: `declaration` in the left column and `description`, wrapped, in the right column.
std::string format_help_entry(std::string_view declaration, std::string_view description) {
    constexpr size_t left_width = 34;
    constexpr size_t right_width = 66;
    std::vector<std::string> lines;
    for (const std::string& word : split_list(description, " ")) {
        if (lines.empty() || lines.back().size() + 1 + word.size() > right_width) {
            lines.push_back(word);
        } else {
            lines.back() += " " + word;
        }
    }
    const std::string line_break = "\n" + std::string(left_width, ' ');
    return std::format("  {:<{}}{}{}\n", declaration, left_width - 2,
                       declaration.size() < left_width - 2 ? "" : line_break, join_items(lines, line_break));
}

}  // namespace

std::string Flags::format_help() const {
    std::string usage = std::format("Usage: runnel {} [OPTIONS]", command_);
    std::vector<std::pair<std::string, std::string>> sections{{"Arguments", ""}};  // heading, entries
    for (const Flag& flag : flags_) {
        if (flag.is_positional()) usage += flag.is_required_ ? " " + flag.names_[0] : " [" + flag.names_[0] + "]";
        if (flag.help_.empty()) continue;
        const std::string heading = flag.is_positional() ? "Arguments" : flag.section_;
        auto section = std::ranges::find_if(sections, [&](const auto& entry) { return entry.first == heading; });
        if (section == sections.end()) section = sections.emplace(section, heading, "");
        section->second += format_help_entry(flag.declaration_,
                                             flag.help_ + (flag.env_name_.empty() ? "" : " [$" + flag.env_name_ + "]"));
    }
    std::string text = std::format("{}\n{}\n", description_, usage);
    for (const auto& [heading, entries] : sections) {
        if (!entries.empty()) text += std::format("\n{}:\n{}", heading, entries);
    }
    return text;
}

/// Returns the completions that can follow `words`, excluding file names. Lists flag names only if `is_flag_prefix`.
std::vector<std::string> Flags::list_completions(const Arguments& words, bool is_flag_prefix) {
    const auto find_flag_with_value = [&](const std::string& word) {
        Flag* flag = word.starts_with('-') ? find_flag(word) : nullptr;
        return flag != nullptr && !flag->placeholder_.empty() ? flag : nullptr;
    };
    std::vector<std::string> names;
    const Flag* target = words.empty() ? nullptr : find_flag_with_value(words.back());
    if (is_flag_prefix && (target == nullptr || target->implicit_value_)) {
        for (const Flag& flag : flags_) {
            if (flag.help_.empty() || flag.is_positional()) continue;
            names.append_range(flag.names_);
            names.append_range(flag.negated_names_);
        }
        return names;
    }
    if (target == nullptr) {
        size_t positional_count = parse_flags(words).size();
        for (const Flag& flag : flags_) {
            if (flag.is_positional() && positional_count-- == 0) target = &flag;
        }
    }
    if (target == nullptr) return names;
    return target->completer_ ? target->completer_() : target->choices_;
}

std::string Flags::format_completions(Arguments words) {
    const std::string prefix = std::move(words.back());
    words.pop_back();
    std::string lines;
    for (const std::string& candidate : list_completions(words, prefix.starts_with('-'))) {
        if (candidate.starts_with(prefix)) lines += candidate + "\n";
    }
    return lines;
}

}  // namespace runnel
