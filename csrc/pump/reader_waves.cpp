// A link's and a wave's life in the reader's pump: what the core asks for, and what it hears.
#include "pump/reader.h"

namespace pdkv {
namespace {

// The rank keeps a silent reader's ranges for so many call timeouts: a range may wait for the two
// calls ahead of it, and then be read.
constexpr uint64_t kLeaseCalls = 3;

Outcome link_is_gone() { return {kNotLinked, "the link was taken down"}; }

uint64_t in_microseconds(Seconds seconds) { return static_cast<uint64_t>(seconds * 1e6); }

}  // namespace

ReaderPump::ReaderPump(uint64_t cluster, CacheMap cache, Area area, Seconds call_timeout,
                       uint64_t most_links)
    : cluster_(cluster),
      cache_(std::move(cache)),
      area_(std::move(area)),
      call_timeout_(call_timeout),
      most_links_(most_links) {}

// ---- Links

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

// ---- Starting a wave

ReaderPump::Wave& ReaderPump::add_wave(uint64_t id, uint64_t number, uint64_t bytes, bool overlaps,
                                       Seconds now) {
  Link& link = links_.at(id);
  if (link.waves.empty()) turns_.push_back(id);
  Wave& wave = link.waves[number];
  wave.bytes = bytes;
  wave.overlaps = overlaps;
  wave.started = now;
  wave.heard = now;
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
  Wave& wave = add_wave(id, number, /*bytes=*/1, overlaps, now);  // until its stream is known
  const uint64_t cell = unit(link);
  if (const auto* error = std::get_if<Error>(&stream)) {
    fail(id, number, {kInvalid, error->message});
  } else if (link.closed) {
    fail(id, number, link_is_gone());
  } else if (cell == 0 || area_.cell() % cell != 0 || link.terms.staging_bytes % cell != 0) {
    fail(id, number, {kInvalid, "its staging area and ours have no cell size in common"});
  } else {
    wave.stream = std::get<StreamPtr>(stream);
    wave.bytes = wave.stream->bytes();
    ++staged_waves_;
    say(id, Stage{.wave = number,
                  .selection = std::move(theirs),
                  .grain = grain,
                  .range_bytes = range_bytes,
                  .siblings = link.terms.siblings,
                  .patience_us = in_microseconds(call_timeout_ / 2),
                  .lease_us = in_microseconds(kLeaseCalls * call_timeout_)});
  }
  end_if_done(id, number, now);
}

// ---- Ending a wave

void ReaderPump::stop(uint64_t id, uint64_t number, Seconds now) {
  const auto link = links_.find(id);
  if (link == links_.end() || !link->second.waves.contains(number)) return;
  const Wave& wave = link->second.waves.at(number);
  if (!wave.stream && wave.taken > 0) return;  // a direct wave's only call has started
  fail(id, number, {kStopped, "the wave was stopped"});
  end_if_done(id, number, now);
}

// Marks the wave as failed, unless it has failed before. It ends only in `end_if_done`, but the
// rank is told at once, so that it gets its memory back.
void ReaderPump::fail(uint64_t link, uint64_t number, const Outcome& why) {
  Wave& wave = links_.at(link).waves.at(number);
  if (wave.failed()) return;
  wave.end.outcome = why;
  if (wave.stream && !wave.kept) say(link, Drop{number});
}

// Ends a wave that has landed or failed, unless one of its calls or scatters could still write.
void ReaderPump::end_if_done(uint64_t id, uint64_t number, Seconds now) {
  Link& link = links_.at(id);
  Wave& wave = link.waves.at(number);
  const bool landed = wave.taken >= wave.bytes && (!wave.stream || wave.kept);
  if (wave.open > 0 || !(wave.failed() || landed)) return;
  // If no wave follows, the link has idled through this one's last scatter and the wait for Kept.
  // That is part of what the wave cost.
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

std::vector<WaveEnd> ReaderPump::take_ends() { return std::exchange(ends_, {}); }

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
    if (!call.returned) {
      const bool first = !links_.at(call.link).has_read;
      work.push_back({number, call.link, /*copy=*/false, now - call.started, first});
    }
    if (scatter_ == number) {
      work.push_back({number, call.link, /*copy=*/true, now - scatter_started_});
    }
  }
  return work;
}

}  // namespace pdkv
