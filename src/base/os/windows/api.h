#pragma once

#include <string>
#include <string_view>

// clang-format off
#include <winsock2.h>  // must precede windows.h
#include <windows.h>
// clang-format on

namespace runnel::os {

/// Both conversions replace invalid sequences with U+FFFD.
std::wstring to_utf16(std::string_view text);
std::string to_utf8(std::wstring_view text);

/// Returns the message for GetLastError().
std::string format_last_error();

}  // namespace runnel::os
