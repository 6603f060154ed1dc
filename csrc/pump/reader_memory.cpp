// How the reader's pump shares its staging area among links, any of which may freeze.
//
// A read from a frozen rank may land at any time until its link is torn down, which can take long.
// Its piece of our area is lost for that time. If pieces always had the full size, two frozen ranks
// would take the whole area, and stop the pulls from all the healthy ones.
//
// So there is a budget for the bytes that are *at risk*, in calls that have not been settled. While
// every link is healthy, that is three quarters of the area. A link is *sick* if a call on it has
// stalled or was unsettled. Once there are n sick links, the budget is 1 / (4 n) of the memory that
// they do not hold. Pieces shrink with it, so each further freeze costs less than the one before.
#include "pump/reader.h"

namespace pdkv {
namespace {

// A range crosses a healthy link in a few milliseconds. One that takes this long may never land.
constexpr Seconds kStalled = 0.1;

// A link that freezes pins at most three pieces: two in the library, and one that has returned but
// waits for its partner.
constexpr uint64_t kPiecesAtRisk = 3;

}  // namespace

bool ReaderPump::is_sick(const Link& link, Seconds now) const {
  if (link.unsettled) return true;
  return !link.in_library.empty() && now - calls_.at(*link.in_library.begin()).started > kStalled;
}

ReaderPump::Budget ReaderPump::budget(Seconds now) const {
  Budget budget;
  std::set<uint64_t> sick = pinning_;
  uint64_t pinned = 0;
  for (const uint64_t id : pinning_) {
    for (const Area::Gap& range : links_.at(id).pinned) pinned += range.bytes;
  }
  for (const auto& [number, call] : calls_) {
    if (!call.piece) continue;
    const bool settled = call.returned && call.partners.empty();
    if ((!settled || call.unsettled) && is_sick(links_.at(call.link), now)) {
      sick.insert(call.link);
      pinned += call.piece->here.bytes;
    } else {
      budget.will_free = true;
      if (!settled) budget.at_risk += call.piece->here.bytes;
    }
  }
  const uint64_t left = area_.bytes() - pinned;
  budget.usable = sick.empty() ? kPiecesAtRisk * area_.part() : left / (4 * sick.size());
  // The healthy links whose next wave is staged share the budget equally.
  const auto sharers = std::ranges::count_if(turns_, [&](uint64_t id) {
    return !sick.contains(id) && links_.at(id).waves.begin()->second.stream;
  });
  const uint64_t each = budget.usable / static_cast<uint64_t>(std::max<ptrdiff_t>(sharers, 1));
  budget.piece = std::max(area_.cell(), each / kPiecesAtRisk / area_.cell() * area_.cell());
  return budget;
}

// The next piece of the range that begins at `start`, if the budget and the free memory allow one.
std::optional<ReaderPump::Piece> ReaderPump::fit(const Link& link, const Wave& wave, uint64_t start,
                                                 const Budget& budget) const {
  const Range& range = wave.ranges.at(start);
  const uint64_t begin = range.next;
  const uint64_t lead = (range.offset + begin - start) % unit(link);
  const auto end_within = [&](uint64_t bytes) {
    const uint64_t most = bytes > lead ? bytes - lead : 0;
    return most >= range.end - begin ? range.end : wave.stream->range_end(begin, most);
  };
  uint64_t end = end_within(budget.piece);
  Area::Gap gap = area_.find(lead + end - begin);
  // If no memory is about to come back, waiting would not help, so the piece shrinks to the gap.
  if (gap.bytes < lead + end - begin && !budget.will_free) end = end_within(gap.bytes);
  const uint64_t bytes = area_.whole_cells(lead + end - begin);
  if (bytes > gap.bytes) return {};
  if (budget.at_risk > 0 && budget.at_risk + bytes > budget.usable) return {};
  return Piece{start, begin, end, lead, {gap.offset, bytes}};
}

uint64_t ReaderPump::room(Seconds now) const {
  Area rest = area_;
  for (const auto& [number, call] : calls_) {
    if (call.piece && !is_sick(links_.at(call.link), now)) rest.give_back(call.piece->here.offset);
  }
  return rest.find(rest.part()).bytes;
}

}  // namespace pdkv
