#include "kernels/copy.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <string_view>

#include "check.h"
#include "kernels/gather.h"
#include "kernels/system.h"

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

void gather_and_scatter_equal_a_plain_loop() {
  std::mt19937_64 random(4);
  for (int round = 0; round < 300; ++round) {
    const uint64_t block_size = 1 + random() % 5, all_heads = 1 + random() % 3;
    const uint64_t heads = 1 + random() % all_heads, width = 1 + random() % 300;
    const bool heads_first = random() % 2;
    const uint64_t block = block_size * all_heads * width + random() % 2 * 7;
    const uint64_t token = heads_first ? width : all_heads * width;
    const uint64_t head = heads_first ? block_size * width : width;
    std::vector<uint64_t> blocks(4);
    std::iota(blocks.begin(), blocks.end(), 0);
    if (random() % 2) std::ranges::shuffle(blocks, random);
    const uint64_t first = random() % (4 * block_size);
    const Tokens tokens{blocks, block_size, first, random() % (4 * block_size - first + 1)};

    const Bytes cache = random_bytes(8 * block, random());
    Bytes packed, scattered(cache.size());
    for (uint64_t tensor : {uint64_t{0}, 4 * block}) {
      for (uint64_t t = first; t < first + tokens.count; ++t) {
        for (uint64_t i = 0; i < heads * width; ++i) {
          const uint64_t at = tensor + blocks[t / block_size] * block + t % block_size * token +
                              i / width * head + i % width;
          packed.push_back(scattered[at] = cache[at]);
        }
      }
    }
    const auto layouts = [&](const Bytes& memory) {
      const uint64_t at = address_of(memory.data());
      return std::vector<TokenLayout>{{at, block, token, head, heads, width},
                                      {at + 4 * block, block, token, head, heads, width}};
    };
    Bytes staging(packed.size()), other(cache.size());
    copy_tokens(true, address_of(staging.data()), layouts(cache), tokens);
    CHECK(staging == packed);
    copy_tokens(false, address_of(staging.data()), layouts(other), tokens);
    CHECK(other == scattered);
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
  RUN(gather_and_scatter_equal_a_plain_loop());
}
