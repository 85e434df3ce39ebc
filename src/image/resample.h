#pragma once

#include <vector>

#include "image/image.h"

namespace runnel {

enum class ResampleFilter { Bilinear, Bicubic };

/// The filter for one output sample, which is the sum of weights[j] * input[first + j]. The weights sum to 1.
struct FilterWindow {
    int first = 0;
    std::vector<double> weights;
};

/// Returns the antialiasing filter window of each output sample, for resizing one axis.
std::vector<FilterWindow> compute_filter_windows(int input_size, int output_size, ResampleFilter filter);

/// Resizes `image` to `width` x `height`. The result is bit-identical to torchvision's antialiased 8-bit resize.
Image resize_image(const Image& image, int width, int height, ResampleFilter filter);

}  // namespace runnel
