// A staging area, lent out in ranges of whole pages.
//
// The area has four parts, and a range lies within one of them. So four ranges of the largest size
// always fit, in whatever order smaller ones have come and gone.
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

  Area(uint64_t bytes, uint64_t page)
      : registered_(bytes),
        page_(std::max<uint64_t>(page, 1)),
        part_(bytes / kParts / page_ * page_) {}

  uint64_t registered() const { return registered_; }  // which may be a few pages more
  uint64_t page() const { return page_; }
  uint64_t part() const { return part_; }
  uint64_t bytes() const { return kParts * part_; }
  uint64_t used() const { return used_; }
  const std::map<uint64_t, uint64_t>& lent() const { return lent_; }
  uint64_t whole_pages(uint64_t bytes) const { return (bytes + page_ - 1) / page_ * page_; }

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

  // `offset` is that of a gap with room for it. Gives the bytes that it takes.
  uint64_t lend(uint64_t offset, uint64_t bytes) {
    const uint64_t taken = lent_[offset] = whole_pages(bytes);
    used_ += taken;
    return taken;
  }

  void give_back(uint64_t offset) { used_ -= lent_.extract(offset).mapped(); }

 private:
  uint64_t registered_, page_, part_, used_ = 0;
  std::map<uint64_t, uint64_t> lent_;  // the bytes at each offset
};

}  // namespace pdkv
