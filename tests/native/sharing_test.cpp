// How each half of the pump shares a staging area of the default size among peers that freeze.
// The caches are only described: nothing is read or copied.
#include <deque>
#include <numeric>

#include "check.h"
#include "pump/rank.h"
#include "pump/reader.h"

using namespace pdkv;

namespace {

constexpr uint64_t kReader = 1, kRank = 2;
const Area kDefaultArea(128 * kMiB, kMiB / 4);
constexpr uint64_t kEntries = 4096;

CacheMap cache_of_blocks(uint64_t bytes) {
  return {{0, 0, bytes, bytes, bytes, kEntries, 1, 1, bytes}};
}

Selection first_blocks(uint64_t count) {
  Selection selection{.cuts = {{0, 0, 1}}, .blocks = std::vector<uint64_t>(count), .count = count};
  std::iota(selection.blocks.begin(), selection.blocks.end(), 0);
  return selection;
}

// One reader, and a rank for each of its links. Link, rank and wave have the same number.
struct ManyRanks {
  uint64_t block_bytes;
  ReaderPump reader;
  std::map<uint64_t, RankPump> ranks;
  std::deque<Read> reads;
  Seconds now = 0;

  explicit ManyRanks(uint64_t block)
      : block_bytes(block),
        reader(kReader, cache_of_blocks(block), kDefaultArea, /*call_timeout=*/1000, 0) {}

  void start(uint64_t id, uint64_t bytes) {
    reader.open_link(id, {id, "peer", kDefaultArea.bytes(), kDefaultArea.cell(), 1});
    const Selection blocks = first_blocks(bytes / block_bytes);
    reader.start_staged(id, id, blocks, blocks, kDefaultArea.part(), /*overlaps=*/true, now);
  }

  void start_with_a_rank(uint64_t id, uint64_t bytes) {
    ranks.try_emplace(id, id, cache_of_blocks(block_bytes), kDefaultArea);
    start(id, bytes);
    settle();
  }

  // Does all that is due, but for finishing reads.
  void settle() {
    while (reader.take_copy(now)) reader.finish_copy({}, now);
    for (const Frame& frame : reader.take_frames()) {
      const auto rank = ranks.find(decode(frame.bytes)->rank);
      if (rank == ranks.end()) continue;
      rank->second.receive(frame, now);
      while (rank->second.take_copy(now)) rank->second.finish_copy({}, now);
      for (const Frame& answer : rank->second.take_frames()) reader.receive(answer, now);
    }
    while (const auto read = reader.take_read(now)) reads.push_back(*read);
  }

  // Lets the link's oldest read succeed, and gives its bytes; or 0 if it has none.
  uint64_t finish(uint64_t id) {
    const auto read = std::ranges::find(reads, id, &Read::cluster);
    if (read == reads.end()) return 0;
    const uint64_t bytes = read->units * read->unit;
    reader.finish_read(read->call, {}, /*unsettled=*/false, now);
    reads.erase(read);
    settle();
    return bytes;
  }

  void wait() {
    now += 0.11;
    reader.tick(now);
    settle();
  }

  // Runs a healthy link's wave to its end while the clock stands still. Gives its largest read.
  uint64_t land(uint64_t id) {
    start_with_a_rank(id, 128 * kMiB);
    uint64_t largest = 0;
    while (const uint64_t bytes = finish(id)) largest = std::max(largest, bytes);
    const std::vector<WaveEnd> ends = reader.take_ends();
    CHECK(ends.size() == 1 && ends[0].wave == id && ends[0].outcome.ok());
    return largest;
  }
};

constexpr uint64_t kHealthy = 1000;

void a_wave_lands_beside_links_that_froze_one_after_another(uint64_t block_bytes) {
  ManyRanks many(block_bytes);
  for (uint64_t id = 1; id <= 79; ++id) {
    many.start_with_a_rank(id, 400 * kMiB);
    for (int calls = 0; calls < 5; ++calls) CHECK(many.finish(id) > 0);  // it gets up to speed
    many.wait();
    if (id == 1) CHECK(many.reader.area().used() > 95 * kMiB);
    if (id == 1) CHECK(many.land(kHealthy) >= 2 * kMiB);
  }
  CHECK(many.land(kHealthy + 1) > 0);
}

void a_wave_lands_beside_links_that_froze_at_once(uint64_t block_bytes) {
  ManyRanks many(block_bytes);
  for (uint64_t id = 1; id <= 64; ++id) many.start_with_a_rank(id, 400 * kMiB);
  many.wait();  // after which those that had to wait for memory get their reads
  CHECK(many.land(kHealthy) > 0);
  many.wait();
  CHECK(many.reader.running(many.now).size() >= 64 && many.land(kHealthy + 1) >= 2 * kMiB);
}

void ranks_that_announce_nothing_get_no_share_of_the_area() {
  ManyRanks many(kMiB);
  for (uint64_t id = 1; id <= 64; ++id) many.start(id, 400 * kMiB);
  many.wait();
  CHECK(many.land(kHealthy) == kDefaultArea.part());
}

void only_the_stalls_of_other_links_leave_a_wave_less_room() {
  ManyRanks many(kMiB);
  const auto has_full_room = [&](const std::vector<uint64_t>& links) {
    return many.reader.room(links, many.now) == kDefaultArea.part();
  };
  many.start_with_a_rank(1, 400 * kMiB);
  many.wait();
  CHECK(has_full_room({1}) && has_full_room({1, kHealthy}) && !has_full_room({kHealthy}));
  many.start_with_a_rank(2, 400 * kMiB);
  many.wait();
  CHECK(has_full_room({1, 2}) && !has_full_room({1}));
}

void past_what_the_area_bears_a_wave_fails_until_memory_comes_back() {
  ManyRanks many(kMiB);
  uint64_t frozen = 0;
  while (many.reader.room({kHealthy}, many.now) > 0) {
    many.start_with_a_rank(++frozen, 400 * kMiB);
    many.wait();
  }
  CHECK(frozen >= 80);
  many.start_with_a_rank(kHealthy, kMiB);
  many.reader.tick(many.now);
  const WaveEnd end = many.reader.take_ends().at(0);
  CHECK(end.wave == kHealthy && end.outcome.code == kNoDeviceMemory);
  CHECK(end.outcome.message.find("stalled") != std::string::npos);

  for (const Read& read : std::exchange(many.reads, {})) {
    many.reader.finish_read(read.call, {kFailed, ""}, /*unsettled=*/true, many.now);
  }
  CHECK(many.reader.take_ends().size() == frozen && many.reader.room({kHealthy}, many.now) == 0);
  for (uint64_t id = 1; id <= frozen; ++id) many.reader.forget_link(id);
  CHECK(many.land(kHealthy + 1) == kDefaultArea.part());
}

// 64 readers of small blocks fill a rank's area, each within its share, and then send no Credit.
// Gives the first range of a healthy reader of large blocks, which comes `later`.
uint64_t first_range_beside_idle_readers(bool alive, Seconds later) {
  const uint64_t small = kMiB / 4, large = 4 * kMiB;
  RankPump rank(kRank, {cache_of_blocks(small)[0], cache_of_blocks(large)[0]}, kDefaultArea);
  const auto stage = [&](uint64_t reader, uint32_t tensor, Seconds now) {
    Selection blocks = first_blocks(1000);
    blocks.cuts[0].tensor = tensor;
    const Stage wave{1, blocks, 1, kDefaultArea.part(), 1, 1'000'000, 6'000'000};
    rank.receive({"peer", encode({reader, kRank, {wave}})}, now);
  };
  for (uint64_t reader = 1; reader <= 64; ++reader) stage(reader, 0, 0);
  while (rank.take_copy(0)) rank.finish_copy({}, 0);
  for (uint64_t reader = 1; alive && reader <= 64; ++reader) {
    rank.receive({"peer", encode({reader, kRank, {Alive{1}}})}, later);
  }
  stage(kHealthy, 1, later);
  const std::optional<Copy> gather = rank.take_copy(later);
  CHECK(gather && gather->stream->least_range() == large);
  return gather->end - gather->begin;
}

void idle_readers_give_way_to_a_healthy_one() {
  CHECK(first_range_beside_idle_readers(/*alive=*/false, 0.1) == 4 * kMiB);
  CHECK(first_range_beside_idle_readers(/*alive=*/true, 0.6) == 4 * kMiB);
  CHECK(first_range_beside_idle_readers(/*alive=*/false, 0.6) == 8 * kMiB);  // as if it were alone
}

}  // namespace

int main() {
  // Blocks of MLA, of a state, and of the largest size that can be staged.
  for (const uint64_t block_bytes : {uint64_t{144} << 10, 2 * kMiB, 16 * kMiB}) {
    RUN(a_wave_lands_beside_links_that_froze_one_after_another(block_bytes));
    RUN(a_wave_lands_beside_links_that_froze_at_once(block_bytes));
  }
  RUN(ranks_that_announce_nothing_get_no_share_of_the_area());
  RUN(only_the_stalls_of_other_links_leave_a_wave_less_room());
  RUN(past_what_the_area_bears_a_wave_fails_until_memory_comes_back());
  RUN(idle_readers_give_way_to_a_healthy_one());
}
