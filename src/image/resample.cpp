#include "image/resample.h"

#include <algorithm>
#include <cmath>

#include "base/request_memory.h"

namespace runnel {
namespace {

double evaluate_filter(ResampleFilter filter, double distance) {
    const double x = std::abs(distance);
    if (filter == ResampleFilter::Bilinear) return std::max(0.0, 1 - x);
    if (x < 1) return (1.5 * x - 2.5) * x * x + 1;  // Keys' cubic with a = -0.5
    return x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

/// The filter windows of one axis in 16-bit fixed point, with as many fraction bits as the largest weight allows.
struct FixedPointAxis {
    struct Window {
        size_t first;
        std::vector<int16_t> weights;
    };

    FixedPointAxis(int input_size, int output_size, ResampleFilter filter) {
        const std::vector<FilterWindow> float_windows = compute_filter_windows(input_size, output_size, filter);
        double max_weight = 0;
        for (const FilterWindow& window : float_windows)
            max_weight = std::max(max_weight, std::ranges::max(window.weights));
        while (0.5 + std::ldexp(max_weight, fraction_bits) >= 32768) --fraction_bits;
        for (const FilterWindow& window : float_windows) {
            auto& weights = windows.emplace_back(Window{static_cast<size_t>(window.first), {}}).weights;
            for (const double weight : window.weights)
                weights.push_back(static_cast<int16_t>(std::lround(std::ldexp(weight, fraction_bits))));
        }
    }

    int fraction_bits = 22;
    std::vector<Window> windows;
};

uint8_t round_to_byte(int32_t sum, int fraction_bits) {
    return static_cast<uint8_t>(std::clamp((sum + (1 << (fraction_bits - 1))) >> fraction_bits, 0, 255));
}

Image allocate_image(int width, int height) {
    charge_memory(size_t{3} * width * height);
    return {width, height, std::vector<uint8_t>(size_t{3} * width * height)};
}

Image resize_width(const Image& image, int width, ResampleFilter filter) {
    const FixedPointAxis axis(image.width, width, filter);
    const int fraction_bits = axis.fraction_bits;
    Image resized = allocate_image(width, image.height);
    uint8_t* out = resized.rgb.data();
    for (size_t y = 0; y < static_cast<size_t>(image.height); ++y) {
        for (const auto& window : axis.windows) {
            const uint8_t* pixel = &image.rgb[3 * (y * image.width + window.first)];
            std::array<int32_t, 3> sums{};
            for (const int16_t weight : window.weights) {
                for (int32_t& sum : sums) sum += weight * *pixel++;
            }
            for (const int32_t sum : sums) *out++ = round_to_byte(sum, fraction_bits);
        }
    }
    return resized;
}

Image resize_height(const Image& image, int height, ResampleFilter filter) {
    const FixedPointAxis axis(image.height, height, filter);
    const int fraction_bits = axis.fraction_bits;
    Image resized = allocate_image(image.width, height);
    uint8_t* out = resized.rgb.data();
    std::vector<int32_t> sums(size_t{3} * image.width);
    for (const auto& window : axis.windows) {
        std::fill(sums.begin(), sums.end(), 0);
        const uint8_t* value = &image.rgb[window.first * sums.size()];
        for (const int16_t weight : window.weights) {
            for (int32_t& sum : sums) sum += weight * *value++;
        }
        for (const int32_t sum : sums) *out++ = round_to_byte(sum, fraction_bits);
    }
    return resized;
}

}  // namespace

std::vector<FilterWindow> compute_filter_windows(int input_size, int output_size, ResampleFilter filter) {
    const double scale = static_cast<double>(input_size) / output_size;
    const double filter_scale = std::max(scale, 1.0);  // downscaling widens the filter, for antialiasing
    const double radius = filter_scale * (filter == ResampleFilter::Bilinear ? 1 : 2);
    std::vector<FilterWindow> windows(output_size);
    for (int i = 0; i < output_size; ++i) {
        FilterWindow& window = windows[i];
        const double center = scale * (i + 0.5);
        window.first = std::max(0, static_cast<int>(std::floor(center - radius + 0.5)));
        const int end = std::min(input_size, static_cast<int>(std::floor(center + radius + 0.5)));
        double weight_sum = 0;
        for (int j = window.first; j < end; ++j) {
            weight_sum += window.weights.emplace_back(evaluate_filter(filter, (j - center + 0.5) * (1 / filter_scale)));
        }
        for (double& weight : window.weights) weight /= weight_sum;
    }
    return windows;
}

Image resize_image(const Image& image, int width, int height, ResampleFilter filter) {
    if (width == image.width) return height == image.height ? image : resize_height(image, height, filter);
    Image resized = resize_width(image, width, filter);
    if (height != image.height) resized = resize_height(resized, height, filter);
    return resized;
}

}  // namespace runnel
