#pragma once

#include <vector>

#include "ops/backend.h"
#include "ops/cuda/stream.h"

namespace runnel::cuda {

/// Stages the RowMetadata table of a batch. Every layer requests the table; it is rebuilt only if the slices change.
class AttentionMetadata {
public:
    explicit AttentionMetadata(Stream& stream) : stream_(stream) {}

    const RowMetadata* stage_rows(std::span<const SequenceSlice> slices);

private:
    bool is_staged(std::span<const SequenceSlice> slices) const;

    Stream& stream_;
    const RowMetadata* staged_ = nullptr;
    int64_t epoch_ = -1;  ///< the stream's table epoch when staged_ was set
    std::vector<SequenceSlice> slices_;
    std::vector<std::byte*> pages_;  ///< the page tables of all slices, concatenated
    std::vector<RowMetadata> rows_;
};

}  // namespace runnel::cuda
