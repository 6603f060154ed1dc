// Sets of block ids, as one byte for each block.
#pragma once

#include <cstdint>
#include <span>

namespace pdkv {

// Sets every block's mark to `value`. If one is out of range, or has that mark already (as a
// repeated one does), changes nothing and gives its position; otherwise gives -1.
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

}  // namespace pdkv
