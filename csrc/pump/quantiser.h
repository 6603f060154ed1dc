// Turns floats into int8 by fixed numbers, for a reader whose cache is quantised.
//
// A value becomes clamp(round(value * multiplier + offset), -128, 127), with ties going to the even
// number. The product and the sum are each rounded to the type of the arithmetic first. That is
// what torch does, and so what an engine does to the tokens that it computes itself.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace pdkv {

// The numbers are places in FLOATS, in pdkv/cache/layout.py.
enum class Float : uint8_t { kFloat32, kFloat16, kBfloat16 };

inline constexpr uint64_t bytes_in(Float type) { return type == Float::kFloat32 ? 4 : 2; }

struct Quantiser {
  Float values = Float::kFloat32, arithmetic = Float::kFloat32;
  const float* multipliers = nullptr;  // one for each value of a row
  const float* offsets = nullptr;      // likewise; null if they are all 0

  explicit operator bool() const { return multipliers != nullptr; }

  // The quantiser of a row without its first `count` values.
  Quantiser after(uint64_t count) const {
    return {values, arithmetic, multipliers + count, offsets ? offsets + count : nullptr};
  }

  // Quantises whole rows of `row_values` each, on the host. A NaN becomes 0.
  void apply(std::span<const std::byte> rows, uint64_t row_values, std::byte* into) const;
};

}  // namespace pdkv
