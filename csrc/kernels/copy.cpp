#include "kernels/copy.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels/system.h"

namespace pdkv {
namespace {

constexpr size_t kLine = 64;
constexpr size_t kPrefetchDistance = 4096;
// Below this, the partial lines at the two ends cost more than streaming saves.
constexpr size_t kSmallestStream = 256;

void copy_portable(std::byte* to, const std::byte* from, size_t size, const std::byte* next) {
  __builtin_prefetch(next);
  std::memcpy(to, from, size);
}

// The shape of every vector kernel: `CopyLine` moves one cache line to an aligned destination.
template <void CopyLine(std::byte*, const std::byte*)>
[[gnu::always_inline]] inline void copy_lines(std::byte* to, const std::byte* from, size_t size,
                                              const std::byte* next) {
  if (size < kSmallestStream) return copy_portable(to, from, size, next);
  size_t at = -address_of(to) % kLine;  // the bytes before the first aligned line
  if (at > 0) std::memcpy(to, from, at);
  const size_t distance = std::min(size, kPrefetchDistance);
  for (; at + kLine <= size; at += kLine) {
    const size_t ahead = at + distance;
    const uint64_t wanted =
        ahead < size ? address_of(from) + ahead : address_of(next) + (ahead - size);
    __builtin_prefetch(pointer(wanted), 0, 2);
    CopyLine(to + at, from + at);
  }
  if (at < size) std::memcpy(to + at, from + at, size - at);
}

#if defined(__x86_64__)

[[gnu::target("avx2")]] inline void line_avx2(std::byte* to, const std::byte* from) {
  const __m256i low = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  const __m256i high = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + 32));
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), low);
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to + 32), high);
}

[[gnu::target("avx2"), gnu::flatten]] void copy_avx2(std::byte* to, const std::byte* from,
                                                     size_t size, const std::byte* next) {
  copy_lines<line_avx2>(to, from, size, next);
}

#elif defined(__aarch64__)

inline void line_neon(std::byte* to, const std::byte* from) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(from);
  // There is no intrinsic for the non-temporal store.
  asm volatile("stnp %q1, %q2, [%0]\n\tstnp %q3, %q4, [%0, #32]"
               :
               : "r"(to), "w"(vld1q_u8(bytes)), "w"(vld1q_u8(bytes + 16)),
                 "w"(vld1q_u8(bytes + 32)), "w"(vld1q_u8(bytes + 48))
               : "memory");
}

void copy_neon(std::byte* to, const std::byte* from, size_t size, const std::byte* next) {
  copy_lines<line_neon>(to, from, size, next);
}

#endif

// Orders the streaming stores before whatever announces that they are done.
void fence() {
#if defined(__x86_64__)
  _mm_sfence();
#elif defined(__aarch64__)
  asm volatile("dmb ish" ::: "memory");
#endif
}

}  // namespace

std::span<const Kernel> kernels() {
  static constexpr Kernel kAll[] = {
#if defined(__x86_64__)
      {"avx2", copy_avx2},
#elif defined(__aarch64__)
      {"neon", copy_neon},
#endif
      {"portable", copy_portable},
  };
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2")) return std::span(kAll).subspan(1);
#endif
  return kAll;
}

Copier::~Copier() {
  if (size_ > 0) kernel_.copy(to_, from_, size_, from_);
  fence();
}

}  // namespace pdkv
