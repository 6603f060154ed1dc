#include "pump/reader.h"

#include <numeric>

namespace pdkv {
namespace {

constexpr size_t kCallsAtOnce = 2;   // on a link
constexpr uint64_t kLeaseCalls = 3;  // a range may wait for the calls ahead of it, and then be read

// A range crosses a healthy link in a few milliseconds. One that takes this long may never land.
constexpr Seconds kStalled = 0.1;

// A link that freezes pins at most three pieces: two in the library, and one that awaits them.
constexpr uint64_t kPiecesAtRisk = 3;

Outcome link_is_gone() { return {kNotLinked, "the link was taken down"}; }

// Of two failures that concern one wave, the core hears the graver. A plain FAILED says least among
// those that leave reads on the wire: the call behind one that timed out gets that code.
int gravity(const Outcome& outcome, bool unsettled) {
  if (outcome.ok()) return 0;
  if (!unsettled) return 1;
  if (outcome.code == kFailed) return 2;
  return outcome.code == kDeviceMemoryError || outcome.code == kSuspectRemote ? 4 : 3;
}

// The core acts on some codes as the library's word about this device, so a rank may not give
// those.
Outcome refusal_of(const Outcome& said) {
  for (const int64_t code : {kWaitTimeout, kCacheGone, kNotLinked, kNoDeviceMemory, kCopyFailed}) {
    if (said.code == code) return said;
  }
  return {kInvalid, said.message};
}

// The library spends time on each unit that a call lists, so they are made as large as the read and
// both areas allow. A full range is then one unit.
void coarsen(Read& read, uint64_t area_bytes) {
  while ((read.there | read.here | read.units) % 2 == 0 && area_bytes % (2 * read.unit) == 0) {
    read.there /= 2;
    read.here /= 2;
    read.units /= 2;
    read.unit *= 2;
  }
}

uint64_t in_microseconds(Seconds seconds) { return static_cast<uint64_t>(seconds * 1e6); }

}  // namespace

ReaderPump::ReaderPump(uint64_t cluster, CacheMap cache, Area area, Seconds call_timeout,
                       uint64_t most_links)
    : cluster_(cluster),
      cache_(std::move(cache)),
      area_(std::move(area)),
      call_timeout_(call_timeout),
      most_links_(most_links) {}

// ---- What the core asks for

void ReaderPump::open_link(uint64_t link, LinkTerms terms) {
  links_[link].terms = std::move(terms);
}

void ReaderPump::close_link(uint64_t id, Seconds now) {
  Link& link = links_.at(id);
  link.closed = true;
  std::vector<uint64_t> unfinished;
  for (const auto& [number, wave] : link.waves) {
    if (wave.stream || wave.taken == 0) unfinished.push_back(number);
  }
  for (const uint64_t number : unfinished) {
    fail(id, number, link_is_gone());
    end_if_done(id, number, now);
  }
}

void ReaderPump::resume_link(uint64_t id) {
  if (const auto link = links_.find(id); link != links_.end()) link->second.paused = false;
}

void ReaderPump::forget_link(uint64_t id) {
  const auto link = links_.find(id);
  if (link == links_.end() || !link->second.waves.empty()) return;
  for (const Area::Gap& range : link->second.pinned) area_.give_back(range.offset);
  pinning_.erase(id);
  speaking_.erase(id);
  links_.erase(link);
}

ReaderPump::Wave& ReaderPump::add_wave(uint64_t id, uint64_t number, uint64_t bytes, bool overlaps,
                                       Seconds now) {
  Link& link = links_.at(id);
  if (link.waves.empty()) turns_.push_back(id);
  Wave& wave = link.waves[number];
  wave.bytes = bytes;
  wave.overlaps = overlaps;
  wave.heard = wave.started = now;
  wave.end.wave = number;
  return wave;
}

void ReaderPump::start_direct(uint64_t link, uint64_t number, uint64_t bytes, uint64_t shape,
                              uint64_t call_bytes, bool overlaps, Seconds now) {
  Wave& wave = add_wave(link, number, std::max<uint64_t>(bytes, 1), overlaps, now);
  wave.shape = shape;
  wave.call_bytes = call_bytes;
  if (links_.at(link).closed) fail(link, number, link_is_gone());
  end_if_done(link, number, now);
}

void ReaderPump::start_staged(uint64_t id, uint64_t number, Selection theirs, Selection mine,
                              uint64_t range_bytes, bool overlaps, Seconds now) {
  const uint64_t grain = Stream::natural_grain(cache_, mine);
  auto stream = Stream::of(cache_, std::move(mine), grain);
  Link& link = links_.at(id);
  Wave& wave = add_wave(id, number, 1, overlaps, now);
  if (const auto* error = std::get_if<Error>(&stream)) {
    fail(id, number, {kInvalid, error->message});
  } else if (link.closed) {
    fail(id, number, link_is_gone());
  } else if (const uint64_t step = unit(link);
             step == 0 || area_.page() % step != 0 || link.terms.staging_bytes % step != 0) {
    fail(id, number, {kInvalid, "its staging area and ours have no page size in common"});
  } else {
    wave.stream = std::get<StreamPtr>(stream);
    wave.bytes = wave.stream->bytes();
    ++staged_waves_;
    say(id,
        Stage{number, std::move(theirs), grain, range_bytes, link.terms.siblings,
              in_microseconds(call_timeout_ / 2), in_microseconds(kLeaseCalls * call_timeout_)});
  }
  end_if_done(id, number, now);
}

void ReaderPump::stop(uint64_t id, uint64_t number, Seconds now) {
  const auto link = links_.find(id);
  if (link == links_.end() || !link->second.waves.contains(number)) return;
  const Wave& wave = link->second.waves.at(number);
  if (!wave.stream && wave.taken > 0) return;  // its one call is in the library, and may well land
  fail(id, number, {kStopped, "the wave was stopped"});
  end_if_done(id, number, now);
}

std::vector<WaveEnd> ReaderPump::take_ends() { return std::exchange(ends_, {}); }

// ---- Choosing the next call

std::optional<ReaderPump::Choice> ReaderPump::choose(Seconds now) const {
  const auto is_active = [&](uint64_t id) { return !links_.at(id).in_library.empty(); };
  const bool crowded = most_links_ > 0 && static_cast<uint64_t>(std::ranges::count_if(
                                              turns_, is_active)) >= most_links_;
  std::optional<Budget> memory;
  bool memory_awaited = false;  // by a link whose turn comes first
  for (const uint64_t id : turns_) {
    const Link& link = links_.at(id);
    if (!may_call(link)) continue;
    for (const auto& [number, wave] : link.waves) {
      if (wave.failed() || wave.taken >= wave.bytes) continue;
      const auto range = std::ranges::find_if(
          wave.ranges, [](const auto& each) { return each.second.next < each.second.end; });
      if (wave.stream && range == wave.ranges.end()) continue;  // the rank is still gathering
      if (!link.in_library.empty() && !wave.overlaps) break;
      // A link that always has a second call would never give up its place, so none gets one now.
      if (crowded && link.in_library.empty()) return {};
      if (!wave.stream) return Choice{id, number, {}};
      if (memory_awaited) continue;
      if (!memory) memory = budget(now);
      if (auto piece = fit(link, wave, range->first, *memory)) return Choice{id, number, piece};
      memory_awaited = memory->will_free;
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

bool ReaderPump::is_sick(const Link& link, Seconds now) const {
  if (link.unsettled) return true;
  return !link.in_library.empty() && now - calls_.at(*link.in_library.begin()).started > kStalled;
}

// Healthy links may put three quarters of the area at risk. Once some links are sick, they get a
// part of what is left, and that part shrinks as more fall sick. So the area outlasts many.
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
  const auto sharers = std::ranges::count_if(turns_, [&](uint64_t id) {
    return !sick.contains(id) && links_.at(id).waves.begin()->second.stream;
  });
  const uint64_t each = budget.usable / static_cast<uint64_t>(std::max<ptrdiff_t>(sharers, 1));
  budget.piece = std::max(area_.page(), each / kPiecesAtRisk / area_.page() * area_.page());
  return budget;
}

// The next piece of a range, if there is memory for it. The library reads whole units.
std::optional<ReaderPump::Piece> ReaderPump::fit(const Link& link, const Wave& wave, uint64_t start,
                                                 const Budget& budget) const {
  const Range& range = wave.ranges.at(start);
  const uint64_t begin = range.next, lead = (range.offset + begin - start) % unit(link);
  const auto end_within = [&](uint64_t bytes) {
    const uint64_t most = bytes > lead ? bytes - lead : 0;
    return most >= range.end - begin ? range.end : wave.stream->range_end(begin, most);
  };
  uint64_t end = end_within(budget.piece);
  Area::Gap gap = area_.find(lead + end - begin);
  if (gap.bytes < lead + end - begin && !budget.will_free) end = end_within(gap.bytes);
  const uint64_t bytes = area_.whole_pages(lead + end - begin);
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

  Read read;
  read.call = number;
  read.cluster = link.terms.cluster;
  auto next = link.waves.find(choice->wave);
  Wave& first = next->second;
  if (const auto& piece = call.piece) {
    Range& range = first.ranges.at(piece->range);
    range.next = piece->end;
    ++range.unreturned;
    area_.lend(piece->here.offset, piece->here.bytes);
    enter(call, choice->wave, piece->end - piece->begin, now);
    read.unit = unit(link);
    read.there = (range.offset + piece->begin - piece->range) / read.unit;
    read.here = piece->here.offset / read.unit;
    read.units = (piece->lead + piece->end - piece->begin + read.unit - 1) / read.unit;
    coarsen(read, std::gcd(area_.registered(), link.terms.staging_bytes));
    return read;
  }
  enter(call, choice->wave, first.bytes, now);
  for (++next; next != link.waves.end(); ++next) {
    const Wave& wave = next->second;
    const bool alike = !wave.stream && first.shape != 0 && wave.shape == first.shape;
    if (!alike || wave.taken > 0 || call.bytes + wave.bytes > first.call_bytes) break;
    if (!call.partners.empty() && !wave.overlaps) break;
    enter(call, next->first, wave.bytes, now);
  }
  read.waves = call.waves;
  return read;
}

void ReaderPump::enter(Call& call, uint64_t number, uint64_t bytes, Seconds now) {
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
  link.sound = outcome.ok();
  link.paused = link.paused || !outcome.ok();
  link.unsettled = link.unsettled || unsettled;

  Wave& first = link.waves.at(call.waves.front());
  first.heard = now;
  first.end.timed_bytes += call.bytes;
  first.end.timed_seconds += now - std::max(link.last_return, first.started);
  link.last_return = now;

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
  // Neither the credit nor the scatter waits for the partners: if those fail, so does the wave.
  if (call.piece && call.outcome.ok() && !first.failed()) {
    return_credit(link, call);
    call.scattering = true;
    scatters_.push_back(number);
  }
  concerned.push_back(number);
  for (const uint64_t each : concerned) release_if_done(each, now);
}

// The time since the last return goes to all that is in the library, by its bytes. A direct call
// has a part for each size of page, and its partner's parts may run in between.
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
    return Copy{wave.stream, piece.begin, piece.end, piece.here.offset + piece.lead,
                /*gather=*/false};
  }
  return {};
}

void ReaderPump::finish_copy(const Failure& failure, Seconds now) {
  const uint64_t number = *std::exchange(scatter_, std::nullopt);
  Call& call = calls_.at(number);
  const Outcome outcome = fault_.value_or(outcome_of(failure));
  if (outcome.code == kCopyFailed) fault_ = outcome;
  if (!outcome.ok()) fail(call.link, call.waves.front(), outcome);
  call.scattering = false;
  release_if_done(number, now);
}

void ReaderPump::release_if_done(uint64_t number, Seconds now) {
  const auto found = calls_.find(number);
  if (!found->second.returned || !found->second.partners.empty() || found->second.scattering)
    return;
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
      // The library's word outranks any other cause, since the core must act on it.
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

// The first cause stands. The rank is told at once, so that it gets its memory back.
void ReaderPump::fail(uint64_t link, uint64_t number, const Outcome& why) {
  Wave& wave = links_.at(link).waves.at(number);
  if (wave.failed()) return;
  wave.end.outcome = why;
  if (wave.stream && !wave.kept) say(link, Drop{number});
}

void ReaderPump::end_if_done(uint64_t id, uint64_t number, Seconds now) {
  Link& link = links_.at(id);
  Wave& wave = link.waves.at(number);
  const bool landed = wave.taken >= wave.bytes && (!wave.stream || wave.kept);
  if (wave.open > 0 || !(wave.failed() || landed)) return;
  // With nothing behind it, the link also waited for its last scatter and the rank's answer.
  if (link.waves.size() == 1 && wave.end.timed_bytes > 0) {
    wave.end.timed_seconds += now - link.last_return;
    wave.end.link_seconds += now - link.last_return;
    link.last_return = now;
  }
  if (wave.stream) --staged_waves_;
  ends_.push_back(std::move(wave.end));
  link.waves.erase(number);
  if (link.waves.empty()) turns_.remove(id);
}

// ---- The rank's side

void ReaderPump::receive(const Frame& frame, Seconds now) {
  const std::optional<Batch> batch = decode(frame.bytes);
  if (!batch || batch->reader != cluster_) return;
  const auto turn = std::ranges::find_if(turns_, [&](uint64_t each) {
    const Link& link = links_.at(each);
    return link.terms.cluster == batch->rank && !link.closed;
  });
  if (turn == turns_.end()) return;
  const uint64_t id = *turn;
  const auto staged = [&](uint64_t number) -> Wave* {
    auto& waves = links_.at(id).waves;
    const auto found = waves.find(number);
    const bool open = found != waves.end() && found->second.stream && !found->second.failed();
    return open ? &found->second : nullptr;
  };
  for (const Message& message : batch->messages) {
    if (const auto* ready = std::get_if<Ready>(&message)) {
      if (staged(ready->wave)) {
        on_ready(id, *ready, now);
      } else {
        say(id, Drop{ready->wave});
      }
    } else if (const auto* kept = std::get_if<Kept>(&message)) {
      Wave* wave = staged(kept->wave);
      if (!wave || wave->serial != kept->serial) continue;
      if (wave->taken >= wave->bytes && !wave->has_unread_range()) {
        wave->kept = true;
      } else {
        fail(id, kept->wave, {kInvalid, "it ended the wave before all of it was read"});
      }
      end_if_done(id, kept->wave, now);
    } else if (const auto* refused = std::get_if<Refused>(&message)) {
      const Wave* wave = staged(refused->wave);
      if (!wave || wave->kept) continue;
      fail(id, refused->wave, refusal_of(refused->outcome));
      end_if_done(id, refused->wave, now);
    }
  }
}

void ReaderPump::on_ready(uint64_t id, const Ready& ready, Seconds now) {
  Link& link = links_.at(id);
  Wave& wave = link.waves.at(ready.wave);
  if (wave.serial == 0) wave.serial = ready.serial;
  if (wave.serial != ready.serial || wave.ranges.contains(ready.begin)) return;

  // The library does not check source bounds, and no byte may count twice.
  const uint64_t theirs = link.terms.staging_bytes;
  const auto after = wave.ranges.upper_bound(ready.begin);
  const bool sound = ready.begin < ready.end && wave.stream->is_boundary(ready.begin) &&
                     wave.stream->is_boundary(ready.end) && ready.offset <= theirs &&
                     ready.end - ready.begin <= theirs - ready.offset &&
                     (after == wave.ranges.end() || ready.end <= after->first) &&
                     (after == wave.ranges.begin() || std::prev(after)->second.end <= ready.begin);
  if (!sound) {
    fail(id, ready.wave, {kInvalid, "it named a range outside the wave or its own staging area"});
    return end_if_done(id, ready.wave, now);
  }
  wave.ranges.emplace(ready.begin, Range{ready.end, ready.offset, ready.begin});
  wave.heard = now;
}

void ReaderPump::tick(Seconds now) {
  const uint64_t largest = room(now);
  for (const uint64_t id : std::list(turns_)) {
    Link& link = links_.at(id);
    const auto oldest = std::ranges::find_if(link.waves, [](const auto& each) {
      return each.second.stream && !each.second.failed() && !each.second.kept;
    });
    if (oldest == link.waves.end()) continue;
    const uint64_t number = oldest->first;
    Wave& wave = oldest->second;
    say(id, Alive{number});

    // Only the oldest wave is timed, and only while the next move is the rank's.
    for (auto later = std::next(oldest); later != link.waves.end(); ++later) {
      later->second.heard = now;
    }
    const bool unread = wave.has_unread_range();
    if (unread) wave.heard = now;
    if (now - wave.heard > call_timeout_) {
      fail(id, number, {kWaitTimeout, "no answer about a staged wave within the call timeout"});
    } else if (unread && !is_sick(link, now) && wave.stream->least_range() + unit(link) > largest &&
               largest < area_.part()) {
      fail(id, number,
           {kNoDeviceMemory,
            "reads from other peers that have stalled hold all of "
            "this device's staging area"});
    }
    end_if_done(id, number, now);
  }
}

void ReaderPump::say(uint64_t link, Message message) {
  links_.at(link).outbox.push_back(std::move(message));
  speaking_.insert(link);
}

std::vector<Frame> ReaderPump::take_frames() {
  std::vector<Frame> frames;
  for (const uint64_t id : speaking_) {
    Link& link = links_.at(id);
    Batch batch{cluster_, link.terms.cluster, std::exchange(link.outbox, {})};
    frames.push_back({link.terms.address, encode(std::move(batch))});
  }
  speaking_.clear();
  return frames;
}

// ---- For the core to look at

bool ReaderPump::touched(uint64_t id, uint64_t number) const {
  const auto link = links_.find(id);
  if (link != links_.end() && link->second.waves.contains(number)) {
    return link->second.waves.at(number).end.touched;
  }
  return std::ranges::any_of(ends_,
                             [&](const WaveEnd& end) { return end.wave == number && end.touched; });
}

std::vector<Work> ReaderPump::running(Seconds now) const {
  std::vector<Work> work;
  for (const auto& [number, call] : calls_) {
    if (!call.returned) work.push_back({number, call.link, /*copy=*/false, now - call.started});
    if (scatter_ == number) {
      work.push_back({number, call.link, /*copy=*/true, now - scatter_started_});
    }
  }
  return work;
}

}  // namespace pdkv
