#pragma once

#include <map>

#include "models/layer.h"

namespace runnel {

/// The per-patch data of an image whose patches, in row-major order, are the positions of a sequence.
struct ImageContext {
    int grid_width = 0;
    ConstRows rope_angles;  ///< has no columns if the model does not use RoPE
    Rows projections;       ///< the queries, or [B | C | v], of the current layer
};

/// Runs layers on one batch and owns their scratch buffers.
class LayerRunner {
public:
    explicit LayerRunner(Backend& backend) : backend_(backend) {}

    /// If `image` is set, `slices` is one range of its patches.
    void set_slices(std::span<const SequenceSlice> slices, std::optional<ImageContext> image = {});
    const std::vector<SequenceSlice>& get_slices() const { return slices_; }

    /// Adds the layer's output to the residual stream `hidden`, and stores uncached keys and values.
    void run_layer(const Layer& layer, Rows hidden);
    /// The two halves of run_layer().
    void run_mixer(const Layer& layer, Rows hidden);
    void run_feed_forward(const Layer& layer, Rows hidden);
    /// Stores keys and values. For an image, also stores its projections, and must run on all patches first.
    void cache_mixer_inputs(const Layer& layer, Rows hidden);
    void store_kv(MatmulInput x, const Attention& attention);

private:
    /// The angles of one RoPE frequency table for the current slices, computed on first use.
    struct RopeAngles {
        explicit RopeAngles(Memory& memory) : buffer(memory) {}

        RowBuffer buffer;
        std::optional<Rows> rows;
    };

    template <typename Add>
    void add_branch(Rows hidden, const std::optional<RmsNorm>& post_norm, const Add& add);
    MatmulInput normalize_input(ConstRows x, const Norm& norm);
    void project_qkv(MatmulInput x, const Attention& attention, Rows queries);
    void add_attention(ConstRows x, const Norm& norm, const Attention& attention, Rows out);
    void add_convolution(ConstRows x, const Norm& norm, const Convolution& convolution, Rows out);
    AttentionHeads prepare_heads(Rows rows, const std::optional<RmsNorm>& norm, const Attention& attention);

    Backend& backend_;
    std::vector<SequenceSlice> slices_;
    std::optional<ImageContext> image_;
    std::map<std::vector<float>, RopeAngles> angles_;
    RowBuffer normalized_{backend_.get_memory()};
    RowBuffer queries_{backend_.get_memory()};
    RowBuffer keys_{backend_.get_memory()};
    RowBuffer values_{backend_.get_memory()};
    RowBuffer mixed_{backend_.get_memory()};
    RowBuffer gates_{backend_.get_memory()};
    RowBuffer branch_{backend_.get_memory()};
};

}  // namespace runnel
