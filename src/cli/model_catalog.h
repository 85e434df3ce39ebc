#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "frontend/flags.h"

namespace runnel {

/// A model from --models-dir or --models-preset, with its flag values.
struct CatalogEntry {
    std::string name;
    std::vector<PresetValue> settings;  ///< later values override earlier ones
    bool load_on_startup = false;
};

struct ModelCatalog {
    std::vector<PresetValue> common;  ///< the `[*]` section, also included in each entry's settings
    std::vector<CatalogEntry> entries;
};

/// Reads the models in `directory` and the INI file `presets`; either path may be empty. A section with the name of a
/// model in `directory` extends that model's settings. Throws Error if no model is found.
ModelCatalog read_model_catalog(const std::filesystem::path& directory, const std::filesystem::path& presets);

}  // namespace runnel
