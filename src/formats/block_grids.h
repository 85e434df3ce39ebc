#pragma once

#include <array>
#include <cstdint>

/// The IQ1 to IQ3 types store consecutive weights as the index of a grid point. A point has one byte per weight, in
/// little-endian order, that holds the weight's level: 0 to 2 for IQ1 and IQ2, and 0 to 7 for IQ3.
namespace runnel::grid {

extern const std::array<uint64_t, 2048> iq1;
extern const std::array<uint64_t, 256> iq2_xxs;
extern const std::array<uint64_t, 512> iq2_xs;
extern const std::array<uint64_t, 1024> iq2_s;
extern const std::array<uint32_t, 256> iq3_xxs;
extern const std::array<uint32_t, 512> iq3_s;

}  // namespace runnel::grid
