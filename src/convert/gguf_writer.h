#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "convert/output_file.h"
#include "convert/row_chunks.h"
#include "formats/imatrix.h"
#include "formats/metadata.h"

namespace runnel {

/// Writes metadata and tensors as one GGUF version 3 file. Tensor offsets are computed first, so that threads can
/// convert and write rows concurrently, and the output does not depend on the thread count.
class GgufWriter {
public:
    /// `types` holds the output type of each tensor.
    GgufWriter(const Metadata& metadata, std::span<const Tensor> tensors, std::vector<BlockType> types);

    const std::vector<BlockType>& get_types() const { return types_; }
    uint64_t get_file_size() const { return header_.size() + data_size_; }

    /// `file` must be reserved to get_file_size(), and `tensors` must have the shapes passed to the constructor. Copies
    /// tensors that already have their output type. Uses `importance` to quantize the tensors that it covers.
    void write(const OutputFile& file, std::span<const Tensor> tensors, const ImportanceMatrix& importance,
               ThreadPool& pool, const ProgressCallback& progress) const;

private:
    std::vector<BlockType> types_;
    std::vector<uint64_t> offsets_;  ///< relative to the end of the header
    std::string header_;             ///< includes the alignment padding
    uint64_t data_size_ = 0;
};

}  // namespace runnel
