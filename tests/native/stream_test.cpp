#include "pump/stream.h"

#include <set>

#include "caches.h"
#include "pump/area.h"
#include "pump/copier.h"

using namespace pdkv;

namespace {

std::set<uint64_t> boundaries_of(const Shape& shape, const Selection& selection, uint64_t grain) {
  std::set<uint64_t> boundaries;
  uint64_t position = 0;
  for (const Cut& cut : selection.cuts) {
    for (uint64_t row = 0; row < selection.count; ++row) {
      if (row % grain == 0) boundaries.insert(position);
      position += cut.heads * shape.lanes * shape.width;
    }
  }
  boundaries.insert(position);
  return boundaries;
}

void ranges_end_at_boundaries_and_add_up_to_the_stream() {
  Dice dice(1);
  for (int round = 0; round < 500; ++round) {
    const Shape shape = Shape::random(dice);
    const TestCache cache(shape, dice);
    const Selection selection = random_selection(shape, dice);
    const uint64_t grain =
        dice.one_in(2) ? Stream::natural_grain(cache.map, selection) : dice.between(1, 9);
    const auto stream = std::get<StreamPtr>(Stream::of(cache.map, selection, grain));
    const std::set<uint64_t> boundaries = boundaries_of(shape, selection, grain);
    CHECK(stream->bytes() == *boundaries.rbegin());
    for (uint64_t at = 0; at < std::min<uint64_t>(stream->bytes() + 9, 2000); ++at) {
      CHECK(stream->is_boundary(at) == boundaries.contains(at));
    }

    Bytes staging(stream->bytes());
    HostCopier copier(cache.map, address_of(staging.data()), staging.size());
    for (uint64_t begin = 0; begin < stream->bytes();) {
      const uint64_t most = dice.below(stream->bytes()), end = stream->range_end(begin, most);
      const uint64_t shortest = *boundaries.upper_bound(begin);
      const uint64_t longest = std::max(shortest, *--boundaries.upper_bound(begin + most));
      CHECK(shortest - begin <= stream->least_range());
      CHECK(end == longest);
      CHECK(!copier.copy({stream, begin, end, begin, /*gather=*/true}));
      begin = end;
    }
    CHECK(staging == cache.stream_of(selection));
  }
}

void a_selection_with_any_byte_outside_the_cache_is_refused() {
  Dice dice(2);
  const Shape shape{2, 5, 4, 2, 8};
  const TestCache cache(shape, dice);
  const auto is_refused = [&](auto change, uint64_t grain = 1) {
    Selection selection = whole_blocks(shape, {4, 0});
    change(selection);
    return std::holds_alternative<Error>(Stream::of(cache.map, selection, grain));
  };
  CHECK(!is_refused([](Selection&) {}));
  CHECK(is_refused([](Selection&) {}, /*grain=*/0));
  CHECK(is_refused([](Selection& s) { s.cuts.clear(); }));
  CHECK(is_refused([](Selection& s) { s.blocks.clear(); }));
  CHECK(is_refused([](Selection& s) { s.cuts[1].tensor = 2; }));
  CHECK(is_refused([](Selection& s) { s.cuts[1].head = 1; }));
  CHECK(is_refused([](Selection& s) { s.cuts[1].head = UINT32_MAX; }));
  CHECK(is_refused([](Selection& s) { s.cuts[1].heads = 0; }));
  CHECK(is_refused([](Selection& s) { s.blocks[1] = 5; }));
  CHECK(is_refused([](Selection& s) { s.blocks[1] = uint64_t{1} << 62; }));
  CHECK(is_refused([](Selection& s) { s.first = 1; }));
  CHECK(is_refused([](Selection& s) { s.first = UINT64_MAX; }));
  CHECK(is_refused([](Selection& s) { s.count = 0; }));
  CHECK(is_refused([](Selection& s) { s.piece = 2; }));
  CHECK(is_refused([](Selection& s) { s.piece = 8; }));
  CHECK(!is_refused([](Selection& s) { s.blank = 3; }, /*grain=*/4));
  CHECK(is_refused([](Selection& s) { s.blank = 4; }, /*grain=*/4));
  CHECK(is_refused([](Selection& s) { s.blank = 1; }, /*grain=*/3));
}

// What Area::find should give, from a mark for each cell.
Area::Gap plain_find(const std::vector<bool>& lent, uint64_t cell, uint64_t wanted) {
  const uint64_t part = lent.size() / Area::kParts;
  Area::Gap largest;
  for (uint64_t first = 0; first < lent.size(); ++first) {
    uint64_t end = first;
    while (end < (first / part + 1) * part && !lent[end]) ++end;
    const Area::Gap gap{first * cell, (end - first) * cell};
    if (gap.bytes >= wanted) return gap;
    if (gap.bytes > largest.bytes) largest = gap;
  }
  return largest;
}

void an_area_equals_a_mark_for_each_cell() {
  Dice dice(3);
  for (int round = 0; round < 100; ++round) {
    const uint64_t cell = dice.among({1, 3, 64}), cells = dice.below(40);
    Area area(cells * cell + dice.below(cell), cell);
    std::vector<bool> lent(cells / Area::kParts * Area::kParts);
    std::vector<Area::Gap> ranges;
    const auto mark = [&](const Area::Gap& range, bool value) {
      for (uint64_t at = 0; at < range.bytes; ++at) lent[(range.offset + at) / cell] = value;
    };
    for (int step = 0; step < 100; ++step) {
      const uint64_t wanted = dice.between(1, 6 * cell);
      const Area::Gap gap = area.find(wanted), plain = plain_find(lent, cell, wanted);
      CHECK(gap.offset == plain.offset && gap.bytes == plain.bytes);
      if (gap.bytes >= wanted && !dice.one_in(3)) {
        area.lend(gap.offset, wanted);
        mark(ranges.emplace_back(Area::Gap{gap.offset, wanted}), true);
      } else if (!ranges.empty()) {
        std::swap(ranges[dice.below(ranges.size())], ranges.back());
        area.give_back(ranges.back().offset);
        mark(ranges.back(), false);
        ranges.pop_back();
      }
      CHECK(area.used() ==
            cell * static_cast<uint64_t>(std::count(lent.begin(), lent.end(), true)));
    }
  }
}

}  // namespace

int main() {
  RUN(ranges_end_at_boundaries_and_add_up_to_the_stream());
  RUN(a_selection_with_any_byte_outside_the_cache_is_refused());
  RUN(an_area_equals_a_mark_for_each_cell());
}
