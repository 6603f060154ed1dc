#include "sim/plan.h"

#include <cstring>

namespace pdkv::sim {
namespace {

using std::to_string;

Error invalid(std::string message) { return {EINVAL, std::move(message)}; }

Failure check(const Selection& selection, const std::string& side) {
  const uint64_t have = selection.tensors.addresses.size();
  if (selection.count > 0 && Region{0, have}.holds(selection.first, selection.count)) return {};
  return invalid("the " + side + " has " + to_string(have) + " tensors, but the call selects " +
                 to_string(selection.count) + " from number " + to_string(selection.first));
}

Extents extents(const Selection& selection, std::vector<Region> runs) {
  const auto bases =
      std::span(selection.tensors.addresses).subspan(selection.first, selection.count);
  return {{bases.begin(), bases.end()}, std::move(runs)};
}

Result<Plan> assemble(const Selection& from, const Selection& to, std::vector<Region> src_runs,
                      std::vector<Region> dst_runs) {
  if (auto failure = check(from, "source")) return *failure;
  if (auto failure = check(to, "destination")) return *failure;
  if (from.count != to.count) {
    return invalid("the call selects " + to_string(from.count) + " source tensors but " +
                   to_string(to.count) + " destination tensors");
  }
  if (from.count + 2 * src_runs.size() > kMostEntries) {
    return invalid(to_string(from.count) + " tensors and " + to_string(src_runs.size()) +
                   " runs do not fit one call: tensors + 2 * runs may be " +
                   to_string(kMostEntries) + " at most");
  }
  return Plan{extents(from, std::move(src_runs)), extents(to, std::move(dst_runs))};
}

Error no_such_block(const std::string& side, uint64_t block, uint64_t have) {
  return invalid(side + " block " + to_string(block) + " is out of range: the cache has " +
                 to_string(have));
}

}  // namespace

Extents::Extents(std::vector<uint64_t> bases, std::vector<Region> runs)
    : bases_(std::move(bases)), runs_(std::move(runs)) {
  starts_.reserve(runs_.size() + 1);
  starts_.push_back(0);
  for (const Region& run : runs_) {
    starts_.push_back(starts_.back() + run.size);
    reach_ = std::max(reach_, run.start + run.size);
  }
}

Cursor::Cursor(const Extents& extents, Range range) : extents_(extents), left_(range.size()) {
  if (done()) return;
  const auto& starts = extents.starts_;
  const uint64_t at = range.begin % starts.back();
  tensor_ = range.begin / starts.back();
  run_ =
      static_cast<size_t>(std::upper_bound(starts.begin(), starts.end(), at) - starts.begin()) - 1;
  inside_ = at - starts[run_];
}

IoVector::IoVector(const Extents& extents, Range range, std::span<std::byte> prefix) {
  if (!prefix.empty()) pieces_[count_++] = {prefix.data(), prefix.size()};
  for (Cursor cursor(extents, range); !cursor.done() && count_ < kMostPieces;) {
    const Region piece = cursor.next();
    pieces_[count_++] = {pointer(piece.start), piece.size};
  }
}

Result<Plan> Plan::of_blocks(const Selection& from, const Selection& to,
                             std::span<const uint64_t> src_blocks,
                             std::span<const uint64_t> dst_blocks, uint64_t block_bytes) {
  if (src_blocks.empty() || src_blocks.size() != dst_blocks.size()) {
    return invalid("src_blocks has " + to_string(src_blocks.size()) + " entries and dst_blocks " +
                   to_string(dst_blocks.size()) + ": they must be equally long, and not empty");
  }
  if (block_bytes == 0 || from.tensors.size % block_bytes != 0) {
    return invalid("the source's tensors of " + to_string(from.tensors.size) +
                   " bytes are not a whole number of the destination's blocks of " +
                   to_string(block_bytes));
  }
  const uint64_t src_have = from.tensors.size / block_bytes;
  const uint64_t dst_have = to.tensors.size / block_bytes;
  std::vector<Region> src_runs, dst_runs;
  for (size_t i = 0; i < src_blocks.size(); ++i) {
    if (src_blocks[i] >= src_have) return no_such_block("source", src_blocks[i], src_have);
    if (dst_blocks[i] >= dst_have) return no_such_block("destination", dst_blocks[i], dst_have);
    if (i > 0 && src_blocks[i] == src_blocks[i - 1] + 1 && dst_blocks[i] == dst_blocks[i - 1] + 1) {
      src_runs.back().size += block_bytes;
      dst_runs.back().size += block_bytes;
    } else {
      src_runs.push_back({src_blocks[i] * block_bytes, block_bytes});
      dst_runs.push_back({dst_blocks[i] * block_bytes, block_bytes});
    }
  }
  return assemble(from, to, std::move(src_runs), std::move(dst_runs));
}

Result<Plan> Plan::of_bytes(const Selection& from, const Selection& to, uint64_t src_offset,
                            uint64_t dst_offset, uint64_t size) {
  if (size == 0 || !Region{0, from.tensors.size}.holds(src_offset, size) ||
      !Region{0, to.tensors.size}.holds(dst_offset, size)) {
    return invalid(to_string(size) + " bytes from offset " + to_string(src_offset) + " of " +
                   to_string(from.tensors.size) + " to offset " + to_string(dst_offset) + " of " +
                   to_string(to.tensors.size) + " are out of range");
  }
  return assemble(from, to, {{src_offset, size}}, {{dst_offset, size}});
}

void Plan::fill(uint8_t value) const {
  for (Cursor cursor(destination, {0, bytes()}); !cursor.done();) {
    const Region piece = cursor.next();
    std::memset(pointer(piece.start), value, piece.size);
  }
}

}  // namespace pdkv::sim
