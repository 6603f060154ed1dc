#include "kernels/gather.h"

#include <algorithm>
#include <cstring>

#include "kernels/copy.h"
#include "kernels/system.h"

namespace pdkv {

void copy_tokens(bool gather, uint64_t staging, std::span<const TokenLayout> tensors,
                 const Tokens& tokens) {
  Copier copier;
  const auto piece = [&](uint64_t cache, uint64_t size) {
    copier.add(pointer(gather ? staging : cache), pointer(gather ? cache : staging), size);
    staging += size;
  };
  const uint64_t end = tokens.first + tokens.count;
  for (const TokenLayout& tensor : tensors) {
    const uint64_t token_bytes = tensor.heads * tensor.width;
    const bool dense = (tensor.heads == 1 || tensor.head_stride == tensor.width) &&
                       tensor.token_stride == token_bytes;
    for (uint64_t token = tokens.first; token < end;) {
      const uint64_t row = token % tokens.block_size;
      const uint64_t rows = std::min(tokens.block_size - row, end - token);
      const uint64_t start = tensor.address +
                             tokens.blocks[token / tokens.block_size] * tensor.block_stride +
                             row * tensor.token_stride;
      if (dense) {
        piece(start, rows * token_bytes);
      } else {
        for (uint64_t r = 0; r < rows; ++r) {
          for (uint64_t head = 0; head < tensor.heads; ++head) {
            piece(start + r * tensor.token_stride + head * tensor.head_stride, tensor.width);
          }
        }
      }
      token += rows;
    }
  }
}

void memcpy_blocks(std::span<const uint64_t> sources, std::span<const uint64_t> destinations,
                   std::span<const uint64_t> page_bytes, std::span<const uint64_t> src_blocks,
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
