#include "formats/imatrix.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/file.h"
#include "base/format.h"
#include "formats/gguf.h"

namespace runnel {
namespace {

[[noreturn]] void throw_invalid_imatrix(const std::filesystem::path& path) {
    throw_error("{} is not a complete importance matrix from llama-imatrix", path.string());
}

ImportanceMatrix read_gguf_imatrix(const std::filesystem::path& path) {
    constexpr std::string_view suffix = ".in_sum2";
    ImportanceMatrix entries;
    for (const Tensor& tensor : read_gguf(path).tensors) {
        if (!tensor.name.ends_with(suffix)) continue;
        if (tensor.type != BlockType::F32) throw_invalid_imatrix(path);
        entries[tensor.name.substr(0, tensor.name.size() - suffix.size())] = tensor.to_floats();
    }
    return entries;
}

/// The legacy format is an entry count and, per entry, the name length, the name, a call count, a value count and the
/// float values. All numbers are 32-bit.
ImportanceMatrix read_legacy_imatrix(const InputFile& file) {
    constexpr uint32_t max_name_bytes = 1024;
    uint64_t offset = 0;
    const auto read_values = [&]<typename Values>(Values values, uint64_t count) {
        if (count * sizeof values[0] > file.size() - offset) throw_invalid_imatrix(file.get_path());
        values.resize(count);
        file.read(offset, std::as_writable_bytes(std::span(values)));
        offset += count * sizeof values[0];
        return values;
    };
    const auto read_count = [&] { return read_values(std::vector<uint32_t>(), 1).front(); };
    ImportanceMatrix entries;
    for (uint32_t remaining = read_count(); remaining > 0; --remaining) {
        const uint32_t length = read_count();
        if (length == 0 || length > max_name_bytes) throw_invalid_imatrix(file.get_path());
        const std::string name = read_values(std::string(), length);
        read_count();  // skips the call count
        entries[name] = read_values(std::vector<float>(), read_count());
    }
    return entries;
}

}  // namespace

ImportanceMatrix read_imatrix(const std::filesystem::path& path) {
    const InputFile file(path);
    std::string magic(std::min<uint64_t>(gguf_magic.size(), file.size()), '\0');
    file.read(0, std::as_writable_bytes(std::span(magic)));
    ImportanceMatrix entries = magic == gguf_magic ? read_gguf_imatrix(path) : read_legacy_imatrix(file);
    if (entries.empty()) throw_invalid_imatrix(path);
    for (const auto& [name, values] : entries) {
        const auto it = std::ranges::find_if(values, [](float x) { return !std::isfinite(x) || x < 0; });
        if (it == values.end()) continue;
        throw_error("{} contains {} for {}; expected a sum of squares", path.string(), format_float(*it), name);
    }
    return entries;
}

}  // namespace runnel
