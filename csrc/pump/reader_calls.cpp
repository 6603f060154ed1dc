// A call's life in the reader's pump. It is chosen, taken by the driver, finished, scattered if it
// is staged, and released. Only at its release does it count for its waves, or free its memory.
#include <numeric>

#include "pump/reader.h"

namespace pdkv {
namespace {

constexpr size_t kCallsAtOnce = 2;  // on one link

// Orders failures, since the core hears only the gravest of those that concern one wave. Any that
// is unsettled is graver than any that is not. Among the unsettled, a plain FAILED says least: the
// library gives that code to the call behind one that timed out. A fault of memory says most.
int gravity(const Outcome& outcome, bool unsettled) {
  if (outcome.ok()) return 0;
  if (!unsettled) return 1;
  if (outcome.code == kFailed) return 2;
  return outcome.code == kDeviceMemoryError || outcome.code == kSuspectRemote ? 4 : 3;
}

// Doubles a read's unit for as long as its offsets, its length and `area_bytes` are multiples of
// the new one. The library spends time on each unit that a call lists, and a full range becomes
// one.
void coarsen(Read& read, uint64_t area_bytes) {
  while ((read.there | read.here | read.units) % 2 == 0 && area_bytes % (2 * read.unit) == 0) {
    read.there /= 2;
    read.here /= 2;
    read.units /= 2;
    read.unit *= 2;
  }
}

// Where the row that holds a position of the stream begins.
uint64_t row_start(const Stream& stream, uint64_t position) {
  if (stream.is_boundary(position)) return position;
  uint64_t whole_rows = 0;
  for (const Stretch& stretch : stream.stretches(0, position)) whole_rows += stretch.bytes();
  return whole_rows;
}

// A scatter of as many of the stream's bytes [begin, end) as a copier takes at once, which is whole
// rows. So a part of a row is described as one row of a narrower tensor: some whole heads, or some
// bytes of one head.
Copy first_scatter(const StreamPtr& stream, uint64_t begin, uint64_t end) {
  const uint64_t into_row = begin - row_start(*stream, begin);
  const uint64_t rows_end = row_start(*stream, end);
  if (into_row == 0 && rows_end > begin) return {stream, begin, rows_end, 0, /*gather=*/false};

  const Stretch row = stream->stretches(begin, begin + 1).front();
  const uint64_t bytes = std::min(end - begin, row.row_bytes() - into_row);
  TensorPlace place = row.place;
  place.lanes = 1;
  const uint64_t into_head = into_row % place.width;
  place.address += into_row / place.width * place.head_stride + into_head;
  if (into_head == 0 && bytes >= place.width) {
    place.heads = bytes / place.width;
  } else {
    place.heads = 1;
    place.width = std::min(bytes, place.width - into_head);
  }
  const Selection& whole = stream->selection();
  const uint64_t number = whole.first + row.from;
  Selection part{.cuts = {{0, 0, static_cast<uint32_t>(place.heads)}},
                 .blocks = {whole.blocks[number / stream->block_rows()]},
                 .first = number % stream->block_rows(),
                 .count = 1,
                 .piece = whole.piece};
  const StreamPtr narrow = std::get<StreamPtr>(Stream::of({place}, std::move(part), 1));
  return {narrow, 0, narrow->bytes(), 0, /*gather=*/false};
}

}  // namespace

// ---- Choosing the next call

// Links take turns, and on a link the oldest wave that has something to read comes first.
std::optional<ReaderPump::Choice> ReaderPump::choose(Seconds now) const {
  const auto is_active = [&](uint64_t id) { return !links_.at(id).in_library.empty(); };
  const bool crowded = most_links_ > 0 && static_cast<uint64_t>(std::ranges::count_if(
                                              turns_, is_active)) >= most_links_;
  std::optional<Budget> memory;
  // Set once a wave has found no memory but will soon. Later waves must not take it away.
  bool memory_awaited = false;
  for (const uint64_t id : turns_) {
    const Link& link = links_.at(id);
    if (!may_call(link)) continue;
    for (const auto& [number, wave] : link.waves) {
      if (wave.failed() || wave.taken >= wave.bytes) continue;
      const auto range = std::ranges::find_if(
          wave.ranges, [](const auto& each) { return each.second.next < each.second.end; });
      if (wave.stream && range == wave.ranges.end()) continue;  // the rank is still gathering
      if (!link.in_library.empty() && !wave.overlaps) break;
      // This link waits for one of the `most_links_` places. A link that kept getting second calls
      // would never give up its place, so no link behind this one gets a call either.
      if (crowded && link.in_library.empty()) return {};
      if (!wave.stream) return Choice{id, number, {}};
      if (memory_awaited) continue;
      if (!memory) memory = budget(now);
      if (auto piece = fit(id, wave, range->first, *memory)) return Choice{id, number, piece};
      memory_awaited = memory->sick.empty();
    }
  }
  return {};
}

bool ReaderPump::may_call(const Link& link) const {
  if (link.paused || link.unsettled || link.closed) return false;
  if (link.in_library.empty()) return true;
  const bool room = link.in_library.size() < kCallsAtOnce;
  return room && link.sound && calls_.at(*link.in_library.begin()).overlaps;
}

std::optional<Read> ReaderPump::take_read(Seconds now) {
  const std::optional<Choice> choice = choose(now);
  if (!choice) return {};
  Link& link = links_.at(choice->link);
  turns_.splice(turns_.end(), turns_, std::ranges::find(turns_, choice->link));

  const uint64_t number = ++call_numbers_;
  Call& call = calls_[number];
  call.link = choice->link;
  call.piece = choice->piece;
  call.started = now;
  call.overlaps = true;
  call.partners = link.in_library;
  for (const uint64_t partner : call.partners) calls_.at(partner).partners.insert(number);
  link.in_library.insert(number);

  Read read =
      call.piece ? staged_read(call, choice->wave, now) : direct_read(call, choice->wave, now);
  read.call = number;
  read.cluster = link.terms.cluster;
  return read;
}

// Takes the memory for the call's piece, and describes the piece in units.
Read ReaderPump::staged_read(Call& call, uint64_t wave, Seconds now) {
  Link& link = links_.at(call.link);
  const Piece& piece = *call.piece;
  Range& range = link.waves.at(wave).ranges.at(piece.range);
  range.next = piece.end;
  ++range.unreturned;
  area_.lend(piece.here.offset, piece.here.bytes);
  add_to_call(call, wave, piece.end - piece.begin, now);

  Read read;
  read.unit = unit(link);
  read.there = (range.offset + piece.begin - piece.range) / read.unit;
  read.here = piece.here.offset / read.unit;
  read.units = (piece.lead + piece.end - piece.begin + read.unit - 1) / read.unit;
  coarsen(read, std::gcd(area_.registered(), link.terms.staging_bytes));
  return read;
}

// Gives the call its first wave, and as many of the following ones as can share it.
Read ReaderPump::direct_read(Call& call, uint64_t first_wave, Seconds now) {
  Link& link = links_.at(call.link);
  const Wave& first = link.waves.at(first_wave);
  add_to_call(call, first_wave, first.bytes, now);
  for (auto next = link.waves.upper_bound(first_wave); next != link.waves.end(); ++next) {
    const Wave& wave = next->second;
    const bool alike = !wave.stream && first.shape != 0 && wave.shape == first.shape;
    if (!alike || wave.taken > 0 || call.bytes + wave.bytes > first.call_bytes) break;
    if (!call.partners.empty() && !wave.overlaps) break;
    add_to_call(call, next->first, wave.bytes, now);
  }
  Read read;
  read.waves = call.waves;
  return read;
}

// Lets the call read `bytes` of a wave. A wave's first call also ends its wait, which is noted.
void ReaderPump::add_to_call(Call& call, uint64_t number, uint64_t bytes, Seconds now) {
  Link& link = links_.at(call.link);
  Wave& wave = link.waves.at(number);
  if (!wave.end.touched) {
    const Seconds behind_others = std::clamp(link.last_return, wave.started, now) - wave.started;
    const bool awaited_rank = wave.stream && call.partners.empty();
    wave.end.staging = awaited_rank ? now - wave.started - behind_others : 0;
    wave.end.queued = now - wave.started - wave.end.staging;
    wave.end.touched = true;
  }
  wave.taken += bytes;
  ++wave.open;
  call.waves.push_back(number);
  call.bytes += bytes;
  call.overlaps = call.overlaps && wave.overlaps;
}

// ---- What comes of a call

void ReaderPump::finish_read(uint64_t number, const Outcome& outcome, bool unsettled, Seconds now) {
  Call& call = calls_.at(number);
  Link& link = links_.at(call.link);
  share_time(link, now);
  call.returned = true;
  link.in_library.erase(number);
  link.has_read = link.has_read || outcome.ok();
  link.sound = outcome.ok();
  link.paused = link.paused || !outcome.ok();
  link.unsettled = link.unsettled || unsettled;

  Wave& first = link.waves.at(call.waves.front());
  first.heard = now;
  first.end.timed_bytes += call.bytes;
  first.end.timed_seconds += now - std::max(link.last_return, first.started);
  link.last_return = now;

  // A failure is shared with every call that has this one for a partner.
  const auto suffer = [&](Call& each) {
    if (gravity(outcome, unsettled) <= gravity(each.outcome, each.unsettled)) return;
    each.outcome = outcome;
    each.unsettled = unsettled;
  };
  suffer(call);
  std::vector<uint64_t> concerned;
  for (auto& [other_number, other] : calls_) {
    if (other.partners.erase(number) == 0) continue;
    suffer(other);
    concerned.push_back(other_number);
  }
  // The Credit and the scatter need not wait for the partners. If a partner fails, this call and
  // its wave fail too, and what was scattered does not count.
  if (call.piece && call.outcome.ok() && !first.failed()) {
    return_credit(link, call);
    call.scattering = true;
    scatters_.push_back(number);
  }
  concerned.push_back(number);
  for (const uint64_t each : concerned) release_if_done(each, now);
}

// Shares the time since the link's last return among all the waves that are in the library, by
// their bytes. It cannot all go to the call that has returned: Python makes a direct call in parts,
// one for each size of page, and the partner's parts may have run in between.
void ReaderPump::share_time(Link& link, Seconds now) {
  const Seconds seconds = now - std::max(link.last_return, link.waves.begin()->second.started);
  uint64_t all_bytes = 0;
  for (const uint64_t number : link.in_library) all_bytes += calls_.at(number).bytes;
  for (const uint64_t number : link.in_library) {
    const Call& call = calls_.at(number);
    for (const uint64_t each : call.waves) {
      Wave& wave = link.waves.at(each);
      const uint64_t bytes = call.piece ? call.bytes : wave.bytes;
      wave.end.link_seconds +=
          seconds * static_cast<double>(bytes) / static_cast<double>(all_bytes);
    }
  }
}

// Sends a range's Credit, if this call was the last that had to return for it.
void ReaderPump::return_credit(Link& link, const Call& call) {
  Wave& wave = link.waves.at(call.waves.front());
  Range& range = wave.ranges.at(call.piece->range);
  if (--range.unreturned > 0 || range.next < range.end) return;
  say(call.link, Credit{call.waves.front(), wave.serial, call.piece->range});
}

std::optional<Copy> ReaderPump::take_copy(Seconds now) {
  while (!scatter_ && !scatters_.empty()) {
    const uint64_t number = scatters_.front();
    scatters_.pop_front();
    Call& call = calls_.at(number);
    const Wave& wave = links_.at(call.link).waves.at(call.waves.front());
    if (wave.failed() || !call.outcome.ok()) {
      call.scattering = false;
      release_if_done(number, now);
      continue;
    }
    scatter_ = number;
    scatter_started_ = now;
    const Piece& piece = *call.piece;
    Copy copy = first_scatter(wave.stream, piece.begin + call.scattered, piece.end);
    copy.offset = piece.here.offset + piece.lead + call.scattered;
    call.scattered += copy.end - copy.begin;
    return copy;
  }
  return {};
}

void ReaderPump::finish_copy(const Failure& failure, Seconds now) {
  const uint64_t number = *std::exchange(scatter_, std::nullopt);
  Call& call = calls_.at(number);
  const Outcome outcome = fault_.value_or(outcome_of(failure));
  if (outcome.code == kCopyFailed) fault_ = outcome;
  if (!outcome.ok()) fail(call.link, call.waves.front(), outcome);
  if (call.piece->begin + call.scattered < call.piece->end) return scatters_.push_front(number);
  call.scattering = false;
  release_if_done(number, now);
}

// Once a call and its partners have returned and its scatter is over, frees or pins its memory, and
// passes its outcome on to its waves.
void ReaderPump::release_if_done(uint64_t number, Seconds now) {
  const auto found = calls_.find(number);
  const bool settled = found->second.returned && found->second.partners.empty();
  if (!settled || found->second.scattering) return;
  const Call call = std::move(found->second);
  calls_.erase(found);
  Link& link = links_.at(call.link);
  if (call.piece && call.unsettled) {
    link.pinned.push_back(call.piece->here);
    pinning_.insert(call.link);
  } else if (call.piece) {
    area_.give_back(call.piece->here.offset);
  }
  for (const uint64_t each : call.waves) {
    Wave& wave = link.waves.at(each);
    --wave.open;
    if (call.outcome.ok()) {
      ++wave.end.calls;
      wave.end.bytes += call.piece ? call.bytes : wave.bytes;
    } else {
      fail(call.link, each, call.outcome);
      // A failed call replaces any other cause, such as a stop, since the core must deal with it.
      const int known = wave.end.call_failed ? gravity(wave.end.outcome, wave.end.unsettled) : 0;
      if (gravity(call.outcome, call.unsettled) > known) {
        wave.end.outcome = call.outcome;
        wave.end.call_failed = true;
        wave.end.unsettled = call.unsettled;
      }
    }
    end_if_done(call.link, each, now);
  }
}

}  // namespace pdkv
