// A plan: the bytes that one pull_blocks call reads, and where they go.
//
// A call reads the same runs of blocks from each of several tensors, so a plan keeps the tensors'
// addresses and the runs, and never lists every read. Its bytes are numbered tensor by tensor, and
// run by run within a tensor. Any part of the call, such as one thread's share or what lands before
// an injected fault, is then just a range of those numbers.
#pragma once

#include <sys/uio.h>

#include <algorithm>
#include <span>
#include <vector>

#include "kernels/system.h"

namespace pdkv::sim {

// Some memory, by its address or by its offset in a tensor.
struct Region {
  uint64_t start, size;

  bool holds(uint64_t address, uint64_t length) const {
    return address >= start && length <= size && address - start <= size - length;
  }
};

// Some of a plan's bytes, by their numbers. `end` is not included.
struct Range {
  uint64_t begin, end;

  uint64_t size() const { return end - begin; }
};

// One side of a call: the same runs, as offsets, in each of several tensors.
class Extents {
 public:
  Extents(std::vector<uint64_t> bases, std::vector<Region> runs);

  std::span<const uint64_t> bases() const { return bases_; }
  std::span<const Region> runs() const { return runs_; }
  uint64_t bytes() const { return starts_.back() * bases_.size(); }
  // The offset just past the furthest run.
  uint64_t reach() const { return reach_; }

 private:
  friend class Cursor;
  std::vector<uint64_t> bases_;
  std::vector<Region> runs_;
  std::vector<uint64_t> starts_;  // each run's first byte number in a tensor, and then the total
  uint64_t reach_ = 0;
};

// Walks the pieces of memory that hold a range of a call's bytes.
class Cursor {
 public:
  Cursor(const Extents& extents, Range range);

  bool done() const { return left_ == 0; }
  // The tensor that the next piece is in.
  size_t tensor() const { return tensor_; }

  Region next() {
    const Region& run = extents_.runs_[run_];
    const Region piece{extents_.bases_[tensor_] + run.start + inside_,
                       std::min(run.size - inside_, left_)};
    left_ -= piece.size;
    inside_ = 0;
    if (++run_ == extents_.runs_.size()) {
      run_ = 0;
      ++tensor_;
    }
    return piece;
  }

 private:
  const Extents& extents_;
  size_t tensor_ = 0;
  size_t run_ = 0;
  uint64_t inside_ = 0;  // bytes of the run that lie before the next piece
  uint64_t left_;        // bytes of the range that are still to come
};

// The first pieces of a range, as many as one vectored system call takes.
class IoVector {
 public:
  // `prefix`, if not empty, is put first, so that one system call moves it and the range.
  IoVector(const Extents& extents, Range range, std::span<std::byte> prefix = {});

  iovec* data() { return pieces_; }
  size_t count() const { return count_; }

 private:
  static constexpr size_t kMostPieces = 1024;  // IOV_MAX
  iovec pieces_[kMostPieces];
  size_t count_ = 0;
};

// The tensors of one registered cache, each of `size` bytes.
struct Tensors {
  std::vector<uint64_t> addresses;
  uint64_t size;
};

// Some consecutive tensors of a cache.
struct Selection {
  const Tensors& tensors;
  uint64_t first, count;
};

// In the library's request, each tensor takes one entry and each run takes two.
inline constexpr uint64_t kMostEntries = 131064;

struct Plan {
  Extents source, destination;

  // Merges neighbours in the given order while both sides step by one, as the library does.
  static Result<Plan> of_blocks(const Selection& from, const Selection& to,
                                std::span<const uint64_t> src_blocks,
                                std::span<const uint64_t> dst_blocks, uint64_t block_bytes);
  // One read of `size` bytes from each tensor.
  static Result<Plan> of_bytes(const Selection& from, const Selection& to, uint64_t src_offset,
                               uint64_t dst_offset, uint64_t size);

  uint64_t bytes() const { return source.bytes(); }
  uint64_t reads() const { return source.bases().size() * source.runs().size(); }
  // Sets every byte of the destination, reading nothing.
  void fill(uint8_t value) const;
};

}  // namespace pdkv::sim
