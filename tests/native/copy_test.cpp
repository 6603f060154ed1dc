#include "kernels/copy.h"

#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <string_view>

#include "caches.h"
#include "pump/copier.h"

using namespace pdkv;

namespace {

void the_vector_kernel_comes_first() {
#if defined(__aarch64__)
  CHECK(std::string_view(kernels().front().name) == "neon");
#elif defined(__x86_64__)
  CHECK((std::string_view(kernels().front().name) == "avx2") == !!__builtin_cpu_supports("avx2"));
#endif
  CHECK(std::string_view(kernels().back().name) == "portable");
}

void equals_memcpy_at_every_alignment_and_length(const Kernel& kernel) {
  constexpr size_t kMargin = 128;
  const Bytes source = random_bytes(9000, 1), background = random_bytes(9000, 2);
  Bytes got = background, want = background;
  const auto attempt = [&](size_t to, size_t from, size_t size) {
    Copier(kernel).add(&got[kMargin + to], &source[from], size);
    std::memcpy(&want[kMargin + to], &source[from], size);
    const size_t around = to + size + 2 * kMargin;
    CHECK(std::memcmp(got.data(), want.data(), around) == 0);
    std::memcpy(got.data(), background.data(), around);
    std::memcpy(want.data(), background.data(), around);
  };
  for (size_t to = 0; to < 64; ++to) {
    for (size_t size = 0; size <= 600; ++size) {
      for (size_t from : {size_t{0}, to, (to + size) % 64}) attempt(to, from, size);
    }
    for (size_t from = 0; from < 64; ++from) {
      for (size_t size : {255U, 256U, 321U, 4096U, 8255U}) attempt(to, from, size);
    }
  }
}

void touches_nothing_beyond_either_end(const Kernel& kernel) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  auto* memory = static_cast<std::byte*>(
      mmap(nullptr, 5 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  std::byte *from = memory + page, *to = memory + 3 * page;
  CHECK(mprotect(from, page, PROT_READ | PROT_WRITE) == 0);
  CHECK(mprotect(to, page, PROT_READ | PROT_WRITE) == 0);
  std::ranges::copy(random_bytes(page, 3), from);
  for (size_t size = 1; size <= 1024; ++size) {
    kernel.copy(to, from + page - size, size, memory);
    CHECK(std::memcmp(to, from + page - size, size) == 0);
    kernel.copy(to + page - size, from, size, nullptr);
    CHECK(std::memcmp(to + page - size, from, size) == 0);
  }
  munmap(memory, 5 * page);
}

void merges_only_pieces_that_are_contiguous_on_both_sides() {
  static std::vector<size_t> sizes;
  const Kernel recorder{"recorder", [](std::byte*, const std::byte*, size_t size,
                                       const std::byte*) { sizes.push_back(size); }};
  Bytes to(100), from(100);
  {
    Copier copier(recorder);
    copier.add(&to[0], &from[0], 10);
    copier.add(&to[10], &from[10], 5);
    copier.add(&to[15], &from[20], 7);
    copier.add(&to[30], &from[27], 3);
  }
  CHECK((sizes == std::vector<size_t>{15, 7, 3}));
}

void gather_scatter_and_zero_equal_a_plain_loop() {
  Dice dice(4);
  for (int round = 0; round < 300; ++round) {
    const Shape shape = Shape::random(dice);
    TestCache cache(shape, dice);
    const Selection selection = random_selection(shape, dice);
    const std::vector<std::byte*> places = cache.places_of(selection);
    const std::vector<Bytes> before = cache.allocations;
    const auto after_writing = [&](const Bytes& bytes) {
      for (size_t at = 0; at < places.size(); ++at) *places[at] = bytes[at];
      const std::vector<Bytes> after = cache.allocations;
      cache.restore(before);
      return after;
    };
    const Bytes other = random_bytes(places.size(), dice.any());
    const auto scattered = after_writing(other), zeroed = after_writing(Bytes(places.size()));

    Bytes staging(places.size());
    HostCopier copier(cache.map, address_of(staging.data()), staging.size());
    CHECK(copier.copy_all(selection, 1, /*gather=*/true).value().code == EINVAL);
    CHECK(!copier.copy_all(selection, 0, /*gather=*/true));
    CHECK(staging == cache.stream_of(selection));
    std::ranges::copy(other, staging.begin());
    CHECK(!copier.copy_all(selection, 0, /*gather=*/false));
    CHECK(cache.allocations == scattered);
    CHECK(!copier.zero({selection}));
    CHECK(cache.allocations == zeroed);
  }
}

// A fused multiply and add, which compilers use on aarch64 unless told not to, would give 1.
void a_product_is_rounded_before_the_offset_is_added() {
  const std::vector<float> value{4097}, multiplier{4097}, offset{-4097.0f * 4097.0f};
  const Quantiser quantiser{Float::kFloat32, Float::kFloat32, multiplier.data(), offset.data()};
  std::byte result{0xEE};
  quantiser.apply(std::as_bytes(std::span(value)), 1, &result);
  CHECK(result == std::byte{0});
}

void a_quantising_gather_equals_a_plain_loop() {
  Dice dice(5);
  for (int round = 0; round < 300; ++round) {
    Shape shape = Shape::random(dice);
    shape.width = dice.among({2, 8, 32});
    TestCache cache(shape, dice);
    const uint64_t head_values = shape.lanes * shape.width / 2;
    std::vector<float> multipliers(shape.heads * head_values);
    for (float& each : multipliers) each = static_cast<float>(dice.between(1, 100));
    for (TensorPlace& place : cache.map) {
      place.quantiser = {Float::kBfloat16, Float::kFloat32, multipliers.data()};
    }
    Selection selection = random_selection(shape, dice);
    const Bytes floats = cache.stream_of(selection);
    Bytes right;
    for (Cut& cut : selection.cuts) {
      cut.quantised = 1;
      for (uint64_t at = 0; at < selection.count * cut.heads * head_values; ++at) {
        float value = 0;
        std::memcpy(reinterpret_cast<std::byte*>(&value) + 2, &floats[2 * right.size()], 2);
        value *= multipliers[cut.head * head_values + at % (cut.heads * head_values)];
        const float whole = std::fmax(-128.0f, std::fmin(127.0f, std::nearbyint(value)));
        right.push_back(static_cast<std::byte>(std::isnan(value) ? 0 : static_cast<int>(whole)));
      }
    }
    Bytes staging(right.size());
    HostCopier copier(cache.map, address_of(staging.data()), staging.size());
    CHECK(!copier.copy_all(selection, 0, /*gather=*/true));
    CHECK(staging == right);
    const std::string fetched = std::get<0>(copier.fetch({selection})).front();
    CHECK(std::ranges::equal(std::as_bytes(std::span(fetched)), right));
  }
}

}  // namespace

int main() {
  RUN(the_vector_kernel_comes_first());
  for (const Kernel& kernel : kernels()) {
    std::printf("with the %s kernel:\n", kernel.name);
    RUN(equals_memcpy_at_every_alignment_and_length(kernel));
    RUN(touches_nothing_beyond_either_end(kernel));
  }
  RUN(merges_only_pieces_that_are_contiguous_on_both_sides());
  RUN(gather_scatter_and_zero_equal_a_plain_loop());
  RUN(a_product_is_rounded_before_the_offset_is_added());
  RUN(a_quantising_gather_equals_a_plain_loop());
}
