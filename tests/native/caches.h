// Small caches of random layouts, and where the bytes of a selection lie, found by a plain loop.
#pragma once

#include <algorithm>
#include <numeric>

#include "check.h"
#include "pump/stream.h"

namespace pdkv {

class Dice {
 public:
  explicit Dice(uint64_t seed) : random_(seed) {}

  uint64_t any() { return random_(); }
  uint64_t below(uint64_t limit) { return random_() % limit; }
  uint64_t between(uint64_t least, uint64_t most) { return least + below(most - least + 1); }
  bool one_in(uint64_t count) { return below(count) == 0; }
  uint64_t among(const std::vector<uint64_t>& values) { return values[below(values.size())]; }

  std::vector<uint64_t> permutation(uint64_t count) {
    std::vector<uint64_t> numbers(count);
    std::iota(numbers.begin(), numbers.end(), 0);
    std::ranges::shuffle(numbers, random_);
    return numbers;
  }

 private:
  std::mt19937_64 random_;
};

struct Shape {
  uint64_t tensors, entries, rows, heads, width;
  uint64_t lanes = 1;  // in each head, each of `width` bytes

  static Shape random(Dice& dice) {
    return {dice.between(1, 4),
            dice.between(1, 12),
            dice.among({1, 2, 3, 4, 8}),
            dice.between(1, 3),
            dice.among({1, 2, 3, 4, 6, 8, 24, 300}),
            dice.among({1, 1, 1, 2, 3})};
  }
};

// Its tensors have their heads or their rows outermost, and may have gaps and share allocations.
struct TestCache {
  std::vector<Bytes> allocations;
  CacheMap map;

  TestCache(const Shape& shape, Dice& dice) {
    const auto [tensors, entries, rows, whole_heads, width, lanes] = shape;
    const uint64_t heads = whole_heads * lanes;
    const bool heads_first = dice.one_in(3) || lanes > 1;
    const uint64_t head = heads_first ? rows * width : width;
    const uint64_t row = heads_first ? width : heads * width + dice.among({0, 0, 0, 4});
    const uint64_t entry = (heads_first ? heads * head : rows * row) + dice.among({0, 0, 7, 16});
    const uint64_t lead = dice.among({0, 0, 1, 8}), together = dice.between(1, tensors);
    for (uint64_t tensor = 0; tensor < tensors; ++tensor) {
      if (tensor % together == 0) {
        allocations.push_back(random_bytes(lead + together * entries * entry, dice.any()));
      }
      const uint64_t address =
          address_of(allocations.back().data()) + lead + tensor % together * entries * entry;
      map.push_back(
          {tensor / together, address, entry, row, head, entries, rows, heads, width, lanes});
    }
  }
  TestCache(const TestCache&) = delete;

  // In the order of the selection's stream.
  std::vector<std::byte*> places_of(const Selection& selection) const {
    std::vector<std::byte*> places;
    for (const Cut& cut : selection.cuts) {
      const TensorPlace& tensor = map[cut.tensor];
      const uint64_t block_rows = selection.piece ? selection.piece : tensor.rows;
      for (uint64_t at = selection.first; at < selection.first + selection.count; ++at) {
        const uint64_t row = selection.blocks[at / block_rows] * block_rows + at % block_rows;
        const uint64_t start = tensor.address + row / tensor.rows * tensor.entry_stride +
                               row % tensor.rows * tensor.row_stride;
        const uint64_t end = (cut.head + cut.heads) * tensor.lanes;
        for (uint64_t head = cut.head * tensor.lanes; head < end; ++head) {
          for (uint64_t byte = 0; byte < tensor.width; ++byte) {
            places.push_back(pointer(start + head * tensor.head_stride + byte));
          }
        }
      }
    }
    return places;
  }

  Bytes stream_of(const Selection& selection) const {
    Bytes bytes;
    for (const std::byte* place : places_of(selection)) bytes.push_back(*place);
    return bytes;
  }

  // The allocations keep their addresses.
  void restore(const std::vector<Bytes>& saved) {
    for (size_t at = 0; at < saved.size(); ++at) {
      std::ranges::copy(saved[at], allocations[at].begin());
    }
  }
};

inline Selection random_selection(const Shape& shape, Dice& dice) {
  Selection selection;
  const bool whole = dice.one_in(2);
  for (uint32_t tensor = 0; tensor < shape.tensors; ++tensor) {
    const uint64_t head = whole ? 0 : dice.below(shape.heads);
    const uint64_t heads = whole ? shape.heads : dice.between(1, shape.heads - head);
    selection.cuts.push_back({tensor, static_cast<uint32_t>(head), static_cast<uint32_t>(heads)});
  }
  if (shape.rows % 2 == 0 && dice.one_in(3)) selection.piece = shape.rows / 2;
  const uint64_t block_rows = selection.piece ? selection.piece : shape.rows;
  selection.blocks = dice.permutation(shape.entries * shape.rows / block_rows);
  selection.blocks.resize(dice.between(1, selection.blocks.size()));
  const uint64_t rows = selection.blocks.size() * block_rows;
  const bool whole_blocks = dice.one_in(2);
  selection.first = whole_blocks ? 0 : dice.below(rows);
  selection.count = whole_blocks ? rows : dice.between(1, rows - selection.first);
  return selection;
}

inline Selection whole_blocks(const Shape& shape, std::vector<uint64_t> blocks) {
  Selection selection;
  for (uint32_t tensor = 0; tensor < shape.tensors; ++tensor) {
    selection.cuts.push_back({tensor, 0, static_cast<uint32_t>(shape.heads)});
  }
  selection.count = blocks.size() * shape.rows;
  selection.blocks = std::move(blocks);
  return selection;
}

}  // namespace pdkv
