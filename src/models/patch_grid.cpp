#include "models/patch_grid.h"

#include <cmath>

#include "image/resample.h"

namespace runnel {

std::vector<float> PatchGrid::extract_pixels(PatchRange patches) const {
    const int patch_size = weights.patch_size;
    std::vector<float> values(size_t{3} * patch_size * patch_size * patches.count);
    float* destination = values.data();
    for (int patch = patches.first; patch < patches.first + patches.count; ++patch) {
        for (int channel = 0; channel < 3; ++channel) {
            const float mean = 255 * weights.pixel_mean[channel];
            const float std_dev = 255 * weights.pixel_std[channel];
            for (int y = patch / column_count * patch_size; y < (patch / column_count + 1) * patch_size; ++y) {
                const uint8_t* const line =
                    &tile.rgb[3 * (size_t{1} * y * tile.width + patch % column_count * patch_size) + channel];
                for (int x = 0; x < patch_size; ++x) *destination++ = (line[3 * x] - mean) / std_dev;
            }
        }
    }
    return values;
}

std::vector<float> PatchGrid::interpolate_positions(PatchRange patches) const {
    std::vector<float> values(static_cast<size_t>(patches.count) * weights.hidden_size);
    const Rows out{values.data(), patches.count, weights.hidden_size};
    const int table_size = weights.position_grid_size;
    const ConstRows table{weights.position_embeddings.data(), table_size * table_size, weights.hidden_size};
    const auto x_windows = compute_filter_windows(table_size, column_count, ResampleFilter::Bilinear);
    const auto y_windows = compute_filter_windows(table_size, row_count, ResampleFilter::Bilinear);
    for (int row = 0; row < patches.count; ++row) {
        const FilterWindow& x = x_windows[(patches.first + row) % column_count];
        const FilterWindow& y = y_windows[(patches.first + row) / column_count];
        const std::span<float> sum = out[row];
        for (int i = 0; i < std::ssize(y.weights); ++i) {
            for (int j = 0; j < std::ssize(x.weights); ++j) {
                const auto weight = static_cast<float>(y.weights[i] * x.weights[j]);
                const std::span<const float> position = table[(y.first + i) * table_size + x.first + j];
                for (size_t e = 0; e < sum.size(); ++e) sum[e] += weight * position[e];
            }
        }
    }
    return values;
}

std::vector<float> PatchGrid::compute_rope_angles(PatchRange patches) const {
    const size_t pair_count = 2 * weights.rope_frequencies.size();
    std::vector<float> values(2 * pair_count * patches.count);
    for (int row = 0; row < patches.count; ++row) {
        float* cosine = values.data() + 2 * pair_count * row;
        for (const int coordinate : {(patches.first + row) / column_count, (patches.first + row) % column_count}) {
            for (const float frequency : weights.rope_frequencies) {
                cosine[pair_count] = std::sin(static_cast<float>(coordinate) * frequency);
                *cosine++ = std::cos(static_cast<float>(coordinate) * frequency);
            }
        }
    }
    return values;
}

}  // namespace runnel
