#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <ranges>
#include <span>
#include <type_traits>

struct evp_md_ctx_st;

namespace runnel {

using Sha256 = std::array<uint8_t, 32>;

/// Computes a SHA-256 or SHA-1 digest incrementally.
class Hasher {
public:
    enum class Algorithm { sha256, sha1 };

    explicit Hasher(Algorithm algorithm = Algorithm::sha256);

    Hasher& add_bytes(std::span<const std::byte> bytes);

    /// Adds scalars and ranges. Each range is prefixed with its length, so the encoding is unambiguous.
    template <typename... Values>
    Hasher& add(const Values&... values) {
        (add_value(values), ...);
        return *this;
    }

    /// Returns the digest. A SHA-1 digest is padded with zeros to 32 bytes.
    Sha256 finish();

private:
    template <typename Value>
    void add_value(const Value& value) {
        if constexpr (std::ranges::contiguous_range<Value>) {
            static_assert(std::has_unique_object_representations_v<std::ranges::range_value_t<Value>>);
            add_value(uint64_t{std::size(value)});
            add_bytes(std::as_bytes(std::span(value)));
        } else {
            static_assert(std::is_scalar_v<Value> && !std::is_pointer_v<Value>);
            add_bytes(std::as_bytes(std::span(&value, 1)));
        }
    }

    std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

using Checksum = std::array<uint8_t, 16>;

/// Returns the GMAC of `bytes` (less than 2 GiB) under an all-zero key. GMAC is several times faster than SHA-256 and
/// detects accidental corruption as reliably, but not deliberate tampering.
Checksum compute_checksum(std::span<const std::byte> bytes);

}  // namespace runnel
