#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "base/os/file.h"

namespace runnel {

/// A read-only file. Unlike mmap, reading adds nothing to the resident set, and truncation or a disk failure throws
/// Error instead of raising a signal.
class InputFile : public os::File {
public:
    explicit InputFile(const std::filesystem::path& path) : File(path, Mode::Read) {}
};

/// Returns the contents of a file or pipe. Throws Error if the size exceeds `max_bytes`.
std::string read_file(const std::filesystem::path& path, size_t max_bytes);

/// Converts `bytes` to UTF-8 with LF line endings and no byte-order marks; a leading mark can select UTF-16. Throws
/// Error, naming `source` and the line, for any other encoding.
std::string decode_text(std::string_view bytes, std::string_view source);
std::string read_text_file(const std::filesystem::path& path, size_t max_bytes);

/// Formats a size with a binary unit, such as "661.3 MiB".
std::string format_bytes(int64_t bytes);

}  // namespace runnel
