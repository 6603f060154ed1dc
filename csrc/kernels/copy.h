// Copies of many scattered pieces of host memory.
//
// They beat memcpy in two ways. Their stores bypass the CPU's caches, since nobody reads the bytes
// soon. And near the end of one piece they prefetch the next, whose address the CPU cannot guess.
#pragma once

#include <cstddef>
#include <span>

namespace pdkv {

struct Kernel {
  const char* name;
  // `next` is the source of the following piece. It is only prefetched, so it may be anything.
  void (*copy)(std::byte* to, const std::byte* from, size_t size, const std::byte* next);
};

// The kernels that this CPU can run, fastest first.
std::span<const Kernel> kernels();

// Copies a sequence of pieces, merging those that are contiguous on both sides. Each piece is
// copied only when the next is added, so that the kernel can prefetch that one. So the bytes are
// all in place only once the Copier is destroyed.
class Copier {
 public:
  explicit Copier(const Kernel& kernel = kernels().front()) : kernel_(kernel) {}
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;
  ~Copier();

  void add(std::byte* to, const std::byte* from, size_t size) {
    if (to == to_ + size_ && from == from_ + size_) {
      size_ += size;
      return;
    }
    if (size_ > 0) kernel_.copy(to_, from_, size_, from);
    to_ = to;
    from_ = from;
    size_ = size;
  }

 private:
  const Kernel& kernel_;
  std::byte* to_ = nullptr;
  const std::byte* from_ = nullptr;
  size_t size_ = 0;
};

}  // namespace pdkv
