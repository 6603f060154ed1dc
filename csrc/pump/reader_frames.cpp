// The reader's side of the exchange in messages.h. It checks all that a rank says before it acts.
#include "pump/reader.h"

namespace pdkv {
namespace {

// A rank may refuse a wave only with these codes, and any other becomes kInvalid. The core takes
// some of the others for faults of our own device, and a peer must not be able to claim those.
Outcome refusal_of(const Outcome& said) {
  for (const int64_t code : {kWaitTimeout, kCacheGone, kNotLinked, kNoDeviceMemory, kCopyFailed}) {
    if (said.code == code) return said;
  }
  return {kInvalid, said.message};
}

}  // namespace

void ReaderPump::receive(const Frame& frame, Seconds now) {
  const std::optional<Batch> batch = decode(frame.bytes);
  if (!batch || batch->reader != cluster_) return;
  const auto turn = std::ranges::find_if(turns_, [&](uint64_t each) {
    const Link& link = links_.at(each);
    return link.terms.cluster == batch->rank && !link.closed;
  });
  if (turn == turns_.end()) return;
  const uint64_t id = *turn;
  for (const Message& message : batch->messages) {
    if (const auto* ready = std::get_if<Ready>(&message)) {
      on_ready(id, *ready, now);
    } else if (const auto* kept = std::get_if<Kept>(&message)) {
      on_kept(id, *kept, now);
    } else if (const auto* refused = std::get_if<Refused>(&message)) {
      on_refused(id, *refused, now);
    }
  }
}

// Null unless the link has a staged wave of that number, which has not failed.
ReaderPump::Wave* ReaderPump::live_staged_wave(uint64_t id, uint64_t number) {
  auto& waves = links_.at(id).waves;
  const auto found = waves.find(number);
  if (found == waves.end() || !found->second.stream || found->second.failed()) return nullptr;
  return &found->second;
}

void ReaderPump::on_ready(uint64_t id, const Ready& ready, Seconds now) {
  Wave* wave = live_staged_wave(id, ready.wave);
  if (!wave) return say(id, Drop{ready.wave});  // so that the rank gets the range back
  if (wave->serial == 0) wave->serial = ready.serial;
  if (wave->serial != ready.serial || wave->ranges.contains(ready.begin)) return;

  const bool in_the_wave = ready.begin < ready.end && wave->stream->is_boundary(ready.begin) &&
                           wave->stream->is_boundary(ready.end);
  // The library does not check a read's source against the bounds of the registered memory.
  const uint64_t theirs = links_.at(id).terms.staging_bytes;
  const bool in_their_area =
      ready.offset <= theirs && ready.end - ready.begin <= theirs - ready.offset;
  // A wave is complete when its count of bytes is reached, so no byte may count twice.
  const auto after = wave->ranges.upper_bound(ready.begin);
  const bool clear_of_others =
      (after == wave->ranges.end() || ready.end <= after->first) &&
      (after == wave->ranges.begin() || std::prev(after)->second.end <= ready.begin);
  if (!in_the_wave || !in_their_area || !clear_of_others) {
    fail(id, ready.wave, {kInvalid, "it named a range outside the wave or its own staging area"});
    return end_if_done(id, ready.wave, now);
  }
  wave->ranges.emplace(ready.begin,
                       Range{.end = ready.end, .offset = ready.offset, .next = ready.begin});
  wave->heard = now;
}

void ReaderPump::on_kept(uint64_t id, const Kept& kept, Seconds now) {
  Wave* wave = live_staged_wave(id, kept.wave);
  if (!wave || wave->serial != kept.serial) return;
  if (wave->taken >= wave->bytes && !wave->has_unread_range()) {
    wave->kept = true;
  } else {
    fail(id, kept.wave, {kInvalid, "it ended the wave before all of it was read"});
  }
  end_if_done(id, kept.wave, now);
}

void ReaderPump::on_refused(uint64_t id, const Refused& refused, Seconds now) {
  const Wave* wave = live_staged_wave(id, refused.wave);
  if (!wave || wave->kept) return;
  fail(id, refused.wave, refusal_of(refused.outcome));
  end_if_done(id, refused.wave, now);
}

// Tells each rank that we are alive, and fails a staged wave that can get no further.
void ReaderPump::tick(Seconds now) {
  const bool no_room = room({}, now) == 0;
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
    const bool crowded_out = unread && !is_sick(link, now) && no_room;
    if (now - wave.heard > call_timeout_) {
      fail(id, number, {kWaitTimeout, "no answer about a staged wave within the call timeout"});
    } else if (crowded_out) {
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

}  // namespace pdkv
