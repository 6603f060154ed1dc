#include "sim/wire.h"

#include <bit>
#include <cstring>

namespace pdkv::sim::wire {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kMagic = 0x3164'6572'766b'6470;  // "pdkvred1"
// Far above any real call, and low enough that kMostEntries times as much fits in 64 bits.
constexpr uint64_t kMostBytesPerTensor = uint64_t{1} << 46;

// Reads `count` values off the front of `bytes`, which must hold at least that many.
template <class T>
std::vector<T> take(std::span<const std::byte>& bytes, size_t count) {
  std::vector<T> values(count);
  std::memcpy(values.data(), bytes.data(), count * sizeof(T));
  bytes = bytes.subspan(count * sizeof(T));
  return values;
}

size_t size_of(const Header& header) {
  return sizeof header + header.tensors * sizeof(uint64_t) + header.runs * sizeof(Region);
}

}  // namespace

std::vector<std::byte> encode(const Extents& source, Range range) {
  const Header header{kMagic, source.bases().size(), source.runs().size(), range};
  std::vector<std::byte> bytes(size_of(header));
  auto at = std::ranges::copy(std::as_bytes(std::span(&header, 1)), bytes.begin()).out;
  at = std::ranges::copy(std::as_bytes(source.bases()), at).out;
  std::ranges::copy(std::as_bytes(source.runs()), at);
  return bytes;
}

std::optional<size_t> request_size(std::span<const std::byte> bytes) {
  if (bytes.size() < sizeof(Header)) return {};
  const Header header = take<Header>(bytes, 1).front();
  if (header.magic != kMagic || header.tensors == 0 || header.tensors > kMostEntries ||
      header.runs == 0 || header.runs > (kMostEntries - header.tensors) / 2) {
    return {};
  }
  return size_of(header);
}

std::optional<Request> parse(std::span<const std::byte> bytes) {
  if (request_size(bytes) != bytes.size()) return {};
  const Header header = take<Header>(bytes, 1).front();
  auto bases = take<uint64_t>(bytes, header.tensors);
  auto runs = take<Region>(bytes, header.runs);
  uint64_t total = 0;
  for (const Region& run : runs) {
    if (run.size == 0 || !Region{0, kMostBytesPerTensor}.holds(run.start, run.size)) return {};
    total += run.size;
  }
  if (total > kMostBytesPerTensor || header.range.begin >= header.range.end ||
      header.range.end > total * header.tensors) {
    return {};
  }
  return Request{{std::move(bases), std::move(runs)}, header.range};
}

bool is_inside(const Extents& source, std::span<const Region> regions) {
  return std::ranges::all_of(source.bases(), [&](uint64_t base) {
    const auto after = std::ranges::upper_bound(regions, base, {}, &Region::start);
    return after != regions.begin() && std::prev(after)->holds(base, source.reach());
  });
}

}  // namespace pdkv::sim::wire
