// How the reader's pump shares its staging area among links, any of which may freeze.
//
// A read from a frozen rank may land at any time until its link is torn down, which can take long.
// Its piece of our area is lost for that time. If pieces always had the full size, two frozen ranks
// would take the whole area, and stop the pulls from all the healthy ones. Nothing says beforehand
// which link will freeze, so all memory in calls that have not been settled is *at risk*.
//
// A link is *sick* if a call on it has stalled or was unsettled. There are two rules.
//
// - While no other link is sick, three quarters of the area may be at risk. That is what one link
//   needs for its full speed, and the last quarter has over a hundred cells.
// - Beside a sick link, a link has one piece at a time, and waits for no other link. Its piece is
//   one cell, and a share of the *surplus*: what is not at risk, less a cell for each link that may
//   yet freeze. So each freeze costs less than the one before, and never another link's cell.
//
// A piece may end at any byte, so this holds however large a block is.
#include "pump/reader.h"

namespace pdkv {
namespace {

// A range crosses a healthy link in a few milliseconds. One that takes this long may never land.
constexpr Seconds kStalled = 0.1;

// A link that freezes pins at most three pieces: two in the library, and one that has returned but
// waits for its partner.
constexpr uint64_t kPiecesAtRisk = 3;

// So many links are sure of a cell: 64 that are frozen, and 16 for a pull from a healthy engine.
constexpr uint64_t kLinksWithACell = 80;

// The healthy links together put one part in so many of the surplus at risk.
constexpr uint64_t kSurplusParts = 4;

// Where a piece of at most `most` bytes ends. A piece that splits a block takes several scatters,
// so it ends at a boundary of the stream, unless that would halve it.
uint64_t piece_end(const Stream& stream, uint64_t begin, uint64_t most, uint64_t range_end) {
  const uint64_t limit = begin + most;
  if (limit >= range_end) return range_end;
  const uint64_t boundary = stream.range_end(0, limit);
  return begin + most / 2 < boundary && boundary <= limit ? boundary : limit;
}

}  // namespace

bool ReaderPump::is_sick(const Link& link, Seconds now) const {
  if (link.unsettled) return true;
  return !link.in_library.empty() && now - calls_.at(*link.in_library.begin()).started > kStalled;
}

ReaderPump::Budget ReaderPump::budget(Seconds now) const {
  Budget budget;
  const auto put_at_risk = [&](uint64_t id, uint64_t bytes, bool sick) {
    budget.at_risk += bytes;
    budget.holders.insert(id);
    if (!sick) return;
    budget.held_by_sick += bytes;
    budget.sick.insert(id);
  };
  for (const uint64_t id : pinning_) {
    for (const Area::Gap& gap : links_.at(id).pinned) put_at_risk(id, gap.bytes, /*sick=*/true);
  }
  for (const auto& [number, call] : calls_) {
    if (!call.piece) continue;
    const bool settled = call.returned && call.partners.empty() && !call.unsettled;
    if (!settled)
      put_at_risk(call.link, call.piece->here.bytes, is_sick(links_.at(call.link), now));
  }
  // A rank that has stopped announcing ranges would have no use for a share.
  const auto sharers = std::ranges::count_if(turns_, [&](uint64_t id) {
    const Wave& next = links_.at(id).waves.begin()->second;
    return next.stream && now - next.heard < kStalled && !budget.sick.contains(id);
  });
  budget.sharers = static_cast<uint64_t>(std::max<ptrdiff_t>(sharers, 1));
  return budget;
}

// The most bytes in the piece of a link that has none, while another link is sick.
uint64_t ReaderPump::piece_beside_sick(const Budget& budget) const {
  const uint64_t cell = area_.cell();
  const uint64_t free_cells = (area_.bytes() - budget.at_risk) / cell;
  const uint64_t promised = kLinksWithACell - std::min(kLinksWithACell, budget.holders.size());
  const uint64_t surplus = free_cells - std::min(free_cells, promised);
  return (1 + surplus / kSurplusParts / budget.sharers) * cell;
}

// The next piece of the range that begins at `start`, if the budget and the free memory allow one.
std::optional<ReaderPump::Piece> ReaderPump::fit(uint64_t id, const Wave& wave, uint64_t start,
                                                 const Budget& budget) const {
  const Link& link = links_.at(id);
  const bool beside_sick = budget.sick.size() > budget.sick.count(id);
  if (beside_sick && budget.holders.contains(id)) return {};

  const Range& range = wave.ranges.at(start);
  const uint64_t begin = range.next;
  const uint64_t lead = (range.offset + begin - start) % unit(link);
  const auto end_within = [&](uint64_t bytes) {
    return piece_end(*wave.stream, begin, bytes - lead, range.end);
  };
  const uint64_t equal_share = area_.part() / budget.sharers / area_.cell() * area_.cell();
  const uint64_t one_block = lead + wave.stream->least_range();
  uint64_t end =
      end_within(beside_sick ? piece_beside_sick(budget) : std::max(equal_share, one_block));

  const Area::Gap gap = area_.find(lead + end - begin);
  if (gap.bytes < lead + end - begin) {
    // It waits for a larger gap only if all the memory is about to come back.
    if (gap.bytes == 0 || (budget.sick.empty() && area_.used() > 0)) return {};
    end = end_within(gap.bytes);
  }
  const uint64_t bytes = area_.whole_cells(lead + end - begin);
  if (!beside_sick && budget.at_risk + bytes > kPiecesAtRisk * area_.part()) return {};
  return Piece{start, begin, end, lead, {gap.offset, bytes}};
}

uint64_t ReaderPump::room(const std::vector<uint64_t>& links, Seconds now) const {
  if (area_.used() == 0) return area_.part();
  const Budget memory = budget(now);
  if (memory.held_by_sick == area_.bytes()) return 0;
  const auto is_own = [&](uint64_t id) { return std::ranges::find(links, id) != links.end(); };
  if (std::ranges::all_of(memory.sick, is_own)) return area_.part();
  return std::min(area_.part(), piece_beside_sick(memory));
}

}  // namespace pdkv
