#pragma once

#include <cstdio>
#include <cstdlib>
#include <format>
#include <print>
#include <string_view>
#include <utility>

#include "base/error.h"

namespace runnel::fuzz {

/// A fuzz target. Constructing one registers `name` as a value of `--target`.
struct Target {
    enum class InputFormat { Bytes, Json };

    /// `run` may throw Error to reject invalid input. Any other exception is a bug.
    Target(std::string_view name, InputFormat input_format, void (*run)(std::string_view));
};

/// Aborts if `condition` is false, so that libFuzzer saves the input.
template <typename... Args>
void expect(bool condition, std::format_string<Args...> message, Args&&... args) {
    if (condition) return;
    std::print(stderr, "Property violated: {}\n", std::format(message, std::forward<Args>(args)...));
    std::abort();
}

/// Runs `action` and returns false if it throws Error.
template <typename Action>
bool try_run(const Action& action) {
    try {
        action();
        return true;
    } catch (const Error&) {
        return false;
    }
}

}  // namespace runnel::fuzz
