#pragma once

#include <string>
#include <vector>

#include "base/json_node.h"

namespace runnel {

/// Returns the safetensors file or shard index among `names`, preferring the default weights to variants such as
/// model.fp16.safetensors. Returns "" if there is none. Throws Error if the choice is ambiguous.
std::string choose_weight_file(const std::vector<std::string>& names);

/// Returns the sorted names of the shard files that `index` lists.
std::vector<std::string> list_shard_names(const JsonNode& index);

}  // namespace runnel
