#pragma once

#include <optional>
#include <string>

#include "base/json_node.h"
#include "formats/checkpoint.h"

// The modules that sentence-transformers and PyLate apply after the transformer.

namespace runnel {

struct HfDirectory;

/// The subdirectories that modules.json lists.
struct HfModules {
    std::optional<std::string> pooling;
    std::optional<std::string> dense;
    std::optional<std::string> mask;  ///< contains a ColBERT model's skip list
};

/// `modules` is a missing node if there is no modules.json. Throws Error for an unsupported module, and for a causal
/// headless model without a Pooling or Dense module.
HfModules read_modules(const JsonNode& modules, const JsonNode& config);

/// Adds the metadata and projection tensor of an embedding, ColBERT or encoder model to an `lfm2` checkpoint.
void add_retrieval_head(const HfDirectory& source, Checkpoint& checkpoint);

}  // namespace runnel
