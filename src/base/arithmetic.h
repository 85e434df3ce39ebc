#pragma once

namespace runnel {

// Always inlined, because the linker would keep an arbitrary one of the copies compiled for different instruction sets.
template <typename T>
[[gnu::always_inline]] constexpr T ceil_div(T value, T divisor) {
    return (value + divisor - 1) / divisor;
}

template <typename T>
[[gnu::always_inline]] constexpr T round_up(T value, T multiple) {
    return ceil_div(value, multiple) * multiple;
}

}  // namespace runnel
