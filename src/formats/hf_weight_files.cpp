#include "formats/hf_weight_files.h"

#include <map>
#include <optional>
#include <ranges>
#include <set>

#include "base/error.h"
#include "base/format.h"
#include "base/text.h"
#include "formats/file_checks.h"

namespace runnel {
namespace {

/// Returns ".VARIANT" in lowercase if `name` is prefix + ".VARIANT" + suffix, and "" if it is prefix + suffix.
std::optional<std::string> parse_variant(std::string_view name, std::string_view prefix, std::string_view suffix) {
    if (name.size() < prefix.size() + suffix.size() || !name.starts_with(prefix) || !name.ends_with(suffix)) return {};
    const std::string_view variant = name.substr(prefix.size(), name.size() - prefix.size() - suffix.size());
    const bool is_shard = variant.contains("-of-");
    if (!variant.empty() && (variant.front() != '.' || is_shard || variant.contains('/'))) return {};
    return to_lower(variant);
}

}  // namespace

std::string choose_weight_file(const std::vector<std::string>& names) {
    // A single file takes precedence over an index, and the variant precedes the last extension, as in transformers.
    std::map<std::string, std::string> by_variant;
    for (const auto& [prefix, suffix] : {std::pair{"model", ".safetensors"}, {"model.safetensors.index", ".json"}}) {
        for (const std::string& name : names) {
            if (const auto variant = parse_variant(name, prefix, suffix)) by_variant.emplace(*variant, name);
        }
    }
    for (const char* variant : {"", ".bf16", ".bfloat16", ".fp16", ".f16", ".float16", ".fp32", ".f32", ".float32"}) {
        if (const auto found = by_variant.find(variant); found != by_variant.end()) return found->second;
    }
    if (by_variant.size() > 1) {
        throw_error("there are several sets of weights ({}); keep only the one to load in the directory",
                    join_items(std::views::values(by_variant), ", "));
    }
    return by_variant.empty() ? "" : by_variant.begin()->second;
}

std::vector<std::string> list_shard_names(const JsonNode& index) {
    std::set<std::string> shards;
    for (const auto& [tensor, shard] : index["weight_map"].get_members()) {
        const auto name = shard.as<std::string>();
        if (!is_base_name(name)) shard.reject("it must be the name of a file in the same directory");
        shards.insert(name);
    }
    if (shards.empty()) index["weight_map"].reject("it must list the shards");
    return {shards.begin(), shards.end()};
}

}  // namespace runnel
