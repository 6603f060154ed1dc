// The bytes of a staged wave, in the order in which they cross the link.
//
// A selection names some rows of some cuts, where a cut is some heads of one tensor. Its stream is
// the cuts one after another, each packed as [row, head, byte]. Two caches of different layouts
// give the same stream for the same tokens, which is how staging converts between them. A range is
// any stretch of the stream between two boundaries, so each side may cut it as its memory allows.
//
// A cut may be quantised. Its stream then has one int8 for each float of the cache.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <numeric>
#include <vector>

#include "kernels/system.h"
#include "pump/quantiser.h"

namespace pdkv {

// Where one tensor lies, seen as [entry, row, head, width bytes]. An entry is one step of its first
// dimension, and a row is what it keeps for one token. Strides are in bytes.
//
// In the NZ order a head is cut into lanes, each of which has all the entry's rows. Such lanes lie
// just as heads do in the order HND, so they are the `heads` here.
struct TensorPlace {
  uint64_t allocation;  // its number among the cache's allocations
  uint64_t address, entry_stride, row_stride, head_stride;
  uint64_t entries, rows, heads, width;
  uint64_t lanes = 1;     // how many of these heads one head of a cut stands for
  Quantiser quantiser{};  // if its cuts may be quantised

  uint64_t row_bytes() const { return heads * width; }
  bool heads_touch() const { return heads == 1 || head_stride == width; }
  bool rows_touch() const { return heads_touch() && row_stride == row_bytes(); }
};

using CacheMap = std::vector<TensorPlace>;

struct Cut {
  uint32_t tensor, head, heads;
  uint32_t quantised = 0;  // or 1; only a gather may quantise
};

// For each cut, `count` rows from row `first` on, where rows are counted through the listed
// `blocks`. A block is normally one entry of the tensor. If `piece` is not 0, each entry is split
// into blocks of `piece` rows, which are numbered on through all the entries. The last `blank` of
// the `count` rows lie beyond the prompt's end, and a gather puts zeroes in their place.
struct Selection {
  std::vector<Cut> cuts;
  std::vector<uint64_t> blocks;
  uint64_t first = 0, count = 0, piece = 0, blank = 0;
};

// Rows [from, to) of one cut of a stream. `place` is the tensor, narrowed to the cut's heads. It
// has a quantiser only if the cut is quantised.
struct Stretch {
  TensorPlace place;
  uint64_t from, to;
  bool by_head = false;  // a device moves it as it lies: each run of rows as [head, row, bytes]

  uint64_t rows() const { return to - from; }

  // In the stream.
  uint64_t row_bytes() const {
    return place.row_bytes() / (place.quantiser ? bytes_in(place.quantiser.values) : 1);
  }
  uint64_t bytes() const { return rows() * row_bytes(); }
};

class Stream;
using StreamPtr = std::shared_ptr<const Stream>;

class Stream {
 public:
  // Refuses a selection with any byte outside the cache. There is a boundary at the start of each
  // cut, and after every `grain` rows of it. A cut's blank rows must lie within its last grain.
  static Result<StreamPtr> of(const CacheMap& cache, Selection selection, uint64_t grain);

  // The largest grain that divides the selection evenly, with no grain across the edge of a block.
  // It is 1 for a selection that is outside the cache.
  static uint64_t natural_grain(const CacheMap& cache, const Selection& selection);

  const Selection& selection() const { return selection_; }
  uint64_t bytes() const { return starts_.back(); }
  uint64_t block_rows() const { return block_rows_; }

  // The bytes in the largest grain. With so much memory, any part of the stream can be moved.
  uint64_t least_range() const { return least_range_; }

  bool is_boundary(uint64_t position) const;

  // The end of the longest range from `begin` that has at most `most` bytes; or, if no range is so
  // short, the next boundary.
  uint64_t range_end(uint64_t begin, uint64_t most) const;

  // The stream's bytes [begin, end), cut by cut.
  std::vector<Stretch> stretches(uint64_t begin, uint64_t end) const;

  // The most rows n for which the stretch splits into runs of n rows that each lie in one block.
  uint64_t rows_together(const Stretch& stretch) const {
    return std::gcd(block_rows_, std::gcd(selection_.first + stretch.from, stretch.rows()));
  }

  // Calls `visit(offset, rows)` for each run of at most `most` rows that lies in one block. The
  // offset is in bytes from the stretch's address.
  template <class Visit>
  void for_each_run(const Stretch& stretch, uint64_t most, Visit visit) const {
    const TensorPlace& place = stretch.place;
    uint64_t block = (selection_.first + stretch.from) / block_rows_;
    uint64_t row = (selection_.first + stretch.from) % block_rows_;
    for (uint64_t left = stretch.rows(); left > 0; ++block, row = 0) {
      const uint64_t start = selection_.blocks[block] * block_rows_;
      const uint64_t offset =
          start / place.rows * place.entry_stride + start % place.rows * place.row_stride;
      while (left > 0 && row < block_rows_) {
        const uint64_t rows = std::min({most, block_rows_ - row, left});
        visit(offset + row * place.row_stride, rows);
        row += rows;
        left -= rows;
      }
    }
  }

 private:
  size_t cut_at(uint64_t position) const;
  uint64_t row_bytes(size_t cut) const {
    return (starts_[cut + 1] - starts_[cut]) / selection_.count;
  }

  Selection selection_;
  std::vector<TensorPlace> places_;  // of each cut
  std::vector<uint64_t> starts_;     // of each cut in the stream, and then the stream's end
  uint64_t grain_ = 1, block_rows_ = 1, least_range_ = 0;
};

// The `allocation` of a TensorPlace that lies in the staging area, and not in the cache.
inline constexpr uint64_t kStagingArea = UINT64_MAX;

// A gather of a stream's bytes [begin, end) to `offset` of the staging area, or a scatter from it.
struct Copy {
  StreamPtr stream;
  uint64_t begin, end, offset;
  bool gather;

  // Where this gather has put blank rows, which must be zeroed, if the staging area is at
  // `address`. Null for a scatter, or if the range has no blank rows.
  StreamPtr blanks(uint64_t address) const;
};

}  // namespace pdkv
