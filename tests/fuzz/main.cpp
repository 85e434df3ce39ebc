// libFuzzer's entry points. libFuzzer ignores flags that start with two dashes: `fuzz --target=jinja CORPUS...`.

#include <cstdint>
#include <format>
#include <map>
#include <optional>
#include <print>
#include <string>

#include "fuzz_target.h"
#include "json_mutator.h"

namespace runnel::fuzz {
namespace {

struct Entry {
    Target::InputFormat input_format;
    void (*run)(std::string_view);
};

std::map<std::string, Entry, std::less<>>& get_targets_by_flag() {
    static std::map<std::string, Entry, std::less<>> targets;
    return targets;
}

const Entry* selected_target = nullptr;

std::string_view to_string_view(const uint8_t* data, size_t size) {
    return {reinterpret_cast<const char*>(data), size};
}

}  // namespace

Target::Target(std::string_view name, InputFormat input_format, void (*run)(std::string_view)) {
    get_targets_by_flag()[std::format("--target={}", name)] = {input_format, run};
}

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names
extern "C" {

int LLVMFuzzerInitialize(const int* argc, char*** argv) {
    for (int i = 1; i < *argc; ++i) {
        const auto found = get_targets_by_flag().find((*argv)[i]);
        if (found != get_targets_by_flag().end()) selected_target = &found->second;
    }
    if (selected_target) return 0;
    for (const auto& [flag, target] : get_targets_by_flag()) std::print(stderr, "Usage: fuzz {} [FILE...]\n", flag);
    std::exit(2);
}

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    try_run([=] { selected_target->run(to_string_view(data, size)); });
    return 0;
}

/// Byte mutations rarely keep JSON valid, so 7 of 8 mutations of a JSON input change a parsed value instead.
size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size, unsigned seed) {
    if (selected_target->input_format == Target::InputFormat::Json && seed % 8 != 0) {
        const std::optional<std::string> text = mutate_json(to_string_view(data, size), seed);
        if (text && text->size() <= max_size) return text->copy(reinterpret_cast<char*>(data), max_size);
    }
    return LLVMFuzzerMutate(data, size, max_size);
}
}
// NOLINTEND(readability-identifier-naming)

}  // namespace runnel::fuzz
