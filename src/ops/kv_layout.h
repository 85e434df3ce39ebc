#pragma once

#include <cstddef>

#include "base/arithmetic.h"
#include "formats/block_types.h"

namespace runnel {

constexpr int tokens_per_page = 32;
constexpr int max_head_size = 128;

/// The keys or the values of one head in a KV cache page, in a backend-specific order. The head size is padded to a
/// multiple of 32. A Q8_0 slab starts with one float scale per position.
struct KvSlab {
    size_t offset;
    BlockType type;  ///< F16 or Q8_0
};

/// The location of one attention layer's keys and values within every KV cache page.
class KvLayer {
public:
    KvLayer() = default;
    KvLayer(size_t offset, int head_count, int head_size, BlockType key_type, BlockType value_type)
        : offset_(offset),
          head_count_(head_count),
          head_size_(head_size),
          key_type_(key_type),
          value_type_(value_type) {}

    int get_head_count() const { return head_count_; }
    int get_head_size() const { return head_size_; }
    KvSlab get_key_slab(int head) const { return {offset_ + head * get_head_bytes(), key_type_}; }
    KvSlab get_value_slab(int head) const {
        return {get_key_slab(head).offset + get_slab_bytes(key_type_), value_type_};
    }
    size_t get_end_offset() const { return offset_ + head_count_ * get_head_bytes(); }

private:
    size_t get_head_bytes() const { return get_slab_bytes(key_type_) + get_slab_bytes(value_type_); }
    size_t get_slab_bytes(BlockType type) const {
        const size_t padded_head_size = round_up(head_size_, 32);
        return tokens_per_page * (type == BlockType::F16 ? 2 * padded_head_size : padded_head_size + sizeof(float));
    }

    size_t offset_ = 0;
    int head_count_ = 0;
    int head_size_ = 0;
    BlockType key_type_ = BlockType::F16;
    BlockType value_type_ = BlockType::F16;
};

/// Assigns each layer its range of a page. A model and its drafter share one layout, and so one KV cache.
class KvLayout {
public:
    KvLayout() = default;
    KvLayout(BlockType key_type, BlockType value_type) : key_type_(key_type), value_type_(value_type) {}

    KvLayer add_layer(int head_count, int head_size) {
        const KvLayer layer(page_bytes_, head_count, head_size, key_type_, value_type_);
        page_bytes_ = layer.get_end_offset();
        return layer;
    }

    /// New pages must be zeroed, because kernels read unwritten positions before masking them.
    size_t get_page_bytes() const { return page_bytes_; }

private:
    BlockType key_type_ = BlockType::F16;
    BlockType value_type_ = BlockType::F16;
    size_t page_bytes_ = 0;
};

}  // namespace runnel
