#include "grammar/tool_names.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/utf8.h"
#include "grammar/work_budget.h"

namespace runnel::grammar {

std::string fold_tool_name(std::string_view name) {
    std::string folded(name);
    std::ranges::transform(folded, folded.begin(), fold_name_byte);
    return folded;
}

const ToolSchema* resolve_tool(std::span<const ToolSchema> tools, std::string_view name) {
    if (const auto exact = std::ranges::find(tools, name, &ToolSchema::name); exact != tools.end()) return &*exact;
    const ToolSchema* match = nullptr;
    for (const ToolSchema& tool : tools) {
        if (!std::ranges::equal(tool.name, name, {}, fold_name_byte, fold_name_byte)) continue;
        if (match && match->name != tool.name) return nullptr;
        if (!match) match = &tool;
    }
    return match;
}

std::vector<std::string> find_unique_folded_names(std::span<const ToolSchema> tools) {
    std::map<std::string, std::set<std::string_view>> names_by_folded_name;
    for (const ToolSchema& tool : tools) names_by_folded_name[fold_tool_name(tool.name)].insert(tool.name);
    std::vector<std::string> unique;
    for (const auto& [folded_name, names] : names_by_folded_name) {
        if (names.size() == 1) unique.push_back(folded_name);
    }
    return unique;
}

Dfa build_alias_dfa(std::string_view name, WorkBudget& budget) {
    budget.spend_units(1 + 3 * name.size());
    std::vector<Dfa::State> states;
    while (!name.empty()) {
        const utf8::DecodedCharacter character = utf8::decode(name);
        const auto target = static_cast<uint32_t>(states.size() + 1);
        std::vector<Dfa::Edge>& edges = states.emplace_back().edges;
        if (!is_ascii(name[0])) edges.push_back({{character.code_point, character.code_point}, target});
        for (char32_t code = 0; is_ascii(static_cast<char>(code)); ++code) {
            const bool is_equivalent = fold_name_byte(static_cast<char>(code)) == fold_name_byte(name[0]);
            if (is_equivalent) edges.push_back({{code, code}, target});
        }
        name.remove_prefix(character.size);
    }
    states.push_back({.accepting = true});
    return Dfa(std::move(states));
}

}  // namespace runnel::grammar
