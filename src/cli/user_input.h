#pragma once

#include <filesystem>
#include <string>

#include "chat/conversation.h"

namespace runnel {

/// Returns the file as UTF-8 with LF line endings and no trailing newlines.
std::string read_prompt_file(const std::filesystem::path& path);

/// Reads all of stdin and normalizes it like read_prompt_file().
std::string read_piped_prompt();

/// Decodes an image file. Throws Error with `path` in the message on failure.
ImageInput read_image_file(const std::filesystem::path& path);

}  // namespace runnel
