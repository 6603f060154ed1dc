#include "pump/rank.h"

namespace pdkv {
namespace {

constexpr size_t kMostReaders = 4096, kMostWavesOfAReader = 256;

// A reader says Alive at every tick, so after a short silence it is frozen, or at least held up.
// One that is alive but sends no Credit is stuck in the library, or on a very slow link. Either is
// *idle*: when another reader needs memory, it loses its waves if it holds more than its share.
constexpr Seconds kSilent = 3 * kTick, kStuck = 0.5;

// After so long a silence, a reader has no share at all.
constexpr Seconds kLongSilent = 0.5;

// The link idles while a pull's first range is gathered and its last one is scattered, so those
// are this many times smaller than the rest.
constexpr uint64_t kSmallRange = 4;

Outcome rank_is_gone() { return {kCacheGone, "the rank has restarted, slept or closed"}; }
Outcome staging_is_full() { return {kNoDeviceMemory, "no staging came free; see staging_bytes"}; }
Outcome taken_back() { return {kWaitTimeout, "the wave's staging ranges were taken back"}; }

Seconds from_microseconds(uint64_t count) { return static_cast<double>(count) / 1e6; }

}  // namespace

RankPump::RankPump(uint64_t cluster, CacheMap cache, Area area)
    : cluster_(cluster), cache_(std::move(cache)), area_(std::move(area)) {}

void RankPump::receive(const Frame& frame, Seconds now) {
  std::optional<Batch> batch = decode(frame.bytes);
  if (!batch) return;
  const uint64_t id = batch->reader;
  const bool gone = retired_ || fault_ || batch->rank != cluster_;
  if (gone || (readers_.size() >= kMostReaders && !readers_.contains(id))) {
    for (const Message& message : batch->messages) {
      const auto* stage = std::get_if<Stage>(&message);
      if (!stage) continue;
      // The answer bears the cluster id that the reader used. That may be the id from before a
      // restart, and the reader would ignore an answer under any other.
      outbox_[{frame.peer, id, batch->rank}].emplace_back(
          Refused{stage->wave, gone ? rank_is_gone() : staging_is_full()});
    }
    return;
  }
  Reader& reader = readers_[id];
  if (reader.waves.empty()) reader.advanced = now;
  reader.peer = frame.peer;
  reader.heard = now;
  for (Message& message : batch->messages) {
    if (auto* stage = std::get_if<Stage>(&message)) {
      on_stage(id, reader, *stage);
    } else if (const auto* credit = std::get_if<Credit>(&message)) {
      on_credit(id, reader, *credit, now);
    } else if (const auto* dropped = std::get_if<Drop>(&message)) {
      drop(reader, dropped->wave);
    } else if (const auto* alive = std::get_if<Alive>(&message)) {
      reader.oldest = std::max(reader.oldest, alive->oldest);
      while (!reader.waves.empty() && reader.waves.begin()->first < reader.oldest) {
        drop(reader, reader.waves.begin()->first);
      }
    }
  }
  if (reader.waves.empty()) readers_.erase(id);
}

void RankPump::on_stage(uint64_t id, Reader& reader, Stage& stage) {
  if (stage.wave < reader.oldest || reader.waves.contains(stage.wave)) return;
  if (reader.waves.size() >= kMostWavesOfAReader) {
    return say(id, reader.peer, Refused{stage.wave, staging_is_full()});
  }
  auto stream = Stream::of(cache_, std::move(stage.selection), stage.grain);
  const auto* made = std::get_if<StreamPtr>(&stream);
  if (!made || (*made)->least_range() > area_.part()) {
    const Outcome why{kInvalid, "the gather does not fit the cache or staging"};
    return say(id, reader.peer, Refused{stage.wave, why});
  }
  reader.weight = 1.0 / static_cast<double>(std::max<uint64_t>(stage.siblings, 1));
  reader.patience = from_microseconds(stage.patience_us);
  reader.lease = from_microseconds(stage.lease_us);
  reader.waves.emplace(stage.wave, Wave{++serials_, *made, stage.range_bytes});
}

void RankPump::on_credit(uint64_t id, Reader& reader, const Credit& credit, Seconds now) {
  const auto found = reader.waves.find(credit.wave);
  if (found == reader.waves.end() || found->second.serial != credit.serial) return;
  Wave& wave = found->second;
  const auto range = wave.announced.extract(credit.begin);
  if (!range) return;
  area_.give_back(range.mapped().offset);
  reader.held -= range.mapped().bytes;
  reader.advanced = now;
  if (!wave.has_more_to_gather() && wave.announced.empty()) {
    say(id, reader.peer, Kept{credit.wave, wave.serial});
    reader.waves.erase(found);
  }
}

void RankPump::tick(Seconds now) {
  for (auto& [id, reader] : readers_) {
    const bool being_served = reader.held > 0 || (gather_ && gather_->reader == id);
    if (now - reader.heard > reader.lease) {
      cancel(id, reader, taken_back());
    } else if (!being_served && now - reader.advanced > reader.patience) {
      cancel(id, reader, now - reader.heard > kLongSilent ? taken_back() : staging_is_full());
    }
  }
  std::erase_if(readers_, [](const auto& each) { return each.second.waves.empty(); });
}

std::optional<Copy> RankPump::take_copy(Seconds now) {
  if (gather_) return {};
  // The reader that holds least for its weight comes first, then the one that has waited longest.
  const auto order = [](const Reader& reader) {
    return std::pair(static_cast<double>(reader.held) / reader.weight, reader.advanced);
  };
  const auto ungathered = [](const auto& each) { return each.second.has_more_to_gather(); };
  auto first = readers_.end();
  for (auto each = readers_.begin(); each != readers_.end(); ++each) {
    if (now - each->second.heard > kSilent) continue;  // what it got would have to be taken back
    if (std::ranges::none_of(each->second.waves, ungathered)) continue;
    if (first == readers_.end() || order(each->second) < order(first->second)) first = each;
  }
  if (first == readers_.end()) return {};
  return gather_for(first->first, first->second, now);
}

// Finds memory for the next range of the reader's oldest unfinished wave.
std::optional<Copy> RankPump::gather_for(uint64_t id, Reader& reader, Seconds now) {
  auto& [number, wave] = *std::ranges::find_if(
      reader.waves, [](const auto& each) { return each.second.has_more_to_gather(); });
  const uint64_t begin = wave.gathered;
  const uint64_t own_share = share(reader, now);
  uint64_t end = wave.stream->range_end(begin, next_range_bytes(reader, number, own_share));
  Area::Gap gap = area_.find(end - begin);
  const bool within_share = reader.held == 0 || reader.held + end - begin <= own_share;
  while (gap.bytes < end - begin && within_share) {
    // Many small shares can leave no gap for one large block, and must then give way too.
    const bool starving = reader.held == 0 && gap.bytes < wave.stream->least_range();
    if (!take_back_for(id, starving, now)) break;
    gap = area_.find(end - begin);
  }
  // A reader that holds nothing gets a shorter range, if one fits. A reader that holds some ranges
  // waits instead, since its own Credits will soon free memory.
  if (gap.bytes < end - begin && reader.held == 0) end = wave.stream->range_end(begin, gap.bytes);
  if (gap.bytes < end - begin) return {};

  const Range range{gap.offset, area_.lend(gap.offset, end - begin)};
  gather_ = Gather{id, number, wave.serial, begin, end, range, now};
  ++copies_;
  return Copy{wave.stream, begin, end, range.offset, /*gather=*/true};
}

uint64_t RankPump::next_range_bytes(const Reader& reader, uint64_t number, uint64_t share) const {
  const Wave& wave = reader.waves.at(number);
  const uint64_t full = std::min({wave.range_bytes, area_.part(), share / Area::kParts});
  const uint64_t small = full / kSmallRange;
  const uint64_t left = wave.stream->bytes() - wave.gathered;
  if (left <= 2 * small) return left;
  if (wave.gathered == 0 && reader.held == 0) return small;
  const bool last_wave = number == reader.waves.rbegin()->first;
  return last_wave ? std::min(full, left - small) : full;
}

// The reader's fair part of the staging area, in bytes.
uint64_t RankPump::share(const Reader& reader, Seconds now) const {
  if (now - reader.heard > kLongSilent) return 0;
  double weights = 0;
  for (const auto& [id, each] : readers_) {
    if (now - each.heard <= kLongSilent) weights += each.weight;
  }
  return static_cast<uint64_t>(static_cast<double>(area_.bytes()) * reader.weight / weights);
}

// Frees memory for reader `id` by cancelling the waves of one other reader that is idle. That one
// must hold more than its share, unless reader `id` is `starving`. False if there is no such
// reader.
bool RankPump::take_back_for(uint64_t id, bool starving, Seconds now) {
  for (auto& [other_id, other] : readers_) {
    if (other_id == id || other.held == 0) continue;
    const bool idle = now - other.heard > kSilent || now - other.advanced > kStuck;
    if (idle && (starving || other.held > share(other, now))) {
      cancel(other_id, other, taken_back());
      readers_.erase(uint64_t{other_id});
      return true;
    }
  }
  return false;
}

void RankPump::finish_copy(const Failure& failure, Seconds now) {
  const Gather gather = *std::exchange(gather_, std::nullopt);
  const Outcome outcome = fault_.value_or(outcome_of(failure));
  if (outcome.code == kCopyFailed) fault_ = outcome;

  // The wave may have ended during the gather. Its range stayed lent, since the gather was still
  // writing there, and is freed only now.
  const auto found = readers_.find(gather.reader);
  const bool wanted = found != readers_.end() && found->second.waves.contains(gather.wave) &&
                      found->second.waves.at(gather.wave).serial == gather.serial;
  if (!wanted || !outcome.ok()) area_.give_back(gather.range.offset);
  if (!wanted) return;

  Reader& reader = found->second;
  if (!outcome.ok()) {
    cancel(gather.reader, reader, outcome);
    readers_.erase(found);
    return;
  }
  if (reader.held == 0) reader.advanced = now;  // the wait so far was not the reader's fault
  Wave& wave = reader.waves.at(gather.wave);
  wave.gathered = gather.end;
  wave.announced.emplace(gather.begin, gather.range);
  reader.held += gather.range.bytes;
  say(gather.reader, reader.peer,
      Ready{gather.wave, gather.serial, gather.begin, gather.end, gather.range.offset});
}

void RankPump::forget(uint64_t id) {
  if (auto reader = readers_.extract(id)) {
    cancel(id, reader.mapped(), {kNotLinked, "the rank has dropped its half of the link"});
  }
}

void RankPump::retire() {
  retired_ = true;
  for (auto& [id, reader] : readers_) cancel(id, reader, fault_.value_or(rank_is_gone()));
  readers_.clear();
}

std::vector<Work> RankPump::running(Seconds now) const {
  if (!gather_) return {};
  return {{copies_, /*link=*/0, /*copy=*/true, now - gather_->started}};
}

void RankPump::cancel(uint64_t id, Reader& reader, const Outcome& why) {
  while (!reader.waves.empty()) {
    const uint64_t wave = reader.waves.begin()->first;
    say(id, reader.peer, Refused{wave, why});
    drop(reader, wave);
  }
}

void RankPump::drop(Reader& reader, uint64_t number) {
  const auto wave = reader.waves.extract(number);
  if (!wave) return;
  for (const auto& [begin, range] : wave.mapped().announced) {
    area_.give_back(range.offset);
    reader.held -= range.bytes;
  }
}

void RankPump::say(uint64_t id, const std::string& peer, Message message) {
  outbox_[{peer, id, cluster_}].push_back(std::move(message));
}

std::vector<Frame> RankPump::take_frames() {
  std::vector<Frame> frames;
  for (auto& [route, messages] : outbox_) {
    const auto& [peer, reader, rank] = route;
    frames.push_back({peer, encode({reader, rank, std::move(messages)})});
  }
  outbox_.clear();
  return frames;
}

}  // namespace pdkv
