// The format of a read over TCP. The reader sends a header, each tensor's address, and each run's
// offset and size, all as little-endian 64-bit words. The answer is one Verdict byte, followed by
// the requested range's bytes if the read was granted.
#pragma once

#include "sim/plan.h"

namespace pdkv::sim::wire {

enum class Verdict : uint8_t { kGranted = 'G', kRefused = 'R' };

struct Header {
  uint64_t magic, tensors, runs;
  Range range;
};

struct Request {
  Extents source;
  Range range;
};

std::vector<std::byte> encode(const Extents& source, Range range);

// The size of the whole request that starts with this header, or nothing if it is malformed.
std::optional<size_t> request_size(std::span<const std::byte> header);

// The request in `bytes`, or nothing if it is malformed. Its sizes are small enough to add up
// without overflow.
std::optional<Request> parse(std::span<const std::byte> bytes);

// Whether each tensor's runs lie inside one of `regions`, which are sorted and do not overlap.
bool is_inside(const Extents& source, std::span<const Region> regions);

}  // namespace pdkv::sim::wire
