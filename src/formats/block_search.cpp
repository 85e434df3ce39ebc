#include "formats/block_search.h"

#include <algorithm>
#include <array>
#include <cassert>
#include <cmath>
#include <utility>
#include <vector>

#include "base/error.h"

// Each SIMD lane fits one group, so no sum crosses lanes. K-quants use two stages: find each group's best real-valued
// scale and offset, then try the nearby values that the block can represent.

namespace runnel {
namespace {

constexpr int lane_count = 4;
using Floats = float __attribute__((vector_size(4 * lane_count)));
using Mask = int __attribute__((vector_size(4 * lane_count)));

Floats broadcast(float value) {
    return Floats{} + value;
}
Floats min_lanes(Floats a, Floats b) {
    return a < b ? a : b;
}
Floats max_lanes(Floats a, Floats b) {
    return a > b ? a : b;
}
Floats abs_lanes(Floats a) {
    return max_lanes(a, -a);
}

/// Returns a / b, or 0 in lanes where b is nearly zero.
Floats divide_or_zero(Floats a, Floats b) {
    return abs_lanes(b) > 1e-30F ? a / b : Floats{};
}

/// Clamps `value` to [low, high] and rounds it to the nearest integer. Returns `low` for NaN.
Floats clamp_and_round(Floats value, float low, float high) {
    constexpr float rounding_bias = 0x1.8p23F;
    return min_lanes(max_lanes(value, broadcast(low)), broadcast(high)) + rounding_bias - rounding_bias;
}

/// Quantization parameters: value = scale * code - offset.
struct QuantParams {
    Floats scale{};
    Floats offset{};
};

/// Tracks the candidate with the lowest error in each lane.
struct BestParams {
    QuantParams params;
    Floats error = broadcast(INFINITY);

    void add_candidate(const QuantParams& candidate, Floats candidate_error) {
        const Mask is_better = candidate_error < error;
        params = {is_better ? candidate.scale : params.scale, is_better ? candidate.offset : params.offset};
        error = is_better ? candidate_error : error;
    }
};

/// Fits lane_count consecutive groups of values.
template <BlockType Type>
class GroupFitter {
public:
    static constexpr int group_size = get_code_range(Type).group_size;
    static constexpr int min_code = get_code_range(Type).min_code;
    static constexpr int max_code = get_code_range(Type).max_code;
    static constexpr bool is_symmetric = min_code < 0;

    /// Loads the groups that start at values[first]. Lanes past the end of `values` are zero.
    void load_groups(std::span<const float> values, std::span<const float> importance, size_t first) {
        const int group_count = static_cast<int>(std::min<size_t>(lane_count, (values.size() - first) / group_size));
        for (int i = 0; i < group_size; ++i) {
            x_[i] = Floats{};
            for (int lane = 0; lane < group_count; ++lane) x_[i][lane] = values[first + lane * group_size + i];
            min_ = min_lanes(min_, x_[i]);
            max_ = max_lanes(max_, x_[i]);
        }
        if (importance.empty()) {
            set_magnitude_weights();
        } else {
            set_importance_weights(importance, first);
        }
        for (int i = 0; i < group_size; ++i) {
            weighted_x_[i] = weight_[i] * x_[i];
            sum_w_ += weight_[i];
            sum_wx_ += weighted_x_[i];
            sum_wxx_ += weighted_x_[i] * x_[i];
        }
    }

    /// Refines candidates slightly finer and coarser than the scale that spans the values, and returns the best.
    QuantParams search_params() const {
        BestParams best;
        if constexpr (is_symmetric) {
            const Floats extreme = max_ > -min_ ? max_ : min_;
            constexpr bool is_q6_k = Type == BlockType::Q6_K;
            const float stride = is_q6_k || min_code < -32 ? 0.5F : -min_code / 40.0F;  // in code units
            for (int step = -8; step <= (is_q6_k ? 2 : 7); ++step)
                refine_params({extreme / (min_code - stride * step), Floats{}}, best);
        } else {
            // Distances of the values beyond each end of the code range, in code units.
            constexpr std::array margins{-0.6F, -0.25F, 0.1F, 0.45F};
            for (const float below : margins) {
                for (const float above : margins) {
                    const Floats scale = (max_ - min_) / (max_code + below + above);
                    refine_params({scale, -min_ - below * scale}, best);
                }
            }
        }
        refine_params(QuantParams(best.params), best);
        return best.params;
    }

    /// Returns the best multipliers of `scale_unit` and `offset_unit` near `ideal`, in [min_factor, max_factor].
    QuantParams quantize_params(const QuantParams& ideal, float scale_unit, float offset_unit, float min_factor,
                                float max_factor) const {
        BestParams best;
        const Floats scales = divide_or_zero(ideal.scale, broadcast(scale_unit));
        const auto try_factors = [&](const QuantParams& factors) {
            best.add_candidate(factors, compute_error({factors.scale * scale_unit, factors.offset * offset_unit}));
        };
        for (const float step : {0.0F, -1.0F, 1.0F}) {
            const Floats factor = clamp_and_round(scales + step, min_factor, max_factor);
            if constexpr (is_symmetric) {
                try_factors({factor, Floats{}});
            } else {
                // Adjusts the offset so that changing the scale keeps the center of the code range fixed.
                const Floats offset = ideal.offset + (factor * scale_unit - ideal.scale) * (max_code / 2.0F);
                const Floats offsets = divide_or_zero(offset, broadcast(offset_unit));
                for (const float side : {-0.5F, 0.5F})
                    try_factors({factor, clamp_and_round(offsets + side, 0, max_factor)});
            }
        }
        return best.params;
    }

    /// Writes code - min_code for each value to the array that `get_codes(lane)` returns.
    void write_codes(const QuantParams& params, const auto& get_codes) const {
        const Floats inverse = divide_or_zero(broadcast(1), params.scale);
        for (int i = 0; i < group_size; ++i) {
            const Mask stored = __builtin_convertvector(quantize_value(i, params, inverse), Mask) - min_code;
            for (int lane = 0; lane < lane_count; ++lane) get_codes(lane)[i] = stored[lane];
        }
    }

private:
    /// Weights outliers more, since they affect a model's output most. Among the weightings tried on a trained model,
    /// this one had the lowest Fisher-weighted error: nearly uniform up to 1.5 times the RMS, then steep.
    void set_magnitude_weights() {
        Floats sum_squares{};
        for (const Floats x : x_) sum_squares += x * x;
        Floats rms{};
        for (int lane = 0; lane < lane_count; ++lane) rms[lane] = std::sqrt(sum_squares[lane] / group_size);
        const Floats inverse_rms = divide_or_zero(broadcast(1), rms);
        for (int i = 0; i < group_size; ++i) {
            const Floats square = (x_[i] * inverse_rms) * (x_[i] * inverse_rms);
            weight_[i] = 1 + 0.03F * square * square;
        }
    }

    /// Normalizes `importance` within each group and adds a floor, so that every value has a nonzero weight.
    void set_importance_weights(std::span<const float> importance, size_t first) {
        weight_.fill(broadcast(1));
        for (int lane = 0; lane < lane_count; ++lane) {
            const std::span<const float> slice =
                importance.subspan((first + lane * group_size) % importance.size(), group_size);
            double total = 0;
            for (const float value : slice) total += value;
            if (total == 0) continue;
            for (int i = 0; i < group_size; ++i)
                weight_[i][lane] = 0.01F + static_cast<float>(slice[i] * (group_size / total));
        }
    }

    Floats quantize_value(int i, const QuantParams& params, Floats inverse_scale) const {
        return clamp_and_round((is_symmetric ? x_[i] : x_[i] + params.offset) * inverse_scale, min_code, max_code);
    }

    Floats compute_error(const QuantParams& params) const {
        const Floats inverse = divide_or_zero(broadcast(1), params.scale);
        Floats sum{};
        for (int i = 0; i < group_size; ++i) {
            const Floats residual = params.scale * quantize_value(i, params, inverse) - (x_[i] + params.offset);
            sum += weight_[i] * residual * residual;
        }
        return sum;
    }

    /// Quantizes the values with `initial`, and adds the least-squares parameters for those codes to `best`.
    void refine_params(const QuantParams& initial, BestParams& best) const {
        const Floats inverse = divide_or_zero(broadcast(1), initial.scale);
        Floats sum_wq{};
        Floats sum_wqq{};
        Floats sum_wqx{};
        for (int i = 0; i < group_size; ++i) {
            const Floats q = quantize_value(i, initial, inverse);
            const Floats wq = weight_[i] * q;
            sum_wq += wq;
            sum_wqq += wq * q;
            sum_wqx += weighted_x_[i] * q;
        }
        QuantParams fit;
        if constexpr (!is_symmetric) {  // stored offsets cannot be negative
            const Floats determinant = sum_w_ * sum_wqq - sum_wq * sum_wq;
            const Floats offset =
                determinant > 0.5F ? (sum_wq * sum_wqx - sum_wqq * sum_wx_) / determinant : initial.offset;
            fit.offset = max_lanes(offset, Floats{});
        }
        const Floats shifted_wqx = sum_wqx + fit.offset * sum_wq;
        fit.scale = divide_or_zero(shifted_wqx, sum_wqq);
        best.add_candidate(fit, sum_wxx_ + fit.offset * (2 * sum_wx_ + fit.offset * sum_w_) - fit.scale * shifted_wqx);
    }

    std::array<Floats, group_size> x_;
    std::array<Floats, group_size> weight_;
    std::array<Floats, group_size> weighted_x_;
    Floats min_{};  ///< at most 0
    Floats max_ = broadcast(-INFINITY);
    Floats sum_w_{};
    Floats sum_wx_{};
    Floats sum_wxx_{};
};

/// Rounds `value` to the nearest half, or away from zero if the nearest is over 0.2% smaller and would clip values.
Half round_scale_to_half(float value) {
    const Half half = float_to_half(value);
    return std::abs(half_to_float(half)) < 0.998F * std::abs(value) ? half + 1 : half;
}

/// Fits up to lane_count single-group blocks, starting at blocks[first].
template <BlockType Type>
void fit_small_blocks(std::span<const float> values, std::span<const float> importance, size_t first,
                      std::span<FittedBlock> blocks) {
    GroupFitter<Type> fitter;
    fitter.load_groups(values, importance, first * GroupFitter<Type>::group_size);
    QuantParams params = fitter.search_params();
    std::array<FittedBlock, lane_count> fitted;
    for (int lane = 0; lane < lane_count; ++lane) {
        fitted[lane].scale = round_scale_to_half(params.scale[lane]);
        fitted[lane].offset = float_to_half(params.offset[lane]);
        params.scale[lane] = fitted[lane].get_scale(0);
        params.offset[lane] = fitted[lane].get_offset(0);
    }
    fitter.write_codes(params, [&](int lane) { return fitted[lane].codes.data(); });
    std::copy_n(fitted.begin(), std::min<size_t>(lane_count, blocks.size() - first), &blocks[first]);
}

/// Fits one K-quant block. The group scale of largest magnitude maps to the larger end of the integer factor range.
template <BlockType Type>
void fit_k_block(std::span<const float> values, std::span<const float> importance, size_t first, FittedBlock& block) {
    constexpr int min_factor = Type == BlockType::Q6_K ? -128 : 0;
    constexpr int max_factor = Type == BlockType::Q6_K ? 127 : 63;
    constexpr int group_size = GroupFitter<Type>::group_size;
    constexpr int set_count = 256 / (group_size * lane_count);
    std::array<GroupFitter<Type>, set_count> fitters;
    std::array<QuantParams, set_count> ideal;
    float max_scale = 0;
    float max_offset = 0;
    for (int set = 0; set < set_count; ++set) {
        fitters[set].load_groups(values, importance, first + set * group_size * lane_count);
        ideal[set] = fitters[set].search_params();
        for (int lane = 0; lane < lane_count; ++lane) {
            if (std::abs(ideal[set].scale[lane]) > std::abs(max_scale)) max_scale = ideal[set].scale[lane];
            max_offset = std::max<float>(max_offset, ideal[set].offset[lane]);
        }
    }

    block.scale = round_scale_to_half(max_scale / (min_factor < 0 ? min_factor : max_factor));
    block.offset = round_scale_to_half(max_offset / max_factor);
    const float scale_unit = half_to_float(block.scale);
    const float offset_unit = half_to_float(block.offset);
    for (int set = 0; set < set_count; ++set) {
        const QuantParams factors =
            fitters[set].quantize_params(ideal[set], scale_unit, offset_unit, min_factor, max_factor);
        fitters[set].write_codes({factors.scale * scale_unit, factors.offset * offset_unit},
                                 [&](int lane) { return &block.codes[(set * lane_count + lane) * group_size]; });
        for (int lane = 0; lane < lane_count; ++lane) {
            block.group_scales[set * lane_count + lane] = static_cast<int8_t>(factors.scale[lane]);
            block.group_offsets[set * lane_count + lane] = static_cast<int8_t>(factors.offset[lane]);
        }
    }
}

template <BlockType Type>
void fit_typed_blocks(std::span<const float> values, std::span<const float> importance, std::span<FittedBlock> blocks) {
    if constexpr (Type == BlockType::Q4_K || Type == BlockType::Q5_K || Type == BlockType::Q6_K) {
        for (size_t b = 0; b < blocks.size(); ++b) fit_k_block<Type>(values, importance, 256 * b, blocks[b]);
    } else {
        for (size_t b = 0; b < blocks.size(); b += lane_count) fit_small_blocks<Type>(values, importance, b, blocks);
    }
}

}  // namespace

void fit_blocks(BlockType type, std::span<const float> values, std::span<const float> importance,
                std::span<FittedBlock> blocks) {
    using enum BlockType;
    assert(values.size() == blocks.size() * get_block_info(type).block_size &&
           importance.size() % get_block_info(type).block_size == 0);
    switch (type) {
        case Q4_0:
            return fit_typed_blocks<Q4_0>(values, importance, blocks);
        case Q5_0:
            return fit_typed_blocks<Q5_0>(values, importance, blocks);
        case Q5_1:
            return fit_typed_blocks<Q5_1>(values, importance, blocks);
        case Q8_0:
            return fit_typed_blocks<Q8_0>(values, importance, blocks);
        case Q4_K:
            return fit_typed_blocks<Q4_K>(values, importance, blocks);
        case Q5_K:
            return fit_typed_blocks<Q5_K>(values, importance, blocks);
        case Q6_K:
            return fit_typed_blocks<Q6_K>(values, importance, blocks);
        default:
            throw_error("scale search does not support block type {}", get_block_info(type).name);
    }
}

void quantize_by_search(BlockType type, std::span<const float> values, std::span<const float> importance,
                        std::byte* blocks) {
    const BlockInfo& info = get_block_info(type);
    const size_t chunk_size = importance.empty() ? size_t{lane_count} * info.block_size : importance.size();
    std::vector<FittedBlock> fitted;
    for (size_t first = 0; first < values.size(); first += chunk_size) {
        const std::span<const float> chunk = values.subspan(first, std::min(chunk_size, values.size() - first));
        fitted.resize(chunk.size() / info.block_size);
        fit_blocks(type, chunk, importance, fitted);
        for (const FittedBlock& block : fitted)
            pack_block(type, block, std::exchange(blocks, blocks + info.block_bytes));
    }
}

}  // namespace runnel
