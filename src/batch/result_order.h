#pragma once

#include <filesystem>

namespace runnel::batch {

/// Sorts the result file at `path` into input order, unless it is already sorted. A sorted copy replaces the file
/// atomically. Uses 24 bytes of memory per result.
void sort_results(const std::filesystem::path& path);

}  // namespace runnel::batch
