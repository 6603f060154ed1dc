// Lists and sets of block ids.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "kernels/system.h"

namespace pdkv {

// Sets the mark of each of `blocks` to `value`, and returns -1. But if a block is out of range, has
// that mark already or is listed twice, it changes no mark, and returns that block's position.
inline int64_t mark_blocks(std::span<uint8_t> marks, std::span<const int64_t> blocks, bool value) {
  for (size_t at = 0; at < blocks.size(); ++at) {
    const auto block = static_cast<uint64_t>(blocks[at]);
    if (block >= marks.size() || marks[block] == value) {
      for (const int64_t marked : blocks.first(at)) marks[static_cast<size_t>(marked)] = !value;
      return static_cast<int64_t>(at);
    }
    marks[block] = value;
  }
  return -1;
}

// Sorts the pairs (src[i], dst[i]), since the library merges neighbours only in the order given.
// Gives the number of runs in which both step by one.
inline uint64_t sort_pairs(std::span<int64_t> src, std::span<int64_t> dst) {
  std::vector<std::pair<int64_t, int64_t>> pairs(src.size());
  for (size_t at = 0; at < pairs.size(); ++at) pairs[at] = {src[at], dst[at]};
  std::ranges::sort(pairs);
  uint64_t runs = 0;
  for (size_t at = 0; at < pairs.size(); ++at) {
    std::tie(src[at], dst[at]) = pairs[at];
    const bool continues = at > 0 && src[at] == src[at - 1] + 1 && dst[at] == dst[at - 1] + 1;
    if (!continues) ++runs;
  }
  return runs;
}

// One libc memcpy for each block of each tensor: what benchmarks compare a pull with.
inline void memcpy_blocks(std::span<const uint64_t> sources, std::span<const uint64_t> destinations,
                          std::span<const uint64_t> page_bytes,
                          std::span<const uint64_t> src_blocks,
                          std::span<const uint64_t> dst_blocks) {
  for (size_t tensor = 0; tensor < sources.size(); ++tensor) {
    const uint64_t page = page_bytes[tensor];
    for (size_t i = 0; i < src_blocks.size(); ++i) {
      std::memcpy(pointer(destinations[tensor] + dst_blocks[i] * page),
                  pointer(sources[tensor] + src_blocks[i] * page), page);
    }
  }
}

}  // namespace pdkv
