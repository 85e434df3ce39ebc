#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define RUNNEL_HOST_DEVICE __host__ __device__
#else
#define RUNNEL_HOST_DEVICE [[gnu::always_inline]]  // required of functions that CPU kernels call
#endif

// The noise of Gumbel-max sampling: the token with the highest compute_score() is a sample of softmax(logits /
// temperature). Only basic IEEE operations are used, so the host and a device compute the same bits.
namespace runnel::gumbel {

constexpr float min_noise = -3.2F;

RUNNEL_HOST_DEVICE constexpr uint64_t mix_splitmix64(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

/// Returns the key of one row's noise. `attempt` is 0, or 1 after a constraint has rejected the first token.
RUNNEL_HOST_DEVICE constexpr uint64_t make_key(uint64_t seed, uint64_t position, int attempt) {
    constexpr uint64_t golden_gamma = 0x9E3779B97F4A7C15;
    return mix_splitmix64(mix_splitmix64(seed + golden_gamma) + golden_gamma * (2 * position + attempt));
}

/// Returns 32 random bits for `token`. `Bits` is uint32_t or a vector of them. The low half of `key` only shifts the
/// sequence of tokens; the high half enters after a nonlinear round, so two keys never share a part of a sequence.
template <class Bits>
RUNNEL_HOST_DEVICE constexpr Bits hash_token(uint64_t key, Bits token) {
    Bits bits = token * 0x9E3779B9U + static_cast<uint32_t>(key);
    bits = (bits ^ bits >> 16) * 0x85EBCA6BU + static_cast<uint32_t>(key >> 32);
    bits = (bits ^ bits >> 15) * 0xC2B2AE35U;
    return (bits ^ bits >> 16) * 0x27D4EB2FU;
}

/// Returns log((1 + s) / (1 - s)) for |s| < 0.18.
RUNNEL_HOST_DEVICE constexpr float compute_log_ratio(float s) {
    const float square = s * s;
    return s * (2 + square * (2.0F / 3 + square * (2.0F / 5 + square * (2.0F / 7 + square * (2.0F / 9)))));
}

/// Returns log(x) for a positive normal x, as n * log(2) + log(m) with m in [sqrt(1/2), sqrt(2)).
RUNNEL_HOST_DEVICE constexpr float compute_log(float x) {
    constexpr int32_t sqrt_half_bits = 0x3F3504F3;
    const int32_t offset = __builtin_bit_cast(int32_t, x) - sqrt_half_bits;
    const float m = __builtin_bit_cast(float, (offset & 0x7FFFFF) + sqrt_half_bits);
    return static_cast<float>(offset >> 23) * 0x1.62e43p-1F + compute_log_ratio((m - 1) / (m + 1));
}

/// Returns -log(-log(1 - u)) for u = (bits + 1/2) / 2^32, to within 4e-6. The result is in (min_noise, 22.9) and falls
/// as `bits` rises. A rare token wins only with a small u, where a float holds all of `bits`, so every token's
/// probability is resolved to 2^-32.
RUNNEL_HOST_DEVICE constexpr float compute_noise(uint32_t bits) {
    const bool is_small = bits < 1U << 30;
    const float fraction = (static_cast<float>(is_small ? bits : ~bits) + 0.5F) * 0x1p-32F;  // u, or else 1 - u
    return -compute_log(is_small ? compute_log_ratio(fraction / (2 - fraction)) : -compute_log(fraction));
}

/// `max_logit` is the largest logit among the candidates. Subtracting it keeps the noise's precision, and the top score
/// finite, at any positive `temperature`. Equal scores go to the lower token.
RUNNEL_HOST_DEVICE constexpr float compute_score(float logit, float max_logit, float temperature, uint64_t key,
                                                 uint32_t token) {
    return (logit - max_logit) / temperature + compute_noise(hash_token(key, token));
}

}  // namespace runnel::gumbel
