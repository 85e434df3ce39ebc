#include "formats/gguf.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <format>
#include <memory>
#include <unordered_set>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/file.h"
#include "base/utf8.h"
#include "formats/file_checks.h"

namespace runnel {
namespace {

// Real files have under 1,000 tensors, under 100 keys and headers of up to 9 MB.
constexpr uint64_t max_gguf_tensors = 1 << 16;
constexpr uint64_t max_gguf_keys = 1 << 12;
constexpr uint64_t max_gguf_name_bytes = 1 << 10;
constexpr uint64_t max_gguf_header_bytes = 256 << 20;
constexpr int64_t max_gguf_shards = 99999;

/// Reads a GGUF header sequentially with bounds checks.
class HeaderReader {
public:
    explicit HeaderReader(const InputFile& file) : file_(file) {}

    uint64_t get_position() const { return position_; }
    std::string get_path() const { return file_.get_path().string(); }

    /// Sets the description of the next item, which error messages include.
    void set_context(std::string context) { context_ = std::move(context); }

    /// Consumes `count` items of `item_size` bytes. The returned pointer is valid until the next read.
    const char* read_bytes(uint64_t count, uint64_t item_size = 1) {
        if (count > (file_.size() - position_) / item_size) {
            throw_error("{} is truncated or corrupt: {} runs past the end of the file, which has {} bytes", get_path(),
                        context_, file_.size());
        }
        const uint64_t end = position_ + count * item_size;
        if (end > buffer_.size()) extend_buffer(end);
        return buffer_.data() + std::exchange(position_, end);
    }

    template <typename T>
    T read_number() {
        T value;
        std::memcpy(&value, read_bytes(sizeof value), sizeof value);
        return value;
    }

    std::string read_name() {
        const auto size = read_number<uint64_t>();
        if (size > max_gguf_name_bytes)
            throw_corrupt("has a name of {} bytes; the limit is {}", size, max_gguf_name_bytes);
        std::string text(read_bytes(size), size);
        const auto is_control = [](unsigned char c) { return c < ' '; };
        if (!utf8::is_valid(text) || std::ranges::any_of(text, is_control))
            throw_corrupt("has a name with invalid UTF-8 or control characters");
        return text;
    }

    std::vector<char> copy_bytes_from(uint64_t start) const {
        return {buffer_.data() + start, buffer_.data() + position_};
    }

    template <typename... Args>
    [[noreturn]] void throw_corrupt(std::format_string<Args...> reason, Args&&... args) const {
        throw_error("{} is corrupt: {} {}", get_path(), context_, std::format(reason, std::forward<Args>(args)...));
    }

private:
    void extend_buffer(uint64_t end) {
        if (end > max_gguf_header_bytes)
            throw_corrupt("makes the header larger than {}", format_bytes(max_gguf_header_bytes));
        const size_t old_size = buffer_.size();
        buffer_.resize(std::min(file_.size(), end + (1 << 20)));
        file_.read(old_size, std::as_writable_bytes(std::span(buffer_).subspan(old_size)));
    }

    const InputFile& file_;
    std::vector<char> buffer_;
    uint64_t position_ = 0;
    std::string context_ = "the header";
};

ValueType read_value_type(HeaderReader& header) {
    const auto id = header.read_number<uint32_t>();
    if (id > static_cast<uint32_t>(ValueType::F64)) header.throw_corrupt("has unknown value type {}", id);
    return static_cast<ValueType>(id);
}

MetadataEntry read_metadata_entry(HeaderReader& header) {
    MetadataEntry entry{.key = header.read_name()};
    header.set_context("key " + entry.key);
    entry.type = read_value_type(header);
    if (entry.type == ValueType::Array) {
        entry.is_array = true;
        entry.type = read_value_type(header);
        entry.count = header.read_number<uint64_t>();
        if (entry.type == ValueType::Array) header.throw_corrupt("is an array of arrays");
    }
    const uint64_t start = header.get_position();
    if (entry.type == ValueType::String) {
        for (uint64_t i = 0; i < entry.count; ++i) header.read_bytes(header.read_number<uint64_t>());
    } else {
        header.read_bytes(entry.count, get_value_size(entry.type));
    }
    entry.bytes = header.copy_bytes_from(start);
    return entry;
}

struct TensorInfo {
    std::string name;
    std::vector<int64_t> shape;
    BlockType type = BlockType::F32;
    uint64_t offset = 0;  ///< in bytes, from the start of the data section
};

TensorInfo read_tensor_info(HeaderReader& header, uint64_t alignment) {
    TensorInfo info{.name = header.read_name()};
    header.set_context("tensor " + info.name);
    const auto rank = header.read_number<uint32_t>();
    if (rank > 4) header.throw_corrupt("has {} dimensions, but the maximum is 4", rank);
    for (uint32_t i = 0; i < rank; ++i) info.shape.push_back(header.read_number<int64_t>());
    if (rank == 0) info.shape = {1};
    // llama.cpp's C++ tools pad every shape to four dimensions.
    while (info.shape.size() > 1 && info.shape.back() == 1) info.shape.pop_back();
    info.type = to_block_type(header.read_number<uint32_t>(), info.name + " in " + header.get_path());
    info.offset = header.read_number<uint64_t>();
    if (info.offset % alignment != 0 || info.offset >> 62 != 0)
        header.throw_corrupt("has the invalid offset {} (the alignment is {})", info.offset, alignment);
    return info;
}

/// Overlapping tensors imply a wrong shape, type or offset, and would let a small file use unbounded memory.
void reject_overlaps(const HeaderReader& header, const std::vector<TensorInfo>& infos, const Checkpoint& shard) {
    std::vector<size_t> order(infos.size());
    for (size_t i = 0; i < order.size(); ++i) order[i] = i;
    std::sort(order.begin(), order.end(), [&](size_t a, size_t b) { return infos[a].offset < infos[b].offset; });
    for (size_t i = 1; i < order.size(); ++i) {
        const Tensor& previous = shard.tensors[order[i - 1]];
        if (infos[order[i - 1]].offset + previous.size_bytes() <= infos[order[i]].offset) continue;
        throw_error("{} is corrupt: tensor {} ({} {}) overlaps tensor {}", header.get_path(), previous.name,
                    get_block_info(previous.type).name, format_shape(previous.shape), infos[order[i]].name);
    }
}

Checkpoint read_gguf_shard(const std::filesystem::path& path) {
    const auto file = std::make_shared<const InputFile>(path);
    const std::string name = path.string();
    HeaderReader header(*file);
    if (file->size() < 4 || std::string_view(header.read_bytes(4), 4) != gguf_magic) throw_not_gguf(*file);
    const auto version = header.read_number<uint32_t>();
    if (version == 2U << 24 || version == 3U << 24) throw_error("{} is big-endian, which is not supported", name);
    if (version != 2 && version != 3) throw_error("{} has GGUF version {}; 2 and 3 are supported", name, version);
    const auto tensor_count = header.read_number<uint64_t>();
    const auto key_count = header.read_number<uint64_t>();
    if (tensor_count > max_gguf_tensors)
        header.throw_corrupt("claims {} tensors, but the limit is {}", tensor_count, max_gguf_tensors);
    if (key_count > max_gguf_keys)
        header.throw_corrupt("claims {} keys, but the limit is {}", key_count, max_gguf_keys);

    Checkpoint shard{.path = path, .files = {path}};
    for (uint64_t i = 0; i < key_count; ++i) {
        header.set_context(std::format("key {} of {}", i + 1, key_count));
        MetadataEntry entry = read_metadata_entry(header);
        if (shard.metadata.contains(entry.key)) header.throw_corrupt("appears twice");
        shard.metadata.set(std::move(entry));
    }
    const int64_t alignment = shard.metadata.find<int64_t>("general.alignment").value_or(gguf_default_alignment);
    if (alignment < 1 || alignment > 1 << 30 || !std::has_single_bit(static_cast<uint64_t>(alignment)))
        throw_error("{} is corrupt: general.alignment must be a power of two, but it is {}", name, alignment);

    std::vector<TensorInfo> infos;
    for (uint64_t i = 0; i < tensor_count; ++i) {
        header.set_context(std::format("tensor {} of {}", i + 1, tensor_count));
        infos.push_back(read_tensor_info(header, alignment));
    }
    const uint64_t data_offset = round_up<uint64_t>(header.get_position(), alignment);
    for (const TensorInfo& info : infos)
        shard.tensors.push_back(make_file_tensor(file, data_offset + info.offset, info.name, info.type, info.shape));
    reject_overlaps(header, infos, shard);
    return shard;
}

std::string format_shard_suffix(int64_t index, int64_t shard_count) {
    return std::format("-{:05}-of-{:05}.gguf", index + 1, shard_count);
}

Checkpoint merge_shards(const Checkpoint& opened, int64_t shard_count) {
    const std::string path = opened.path.string();
    const auto opened_index = opened.metadata.get<int64_t>("split.no");
    if (shard_count > max_gguf_shards || opened_index < 0 || opened_index >= shard_count)
        throw_error("{} is corrupt: split.no is {} and split.count is {}", path, opened_index, shard_count);
    const std::string suffix = format_shard_suffix(opened_index, shard_count);
    if (!path.ends_with(suffix)) {
        throw_error("{} is shard {} of {}, so its name must end in {} for the other shards to be found", path,
                    opened_index + 1, shard_count, suffix);
    }

    const std::string prefix = path.substr(0, path.size() - suffix.size());
    Checkpoint merged{.path = opened.path};
    for (int64_t index = 0; index < shard_count; ++index) {
        const std::string shard_path = prefix + format_shard_suffix(index, shard_count);
        if (!is_present(shard_path))
            throw_error("shard {} of {} of the split model is missing: {}", index + 1, shard_count, shard_path);
        Checkpoint shard = index == opened_index ? opened : read_gguf_shard(shard_path);
        if (shard.metadata.find<int64_t>("split.no") != index ||
            shard.metadata.find<int64_t>("split.count") != shard_count) {
            throw_error("{} is not shard {} of {}: its split.no or split.count does not match", shard_path, index + 1,
                        shard_count);
        }
        if (index == 0) merged.metadata = std::move(shard.metadata);
        merged.tensors.append_range(shard.tensors);
        merged.files.emplace_back(shard_path);
    }
    const int64_t tensor_count = std::ssize(merged.tensors);
    const int64_t expected_count = merged.metadata.find<int64_t>("split.tensors.count").value_or(tensor_count);
    if (tensor_count != expected_count) {
        throw_error("the shards of {} contain {} tensors, not {}; are they from different downloads?", path,
                    tensor_count, expected_count);
    }
    return merged;
}

}  // namespace

Checkpoint read_gguf(const std::filesystem::path& path) {
    Checkpoint model = read_gguf_shard(path);
    const int64_t shard_count = model.metadata.find<int64_t>("split.count").value_or(0);
    if (shard_count > 1) model = merge_shards(model, shard_count);
    for (const char* key : {"split.no", "split.count", "split.tensors.count"}) model.metadata.erase(key);

    std::unordered_set<std::string_view> names;
    for (const Tensor& tensor : model.tensors) {
        if (!names.insert(tensor.name).second)
            throw_error("{} is corrupt: tensor {} appears twice", path.string(), tensor.name);
    }
    return model;
}

}  // namespace runnel
