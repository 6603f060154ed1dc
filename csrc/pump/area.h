// The accounts of a staging area: which of its cells are lent out.
//
// Memory is lent in whole cells, since those are what the library reads. The area has four equal
// parts, and nothing that is lent crosses from one part into the next. That bounds fragmentation:
// once smaller loans are back, four of the largest size fit again.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>

namespace pdkv {

class Area {
 public:
  static constexpr uint64_t kParts = 4;

  struct Gap {
    uint64_t offset = 0, bytes = 0;
  };

  Area(uint64_t bytes, uint64_t cell)
      : registered_(bytes),
        cell_(std::max<uint64_t>(cell, 1)),
        part_(bytes / kParts / cell_ * cell_) {}

  // All of these are in bytes. The library knows `registered` bytes, of which the last few cells
  // may lie beyond the four parts, and are never lent.
  uint64_t registered() const { return registered_; }
  uint64_t cell() const { return cell_; }
  uint64_t part() const { return part_; }
  uint64_t bytes() const { return kParts * part_; }
  uint64_t used() const { return used_; }
  const std::map<uint64_t, uint64_t>& lent() const { return lent_; }
  uint64_t whole_cells(uint64_t bytes) const { return (bytes + cell_ - 1) / cell_ * cell_; }

  // The first free gap of at least `wanted` bytes; or, if there is none, the largest.
  Gap find(uint64_t wanted) const {
    Gap largest;
    auto next = lent_.begin();
    for (uint64_t at = 0; at < bytes();) {
      const uint64_t part_end = (at / part_ + 1) * part_;
      const bool lent_ahead = next != lent_.end() && next->first < part_end;
      const Gap gap{at, (lent_ahead ? next->first : part_end) - at};
      if (gap.bytes >= wanted) return gap;
      if (gap.bytes > largest.bytes) largest = gap;
      at = lent_ahead ? next->first + next->second : part_end;
      if (lent_ahead) ++next;
    }
    return largest;
  }

  // Lends `bytes` at the start of a gap that `find` gave. Returns them rounded up to whole cells.
  uint64_t lend(uint64_t offset, uint64_t bytes) {
    const uint64_t taken = whole_cells(bytes);
    lent_[offset] = taken;
    used_ += taken;
    return taken;
  }

  void give_back(uint64_t offset) { used_ -= lent_.extract(offset).mapped(); }

 private:
  uint64_t registered_, cell_, part_;
  uint64_t used_ = 0;
  std::map<uint64_t, uint64_t> lent_;  // the size of each loan, by its offset
};

}  // namespace pdkv
