#include "pump/quantiser.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

namespace pdkv {
namespace {

constexpr float kLargestFloat16 = 65504;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

float from_float16(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7FFFu;
  const float sign = bits & 0x8000u ? -1.0f : 1.0f;
  if (magnitude > 0x7C00u) return std::numeric_limits<float>::quiet_NaN();
  if (magnitude == 0x7C00u) return sign * kInfinity;
  // Moved into a float's fields, the bits lack only the difference of the two exponents' biases.
  return sign * std::bit_cast<float>(magnitude << 13) * 0x1p112f;
}

float load(Float type, const std::byte* from) {
  if (type == Float::kFloat32) {
    float value;
    std::memcpy(&value, from, sizeof(value));
    return value;
  }
  uint16_t bits;
  std::memcpy(&bits, from, sizeof(bits));
  return type == Float::kFloat16 ? from_float16(bits) : std::bit_cast<float>(uint32_t{bits} << 16);
}

// Rounds to the nearest float whose last `dropped` bits are 0, and ties to the even one.
float without_bits(float value, uint32_t dropped) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t rounded = bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1);
  return std::bit_cast<float>(rounded >> dropped << dropped);
}

// The tiniest float16 numbers come out too exact, but by less than could change an int8.
float rounded_to(Float type, float value) {
  if (type == Float::kFloat32 || std::isnan(value)) return value;
  if (type == Float::kBfloat16) return without_bits(value, 16);
  const float rounded = without_bits(value, 13);
  return std::abs(rounded) > kLargestFloat16 ? std::copysign(kInfinity, value) : rounded;
}

}  // namespace

void Quantiser::apply(std::span<const std::byte> rows, uint64_t row_values, std::byte* into) const {
  const uint64_t step = bytes_in(values);
  for (uint64_t row = 0; row < rows.size(); row += row_values * step) {
    for (uint64_t at = 0; at < row_values; ++at) {
      float value = rounded_to(arithmetic, load(values, &rows[row + at * step]) * multipliers[at]);
      if (offsets) value = rounded_to(arithmetic, value + offsets[at]);
      const float whole = std::isnan(value) ? 0 : std::rint(std::clamp(value, -128.0f, 127.0f));
      *into++ = static_cast<std::byte>(static_cast<int8_t>(whole));
    }
  }
}

}  // namespace pdkv
