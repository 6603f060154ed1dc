// The two halves of the pump, driven by hand.
#include <cstring>
#include <deque>

#include "caches.h"
#include "pump/copier.h"
#include "pump/rank.h"
#include "pump/reader.h"

using namespace pdkv;

namespace {

constexpr uint64_t kReader = 1, kRank = 2, kLink = 7;
constexpr Seconds kCallTimeout = 0.5;
constexpr Shape kShape{2, 24, 4, 2, 6};

Frame frame_of(std::vector<Message> messages, uint64_t rank = kRank) {
  return {"peer", encode({kReader, rank, std::move(messages)})};
}

struct Side {
  TestCache cache;
  Bytes staging;
  HostCopier copier;

  Side(uint64_t staging_bytes, const Shape& shape, Dice& dice)
      : cache(shape, dice),
        staging(staging_bytes),
        copier(cache.map, address_of(staging.data()), staging_bytes) {}
};

// A reader and a rank. Each `step` is one event, chosen at random among those that are due.
struct Pair {
  Dice dice;
  Side here, there;
  ReaderPump reader;
  RankPump rank;
  Seconds now = 0;
  std::deque<Frame> to_reader, to_rank;
  std::vector<Read> reads;
  std::optional<Copy> gather, scatter;
  bool scatters_return = true;

  explicit Pair(uint64_t seed, Area mine = {1024, 64}, Area theirs = {1024, 64},
                const Shape& shape = kShape)
      : dice(seed),
        here(mine.bytes(), shape, dice),
        there(theirs.bytes(), shape, dice),
        reader(kReader, here.cache.map, mine, kCallTimeout, /*most_links=*/0),
        rank(kRank, there.cache.map, theirs) {
    reader.open_link(kLink, {kRank, "peer", theirs.bytes(), theirs.cell(), 1});
  }

  void start(uint64_t wave, uint64_t link = kLink) {
    const Selection block = whole_blocks(kShape, {wave});
    reader.start_staged(link, wave, block, block, 256, /*overlaps=*/true, now);
  }

  void collect() {
    if (!gather) gather = rank.take_copy(now);
    if (!scatter) scatter = reader.take_copy(now);
    while (const auto read = reader.take_read(now)) reads.push_back(*read);
    CHECK(reads.size() <= 2);
    for (Frame& frame : reader.take_frames()) to_rank.push_back(std::move(frame));
    for (Frame& frame : rank.take_frames()) to_reader.push_back(std::move(frame));
  }

  bool is_quiet() const {
    return !gather && !scatter && reads.empty() && to_rank.empty() && to_reader.empty();
  }

  void step() {
    const uint64_t event = dice.below(5);
    if (event == 0 && gather) {
      CHECK(gather->offset + gather->end - gather->begin <= there.staging.size());
      rank.finish_copy(there.copier.copy(*std::exchange(gather, std::nullopt)), now);
    } else if (event == 1 && scatter && scatters_return) {
      reader.finish_copy(here.copier.copy(*std::exchange(scatter, std::nullopt)), now);
    } else if (event == 2 && !reads.empty()) {
      std::swap(reads[dice.below(reads.size())], reads.back());
      const Read read = reads.back();
      reads.pop_back();
      CHECK((read.here + read.units) * read.unit <= here.staging.size());
      CHECK((read.there + read.units) * read.unit <= there.staging.size());
      std::memcpy(&here.staging[read.here * read.unit], &there.staging[read.there * read.unit],
                  read.units * read.unit);
      reader.finish_read(read.call, {}, /*unsettled=*/false, now);
    } else if (event == 3 && !to_rank.empty()) {
      rank.receive(to_rank.front(), now);
      to_rank.pop_front();
    } else if (event == 4 && !to_reader.empty()) {
      reader.receive(to_reader.front(), now);
      to_reader.pop_front();
    }
    collect();
  }

  void tick() {
    now += kTick;
    reader.tick(now);
    rank.tick(now);
    collect();
  }

  // Until every wave has ended, and neither side holds any memory.
  void drain() {
    for (const Seconds deadline = now + 60; reader.active() || rank.active() || !is_quiet();) {
      CHECK(now < deadline);
      for (tick(); !is_quiet();) step();
    }
    CHECK(reader.area().used() == 0 && rank.area().used() == 0);
  }

  int64_t only_end() {
    const std::vector<WaveEnd> ends = reader.take_ends();
    CHECK(ends.size() == 1);
    return ends[0].outcome.code;
  }
};

void disturb(std::deque<Frame>& frames, Dice& dice) {
  if (frames.empty()) return;
  const uint64_t how = dice.below(3);
  if (how != 0) frames.push_back(Frame(frames.front()));
  if (how != 1) frames.pop_front();
}

void waves_land_with_the_right_bytes_or_fail(bool hostile) {
  uint64_t landed = 0, failed = 0, of_many_calls = 0;
  for (uint64_t seed = 0; seed < 300; ++seed) {
    Dice dice(seed);
    const auto area = [&] { return Area(dice.among({512, 1024, 4096}), dice.among({16, 64})); };
    Pair pair(seed, area(), area());
    std::vector<Selection> theirs, mine;
    for (uint64_t wave = 0; wave < 4; ++wave) {
      std::vector<uint64_t> from = dice.permutation(kShape.entries), to = dice.permutation(6);
      for (uint64_t& block : to) block += 6 * wave;
      theirs.push_back(whole_blocks(kShape, from));
      mine.push_back(whole_blocks(kShape, to));
      theirs[wave].first = mine[wave].first = dice.among({0, 0, 1, 2});
      theirs[wave].count = mine[wave].count = dice.between(1, 22);
      pair.reader.start_staged(kLink, wave, theirs[wave], mine[wave], dice.among({0, 100, 4096}),
                               !dice.one_in(4), pair.now);
    }
    const auto check_ends = [&] {
      for (const WaveEnd& end : pair.reader.take_ends()) {
        ++(end.outcome.ok() ? landed : failed);
        of_many_calls += end.calls > 2;
        if (!end.outcome.ok()) continue;
        CHECK(pair.here.cache.stream_of(mine[end.wave]) ==
              pair.there.cache.stream_of(theirs[end.wave]));
      }
    };
    for (pair.collect(); !pair.is_quiet(); check_ends()) {
      if (hostile && dice.one_in(40)) disturb(dice.one_in(2) ? pair.to_rank : pair.to_reader, dice);
      if (hostile && dice.one_in(40)) pair.tick();
      if (hostile && dice.one_in(300)) pair.reader.stop(kLink, dice.below(4), pair.now);
      if (hostile && dice.one_in(500)) {
        pair.rank.forget(kReader);
        std::ranges::fill(pair.there.staging, std::byte{0xEE});
      }
      pair.step();
    }
    CHECK(hostile || !pair.reader.active());  // it has needed no tick
    pair.drain();
    check_ends();
  }
  CHECK(landed + failed == 1200 && landed > 300 && of_many_calls > 100);
  CHECK(hostile ? failed > 100 : failed == 0);
}

// Overwrites some bytes of a frame with a number that is likely to be an edge case.
void mangle(std::string& bytes, Dice& dice) {
  const uint64_t number = dice.among({0, 1, 2, dice.below(2048), dice.any(), UINT32_MAX,
                                      uint64_t{1} << 32, uint64_t{1} << 63, UINT64_MAX});
  const size_t at = dice.one_in(4) ? dice.below(bytes.size()) : 21 + 8 * dice.below(20);
  if (at < bytes.size()) std::memcpy(&bytes[at], &number, std::min<size_t>(8, bytes.size() - at));
  if (dice.one_in(10)) bytes.resize(dice.between(1, bytes.size()));
}

void whatever_decodes_encodes_to_the_same_bytes() {
  const Stage stage{1, whole_blocks(kShape, {3, 1}), 4, 256, 1, 1000, 2000};
  const Frame frame = frame_of({stage, Credit{1, 2, 3}, Drop{4}, Alive{5}, Ready{1, 2, 3, 4, 5},
                                Kept{6, 7}, Refused{8, {kCacheGone, "gone"}}});
  CHECK(decode(frame.bytes).value().messages.size() == 7);
  Dice dice(1);
  uint64_t decoded = 0, refused = 0;
  for (int round = 0; round < 20000; ++round) {
    std::string bytes = frame.bytes;
    mangle(bytes, dice);
    const std::optional<Batch> batch = decode(bytes);
    ++(batch ? decoded : refused);
    if (batch) CHECK(encode(*batch) == bytes);
  }
  CHECK(decoded > 2000 && refused > 2000);
}

// The sanitizers, and the bounds that `step` checks, say whether any byte goes astray.
void nonsense_from_a_peer_leaves_nothing_behind() {
  uint64_t ended = 0, invalid = 0;
  for (uint64_t seed = 0; seed < 2000; ++seed) {
    Pair pair(seed);
    for (uint64_t wave = 0; wave < 3; ++wave) {
      const Selection blocks = whole_blocks(kShape, {wave, wave + 3, wave + 6});
      pair.reader.start_staged(kLink, wave, blocks, blocks, 256, /*overlaps=*/true, pair.now);
      pair.collect();
    }
    while (!pair.is_quiet()) {
      auto& frames = pair.dice.one_in(2) ? pair.to_rank : pair.to_reader;
      if (!frames.empty() && pair.dice.one_in(6)) mangle(frames.front().bytes, pair.dice);
      pair.step();
    }
    pair.rank.retire();  // since a mangled lease may never run out
    pair.drain();
    for (const WaveEnd& end : pair.reader.take_ends()) {
      ++ended;
      invalid += end.outcome.code == kInvalid;
    }
  }
  CHECK(ended == 6000 && invalid > 300);
}

void a_rank_with_an_odd_cell_size_is_not_read_from() {
  for (const auto& [bytes, cell] :
       {std::pair<uint64_t, uint64_t>{1024, 0}, {960, 48}, {1000, 64}}) {
    Pair pair(1);
    pair.reader.open_link(kLink + 1, {kRank, "peer", bytes, cell, 1});
    pair.start(1, kLink + 1);
    CHECK(pair.only_end() == kInvalid);
  }
}

void a_wave_that_is_kept_before_it_is_read_fails() {
  Pair pair(1);
  pair.start(1);
  pair.reader.receive(frame_of({Kept{1, 0}}), pair.now);
  CHECK(pair.only_end() == kInvalid);
}

void a_rank_cannot_report_a_fault_of_the_readers_device() {
  Pair pair(1);
  pair.start(1);
  pair.start(2);
  pair.reader.receive(frame_of({Refused{1, {kDeviceMemoryError, ""}}}), pair.now);
  CHECK(pair.only_end() == kInvalid);
  pair.reader.receive(frame_of({Refused{2, {kCacheGone, ""}}}), pair.now);
  CHECK(pair.only_end() == kCacheGone);
}

void a_request_for_an_earlier_rank_does_not_disturb_this_ones_answers() {
  Pair pair(1);
  pair.start(2);
  pair.rank.receive(pair.reader.take_frames().at(0), pair.now);
  pair.rank.finish_copy(pair.there.copier.copy(pair.rank.take_copy(pair.now).value()), pair.now);
  pair.rank.receive(frame_of({Stage{}}, kRank + 1), pair.now);
  pair.drain();
  CHECK(pair.only_end() == kSuccess);
}

void no_copy_is_believed_after_one_has_failed(bool gather) {
  Pair pair(1);
  pair.start(1);
  pair.start(2);
  pair.collect();
  pair.scatters_return = false;
  while (!(gather ? pair.gather : pair.scatter) || (!gather && pair.rank.active())) pair.step();
  pair.scatters_return = true;
  const Error error{EIO, "a launch failed"};
  if (gather) {
    pair.gather.reset();
    pair.rank.finish_copy(error, pair.now);
  } else {
    pair.scatter.reset();
    pair.reader.finish_copy(error, pair.now);
  }
  pair.drain();
  const std::vector<WaveEnd> ends = pair.reader.take_ends();
  CHECK(ends.size() == 2);
  for (const WaveEnd& end : ends) CHECK(end.outcome.code == kCopyFailed);
}

void waves_past_a_ranks_limit_are_out_of_memory() {
  Pair pair(1);
  const auto refusal = [&](uint64_t reader, uint64_t wave) -> int64_t {
    const Stage stage{wave, whole_blocks(kShape, {0}), 1, 256, 1, 1'000'000, 1'000'000};
    pair.rank.receive({"peer", encode({reader, kRank, {stage}})}, 0);
    const std::vector<Frame> frames = pair.rank.take_frames();
    if (frames.empty()) return kSuccess;
    return std::get<Refused>(decode(frames[0].bytes)->messages[0]).outcome.code;
  };
  for (uint64_t wave = 0; wave < 256; ++wave) CHECK(refusal(0, wave) == kSuccess);
  CHECK(refusal(0, 256) == kNoDeviceMemory);
  for (uint64_t reader = 1; reader < 4096; ++reader) CHECK(refusal(reader, 0) == kSuccess);
  CHECK(refusal(4096, 0) == kNoDeviceMemory);
}

// A reader beside a link that has stalled, so that its pieces are single cells and split its rows.
void pieces_that_split_rows_and_heads_land_with_the_right_bytes() {
  uint64_t split_rows = 0;
  for (uint64_t seed = 0; seed < 500; ++seed) {
    Dice dice(seed);
    const Shape shape = Shape::random(dice);
    const uint64_t cell = dice.among({16, 64, 256});
    Pair pair(seed, Area(64 * cell, cell), Area(1 << 16, dice.among({16, 64, 1024})), shape);
    const Selection rows = random_selection(shape, dice);
    pair.reader.open_link(kLink + 1, {kRank + 1, "frozen", kMiB, cell, 1});
    pair.reader.start_staged(kLink + 1, 1, rows, rows, 256, /*overlaps=*/true, pair.now);
    const uint64_t bytes = pair.there.cache.stream_of(rows).size();
    pair.reader.receive(frame_of({Ready{1, 1, 0, bytes, 0}}, kRank + 1), pair.now);
    pair.reader.finish_read(pair.reader.take_read(pair.now).value().call, {kFailed, ""},
                            /*unsettled=*/true, pair.now);
    pair.reader.take_frames();
    CHECK(pair.only_end() == kFailed);

    const std::vector<Bytes> before = pair.here.cache.allocations;
    const std::vector<std::byte*> places = pair.here.cache.places_of(rows);
    const Bytes stream = pair.there.cache.stream_of(rows);
    for (size_t at = 0; at < places.size(); ++at) *places[at] = stream[at];
    const std::vector<Bytes> expected = pair.here.cache.allocations;
    pair.here.cache.restore(before);

    pair.reader.start_staged(kLink, 2, rows, rows, 4096, /*overlaps=*/true, pair.now);
    for (pair.collect(); !pair.is_quiet(); pair.step()) {
      split_rows += pair.scatter && pair.scatter->stream->selection().count < rows.count;
    }
    CHECK(pair.only_end() == kSuccess && pair.here.cache.allocations == expected);
  }
  CHECK(split_rows > 1000);
}

void a_link_beyond_the_bound_gets_a_turn() {
  ReaderPump reader(kReader, {}, Area(0, 0), kCallTimeout, /*most_links=*/1);
  for (const uint64_t link : {1U, 2U}) {
    reader.open_link(link, {/*cluster=*/link, "peer", 0, 0, 1});
    for (uint64_t wave = 0; wave < 20; ++wave) {
      reader.start_direct(link, 100 * link + wave, 1, 0, 0, /*overlaps=*/true, 0);
    }
  }
  std::deque<Read> reads;
  std::array<int, 3> calls{};
  for (int round = 0; round < 16; ++round) {
    while (const auto read = reader.take_read(0)) reads.push_back(*read);
    CHECK(!reads.empty() && reads.front().cluster == reads.back().cluster);
    ++calls.at(reads.front().cluster);
    reader.finish_read(reads.front().call, {}, /*unsettled=*/false, 0);
    reads.pop_front();
  }
  CHECK(calls[1] >= 4 && calls[2] >= 4);
}

void calls_that_take_turns_in_the_library_share_its_time_by_their_bytes() {
  Pair pair(1);
  const auto start = [&](uint64_t wave) {
    pair.reader.start_direct(kLink, wave, 100, /*shape=*/1, 1000, /*overlaps=*/true, 0);
  };
  start(1);  // a link has two calls at once only after one has succeeded
  pair.reader.finish_read(pair.reader.take_read(0).value().call, {}, /*unsettled=*/false, 0);
  CHECK(pair.only_end() == 0);
  start(2);
  const Read first = pair.reader.take_read(0).value();
  for (const uint64_t wave : {3, 4, 5}) start(wave);
  const Read second = pair.reader.take_read(0).value();
  pair.reader.finish_read(first.call, {}, /*unsettled=*/false, 0.25);
  pair.reader.finish_read(second.call, {}, /*unsettled=*/false, 0.25);
  const std::vector<WaveEnd> ends = pair.reader.take_ends();
  CHECK(ends.size() == 4);
  for (const WaveEnd& end : ends) CHECK(end.link_seconds == 0.25 / 4);
}

}  // namespace

int main() {
  RUN(waves_land_with_the_right_bytes_or_fail(/*hostile=*/false));
  RUN(waves_land_with_the_right_bytes_or_fail(/*hostile=*/true));
  RUN(whatever_decodes_encodes_to_the_same_bytes());
  RUN(nonsense_from_a_peer_leaves_nothing_behind());
  RUN(a_rank_with_an_odd_cell_size_is_not_read_from());
  RUN(a_wave_that_is_kept_before_it_is_read_fails());
  RUN(a_rank_cannot_report_a_fault_of_the_readers_device());
  RUN(a_request_for_an_earlier_rank_does_not_disturb_this_ones_answers());
  RUN(no_copy_is_believed_after_one_has_failed(/*gather=*/true));
  RUN(no_copy_is_believed_after_one_has_failed(/*gather=*/false));
  RUN(waves_past_a_ranks_limit_are_out_of_memory());
  RUN(pieces_that_split_rows_and_heads_land_with_the_right_bytes());
  RUN(a_link_beyond_the_bound_gets_a_turn());
  RUN(calls_that_take_turns_in_the_library_share_its_time_by_their_bytes());
}
