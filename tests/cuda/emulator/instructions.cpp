#include "instructions.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "base/half.h"

namespace emulator {
namespace {

/// PTX leaves the rounding mode unspecified. Tensor cores are known to truncate, which is also the worst case.
uint32_t truncate_to_float(double sum) {
    constexpr uint64_t extra_mantissa_mask = (uint64_t{1} << 29) - 1;
    return std::bit_cast<uint32_t>(
        static_cast<float>(std::bit_cast<double>(std::bit_cast<uint64_t>(sum) & ~extra_mantissa_mask)));
}

/// A register holds `values_per_register` consecutive values of k; decode(register, i) returns value i.
template <int values_per_register, typename Decode>
void multiply_add(std::array<Operands, lane_count>& operands, const Decode& decode) {
    constexpr int depth = 8 * values_per_register;
    double a[16][depth];
    double b[depth][8];
    for (int lane = 0; lane < lane_count; ++lane) {
        const int group = lane / 4;
        const Operands& registers = operands[lane];
        for (int i = 0; i < values_per_register; ++i) {
            const int k = values_per_register * (lane % 4) + i;
            a[group][k] = decode(registers[4], i);
            a[group + 8][k] = decode(registers[5], i);
            a[group][k + depth / 2] = decode(registers[6], i);
            a[group + 8][k + depth / 2] = decode(registers[7], i);
            b[k][group] = decode(registers[8], i);
            b[k + depth / 2][group] = decode(registers[9], i);
        }
    }
    for (int row = 0; row < 16; ++row) {
        std::array<double, 8> sums{};
        for (int k = 0; k < depth; ++k) {
            for (int column = 0; column < 8; ++column) sums[column] += a[row][k] * b[k][column];
        }
        for (int column = 0; column < 8; ++column) {
            uint32_t& c = operands[4 * (row % 8) + column / 2][2 * (row / 8) + column % 2];
            c = truncate_to_float(sums[column] + std::bit_cast<float>(c));
        }
    }
}

}  // namespace

void vote_any(std::array<Operands, lane_count>& operands) {
    operands.fill({std::ranges::any_of(operands, [](const Operands& lane) { return lane[0] != 0; }) ? 1U : 0U});
}

void shuffle(std::array<Operands, lane_count>& operands) {
    const std::array<Operands, lane_count> inputs = operands;
    for (int lane = 0; lane < lane_count; ++lane) operands[lane] = inputs[inputs[lane][2]];
}

void emulate_mma_tf32(std::array<Operands, lane_count>& operands) {
    multiply_add<1>(operands, [](uint32_t bits, int /*i*/) { return std::bit_cast<float>(bits & 0xFFFFE000); });
}

void emulate_mma_f16(std::array<Operands, lane_count>& operands) {
    multiply_add<2>(operands, [](uint32_t bits, int i) { return runnel::half_to_float(bits >> 16 * i); });
}

void emulate_mma_bf16(std::array<Operands, lane_count>& operands) {
    // Fault injection for the self-test at load time: swaps the two halves of register b0.
    static const bool inject_fault = std::getenv("EMULATED_GPU_FAULT") != nullptr;
    for (Operands& registers : operands) registers[8] = std::rotl(registers[8], inject_fault ? 16 : 0);
    multiply_add<2>(operands, [](uint32_t bits, int i) { return std::bit_cast<float>(bits >> 16 * i << 16); });
}

}  // namespace emulator
