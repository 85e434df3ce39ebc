#pragma once

#include <filesystem>
#include <string_view>

namespace runnel {

class InputFile;

/// Returns true if `path` exists or is a dangling symlink, which must cause an error rather than select a default.
bool is_present(const std::filesystem::path& path);

/// Returns true if `name` has no directory or drive component.
bool is_base_name(const std::string& name);

/// Throws Error if `file` looks like a failed download: empty, zero-filled, HTML, a server error message or a Git LFS
/// pointer. `expected` describes the expected format, such as "a GGUF file".
void reject_failed_download(const InputFile& file, std::string_view expected);

/// Throws Error that describes the actual format of a `file` without the GGUF magic.
[[noreturn]] void throw_not_gguf(const InputFile& file);

}  // namespace runnel
