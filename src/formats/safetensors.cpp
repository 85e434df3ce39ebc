#include "formats/safetensors.h"

#include <algorithm>
#include <format>

#include "base/error.h"
#include "base/file.h"
#include "formats/file_checks.h"

namespace runnel {
namespace {

std::string read_header_text(const InputFile& file) {
    reject_failed_download(file, "a safetensors file");
    uint64_t size = 0;
    file.read(0, std::as_writable_bytes(std::span(&size, 1)));
    if (size > max_safetensors_header_bytes) {
        throw_error("{} is not a safetensors file: it claims a header of {} bytes; the limit is {}",
                    file.get_path().string(), size, max_safetensors_header_bytes);
    }
    if (size > file.size() - sizeof size) {
        throw_error("{} is truncated (an incomplete download?): its header needs {} bytes, but the file has {}",
                    file.get_path().string(), size, file.size());
    }
    std::string text(size, '\0');
    file.read(sizeof size, std::as_writable_bytes(std::span(text)));
    return text;
}

constexpr std::string_view quantized_reason =
    "quantized safetensors (FP8, MLX, GPTQ, AWQ, bitsandbytes) are not supported; use the BF16 checkpoint";

BlockType parse_dtype(const JsonNode& dtype) {
    const auto name = dtype.as<std::string>();
    if (name.starts_with("F8")) dtype.reject("FP8 weights are not supported; use the BF16 checkpoint");
    const std::optional<BlockType> type = find_block_type(name);
    if (!type || is_quantized(*type))
        dtype.reject(std::format("weights must be BF16, F16 or F32; {}", quantized_reason));
    return *type;
}

/// Returns true for the names of packed weights and of the scales and tables that quantizers store with them.
bool is_quantized_tensor_name(std::string_view name) {
    for (const char* suffix : {".qweight", ".qzeros", ".scales", ".weight_packed", ".weight_scale", ".weight_scale_inv",
                               ".absmax", ".SCB", ".W_q"}) {
        if (name.ends_with(suffix)) return true;
    }
    return name.contains(".quant_state.");
}

bool is_weight_entry(const std::string& name, const JsonNode& entry) {
    return name != "__metadata__" && entry["dtype"].as<std::string>() != "BOOL";
}

}  // namespace

void reject_quantized_tensors(const JsonNode& header) {
    if (const JsonNode format = header["__metadata__"]["format"]; format.value_or<std::string>("") == "mlx")
        format.reject("MLX weights are not supported; use the transformers checkpoint");
    for (const auto& [name, entry] : header.get_members()) {
        if (!is_weight_entry(name, entry)) continue;
        parse_dtype(entry["dtype"]);
        if (is_quantized_tensor_name(name)) entry.reject(quantized_reason);
    }
}

std::vector<Tensor> read_safetensors(const std::filesystem::path& path) {
    const auto file = std::make_shared<const InputFile>(path);
    const std::string text = read_header_text(*file);
    const JsonNode header = JsonNode::parse(text, path.string());
    reject_quantized_tensors(header);

    std::vector<Tensor> tensors;
    uint64_t total_bytes = 0;
    for (const auto& [name, entry] : header.get_members()) {
        if (!is_weight_entry(name, entry)) continue;
        const BlockType type = parse_dtype(entry["dtype"]);
        std::vector<int64_t> shape;
        for (const JsonNode& size : entry["shape"].get_items()) shape.push_back(size.as<int64_t>());
        std::reverse(shape.begin(), shape.end());
        if (shape.empty()) shape = {1};

        const JsonNode range = entry["data_offsets"];
        const std::vector<JsonNode> offsets = range.get_items();
        if (offsets.size() != 2 || offsets[0].as<int64_t>() < 0)
            range.reject("it must be [start, end] with start >= 0");
        const auto start = offsets[0].as<int64_t>();
        tensors.push_back(make_file_tensor(file, sizeof(uint64_t) + text.size() + start, name, type, std::move(shape)));
        const size_t bytes = tensors.back().size_bytes();
        if (offsets[1].as<int64_t>() - start != static_cast<int64_t>(bytes))
            range.reject(std::format("the shape and dtype need {} bytes", bytes));
        total_bytes += bytes;
        if (total_bytes > file->size()) throw_error("{} is corrupt: its tensors overlap", path.string());
    }
    return tensors;
}

}  // namespace runnel
