#include "convert/gguf_writer.h"

#include "base/arithmetic.h"
#include "formats/block_search.h"
#include "formats/gguf.h"

namespace runnel {
namespace {

constexpr uint32_t output_gguf_version = 3;

template <typename T>
void append_number(std::string& header, T number) {
    header.append(reinterpret_cast<const char*>(&number), sizeof number);
}

void append_string(std::string& header, const std::string& text) {
    append_number<uint64_t>(header, text.size());
    header += text;
}

void append_entry(std::string& header, const MetadataEntry& entry) {
    append_string(header, entry.key);
    if (entry.is_array) append_number(header, ValueType::Array);
    append_number(header, entry.type);
    if (entry.is_array) append_number(header, entry.count);
    header.append(entry.bytes.begin(), entry.bytes.end());
}

/// `importance` holds one row of column weights per matrix (expert) of `tensor`.
void quantize_by_importance(const Tensor& tensor, BlockType type, std::span<const float> importance,
                            const RowChunk& chunk, std::byte* blocks) {
    const int64_t column_count = tensor.count_columns();
    const int64_t rows_per_matrix = tensor.count_rows() / (std::ssize(importance) / column_count);
    for (int64_t row = 0; row < std::ssize(chunk.values) / column_count; ++row) {
        quantize_by_search(type, chunk.values.subspan(row * column_count, column_count),
                           importance.subspan((chunk.first_row + row) / rows_per_matrix * column_count, column_count),
                           blocks + row * get_stored_size(type, column_count));
    }
}

}  // namespace

GgufWriter::GgufWriter(const Metadata& metadata, std::span<const Tensor> tensors, std::vector<BlockType> types)
    : types_(std::move(types)), header_(gguf_magic) {
    const uint64_t alignment = metadata.find<int64_t>("general.alignment").value_or(gguf_default_alignment);
    append_number(header_, output_gguf_version);
    append_number<uint64_t>(header_, tensors.size());
    append_number<uint64_t>(header_, metadata.get_entries().size());
    for (const MetadataEntry& entry : metadata.get_entries()) append_entry(header_, entry);
    for (size_t t = 0; t < tensors.size(); ++t) {
        const Tensor& tensor = tensors[t];
        append_string(header_, tensor.name);
        append_number<uint32_t>(header_, tensor.shape.size());
        for (const int64_t size : tensor.shape) append_number(header_, size);
        append_number(header_, types_[t]);
        append_number(header_, data_size_);
        offsets_.push_back(data_size_);
        const uint64_t tensor_bytes = get_stored_size(types_[t], tensor.count_columns()) * tensor.count_rows();
        data_size_ = round_up<uint64_t>(data_size_ + tensor_bytes, alignment);
    }
    header_.resize(round_up<uint64_t>(header_.size(), alignment));
}

void GgufWriter::write(const OutputFile& file, std::span<const Tensor> tensors, const ImportanceMatrix& importance,
                       ThreadPool& pool, const ProgressCallback& progress) const {
    std::vector<std::vector<std::byte>> encoded(pool.size());
    stream_row_chunks(tensors, pool, progress, [&](const RowChunk& chunk) {
        const Tensor& tensor = tensors[chunk.tensor_index];
        const BlockType type = types_[chunk.tensor_index];
        const uint64_t offset = header_.size() + offsets_[chunk.tensor_index] +
                                chunk.first_row * get_stored_size(type, tensor.count_columns());
        if (type == tensor.type) return file.write(offset, chunk.raw_bytes);

        check_value_range(tensor, type, chunk);
        const std::span<std::byte> blocks =
            get_scratch_span(encoded[chunk.thread_index], get_stored_size(type, std::ssize(chunk.values)));
        if (const auto entry = importance.find(tensor.name); entry != importance.end() && is_quantized(type)) {
            quantize_by_importance(tensor, type, entry->second, chunk, blocks.data());
        } else {
            quantize(type, chunk.values, blocks.data());
        }
        file.write(offset, blocks);
    });
    file.write(0, std::as_bytes(std::span(header_)));  // written last, so a partial file is not valid GGUF
}

}  // namespace runnel
