// Copies inside one process. The caller has checked every bound.
#pragma once

#include <cstdint>
#include <span>

namespace pdkv {

// Where one tensor keeps its tokens, in bytes. A token is `heads` pieces of `width` bytes.
struct TokenLayout {
  uint64_t address, block_stride, token_stride, head_stride, heads, width;
};

// Tokens [first, first + count) of a request that lives in `blocks`.
struct Tokens {
  std::span<const uint64_t> blocks;
  uint64_t block_size, first, count;
};

// Gathers the tokens into `staging`, or scatters them from it. Staging holds the tensors one after
// another, each packed as [count, heads, width].
void copy_tokens(bool gather, uint64_t staging, std::span<const TokenLayout> tensors,
                 const Tokens& tokens);

// One libc memcpy for each block of each tensor: what benchmarks compare a pull with.
void memcpy_blocks(std::span<const uint64_t> sources, std::span<const uint64_t> destinations,
                   std::span<const uint64_t> page_bytes, std::span<const uint64_t> src_blocks,
                   std::span<const uint64_t> dst_blocks);

}  // namespace pdkv
