#include "models/layer_caches.h"

namespace runnel {

std::byte* LayerCaches::reserve_zeroed(size_t bytes) {
    std::byte* const start = storage_.reserve(bytes);
    memory_.fill_zero(start, bytes);
    return start;
}

std::vector<SequenceSlice> LayerCaches::attach_caches(std::vector<SequenceSlice> slices, const Layer& layer) {
    if (const Attention* const attention = layer.get_attention()) {
        size_t page_count = 0;
        for (const SequenceSlice& slice : slices) page_count += ceil_div(slice.row_count, tokens_per_page);
        const size_t page_bytes = attention->kv_layer.get_end_offset();
        std::byte* const storage = reserve_zeroed(page_count * page_bytes);
        page_table_.resize(page_count);
        for (size_t i = 0; i < page_count; ++i) page_table_[i] = storage + i * page_bytes;
        for (size_t first_page = 0; SequenceSlice& slice : slices) {
            slice.page_table = &page_table_[first_page];
            first_page += ceil_div(slice.row_count, tokens_per_page);
        }
    } else if (const Convolution& convolution = *layer.get_convolution(); !convolution.centered_kernel) {
        const ConvRing& ring = convolution.gated.ring;
        const size_t floats_per_slice = ring.offset + size_t{1} * ring.row_count * ring.channel_count;
        auto* const rings = reinterpret_cast<float*>(reserve_zeroed(slices.size() * floats_per_slice * sizeof(float)));
        for (size_t i = 0; i < slices.size(); ++i) slices[i].conv_state = rings + i * floats_per_slice;
    }
    return slices;
}

}  // namespace runnel
