#include "model_files.h"

#include <algorithm>
#include <array>
#include <fstream>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "fuzz_target.h"
#include "image/tiling.h"
#include "models/model_check.h"
#include "tokenizer/tokenizer.h"

namespace runnel::fuzz {
namespace {

constexpr size_t zero_weight_bytes = 4 << 20;  // larger than the tensors of any seed

/// An input can only select from these names, so it cannot write to an arbitrary path.
constexpr auto model_file_names = std::to_array<const char*>(
    {"config.json", "model.safetensors", "model.safetensors.index.json", "shard.safetensors", "tokenizer.json",
     "tokenizer_config.json", "special_tokens_map.json", "generation_config.json", "chat_template.jinja",
     "chat_template.json", "processor_config.json", "preprocessor_config.json"});

struct TemporaryDirectory {
    TemporaryDirectory() {
        std::string pattern = std::filesystem::temp_directory_path() / "runnel-fuzz-XXXXXX";
        expect(mkdtemp(pattern.data()) != nullptr, "cannot create a temporary directory");
        path = pattern;
    }
    ~TemporaryDirectory() {
        std::error_code ignored;
        std::filesystem::remove_all(path, ignored);
    }

    std::filesystem::path path;
};

const std::filesystem::path& get_temporary_directory() {
    static const TemporaryDirectory directory;
    return directory.path;
}

void write_model_file(std::string_view name, const Json& contents) {
    if (contents.is_string()) {
        write_temporary_file(name, contents.get_ref<const std::string&>());
    } else if (const std::string text = dump_json(contents); name.ends_with(".safetensors")) {
        const uint64_t size = text.size();
        append_zero_weights(write_temporary_file(name, std::string(reinterpret_cast<const char*>(&size), 8) + text));
    } else {
        write_temporary_file(name, text);
    }
}

}  // namespace

std::filesystem::path write_temporary_file(std::string_view name, std::string_view bytes) {
    std::filesystem::path path = get_temporary_directory() / name;
    std::filesystem::remove(path);  // some file systems flush a file that is overwritten
    expect((std::ofstream(path, std::ios::binary) << bytes << std::flush).good(), "cannot write {}", path.string());
    return path;
}

void append_zero_weights(const std::filesystem::path& file) {
    std::filesystem::resize_file(file, std::filesystem::file_size(file) + zero_weight_bytes);
}

std::filesystem::path write_model_directory(std::string_view input, std::string_view fallback_name) {
    for (const auto& file : std::filesystem::directory_iterator(get_temporary_directory()))
        std::filesystem::remove(file);
    Json files;
    if (!try_run([&] { files = parse_json(input, "the input"); }) || !files.is_object()) {
        write_temporary_file(fallback_name, input);
    }
    for (const char* name : model_file_names) {
        if (files.contains(name)) write_model_file(name, files[name]);
    }
    return get_temporary_directory();
}

void check_checkpoint(const Checkpoint& model) {
    for (const MetadataEntry& entry : model.metadata.get_entries()) format_value(entry);
    for (const Tensor& tensor : model.tensors) {
        std::vector<float> row(tensor.count_columns());
        const bool is_readable = try_run([&] { tensor.read_floats(tensor.count_rows() - 1, 1, row.data()); });
        expect(is_readable, "the file opened, but tensor {} cannot be read", tensor.name);
    }
    const ModelKind kind = check_model(model).kind;
    if (kind == ModelKind::Vision) check_tiling_options(read_tiling_options(model, 0));
    if (kind == ModelKind::Text) check_round_trip(Tokenizer(model.metadata), "<|im_end|>abc ab<think>");
}

void check_round_trip(const Tokenizer& tokenizer, std::string_view text) {
    std::array<bool, 256> is_unencodable{};
    for (const char byte : text) is_unencodable[static_cast<uint8_t>(byte)] = true;
    for (size_t byte = 0; byte < is_unencodable.size(); ++byte) {
        const std::string byte_text(1, static_cast<char>(byte));
        is_unencodable[byte] = is_unencodable[byte] && tokenizer.encode_literal(byte_text).empty();
    }
    const auto remove_unencodable = [&is_unencodable](std::string bytes) {
        std::erase_if(bytes, [&is_unencodable](char byte) { return is_unencodable[static_cast<uint8_t>(byte)]; });
        return bytes;
    };
    const std::vector<TokenId> literal_tokens = tokenizer.encode_literal(text);
    for (const std::vector<TokenId>& tokens : {tokenizer.encode(text), literal_tokens}) {
        const std::string decoded = tokenizer.decode(tokens);
        expect(remove_unencodable(decoded) == remove_unencodable(std::string(text)), "'{}' was decoded as '{}'", text,
               decoded);
    }
    expect(std::none_of(literal_tokens.begin(), literal_tokens.end(),
                        [&](TokenId token) { return tokenizer.is_control(token); }),
           "literal text was encoded with a control token");
}

}  // namespace runnel::fuzz
