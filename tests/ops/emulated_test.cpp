#include "ops/cpu/isa/portable.h"
#include "ops/cpu/kernels/table.h"
#include "ops/fixture.h"

namespace runnel {

struct EmulatedAvx512Vnni : cpu::Portable<16> {
    static constexpr const char* name = "emulated-512-vnni";
    static constexpr int int8_tile_rows = 2;
    static constexpr int int16_tile_rows = 3;
    static constexpr int paired_tile_rows = 3;
    static constexpr int float_tile_rows = 2;
    static constexpr bool has_int32_sums = true;
    static constexpr bool has_fast_int16 = true;

    static Int dot_int8(Int sums, Int weights, Int x) {
        for (int shift = 0; shift < 32; shift += 8) sums += (weights >> shift & 0xFF) * (x << (24 - shift) >> 24);
        return sums;
    }

    static Int widen_sums(Int sums, Int factor) { return sums * factor; }
};

const cpu::Kernels emulated_kernels = cpu::make_kernels<EmulatedAvx512Vnni>();

TEST(KernelSelection, HonorsRunnelIsaVariable) {
    setenv("RUNNEL_ISA", "portable", 1);
    EXPECT_EQ(cpu::select_kernels().name, "portable");
    setenv("RUNNEL_ISA", "unknown", 1);
    EXPECT_THROW(cpu::select_kernels(), std::runtime_error);
    unsetenv("RUNNEL_ISA");
    EXPECT_EQ(&cpu::select_kernels(), cpu::list_supported_kernels().front());
}

}  // namespace runnel
