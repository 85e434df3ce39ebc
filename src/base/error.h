#pragma once

#include <format>
#include <stdexcept>
#include <utility>

namespace runnel {

/// Reports invalid input or an environment failure; internal bugs use assertions instead. The user-facing message names
/// the field, file or tensor, the expected value and the actual value.
class Error : public std::runtime_error {
public:
    using std::runtime_error::runtime_error;
};

template <typename... Args>
[[noreturn]] void throw_error(std::format_string<Args...> message, Args&&... args) {
    throw Error(std::format(message, std::forward<Args>(args)...));
}

}  // namespace runnel
