// What a reader's pump and a rank's pump say to each other about a staged wave.
//
//   reader                                   rank
//   Stage     the whole wave           ->
//                                      <-    Ready     a range is gathered, at this offset
//   Credit    I have read that range   ->
//                  ... for each range ...
//                                      <-    Kept      I took nothing back
//
// rank.h explains the exchange, and why it is safe. Refused ends a wave early from the rank's side,
// and Drop from the reader's. The frames travel on the control connection, so the secret protects
// them as it does control messages.
//
// Any frame may be lost, late or repeated. A repeated Stage can make the rank serve one wave twice.
// So the rank gives each serving a new `serial`, and the reader keeps to the first serial that it
// hears. Otherwise the Kept of one serving could vouch for ranges that the other had taken back.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "pump/stream.h"

namespace pdkv {

// Seconds, on a clock that only its own process reads.
using Seconds = double;

// How often a reader says Alive while it waits on a rank, and how often each pump looks at the
// time.
inline constexpr Seconds kTick = 0.02;

// The return codes that a pump gives or tells apart. The numbers are as in pdkv/status.py.
enum Code : int64_t {
  kSuccess = 0,
  kWaitTimeout = 0x5010B000 + 1,
  kCacheGone = 0x5010B000 + 2,
  kStopped = 0x5010B000 + 4,
  kInvalid = 0x5010B000 + 5,
  kNotLinked = 0x5010B000 + 7,
  kNoDeviceMemory = 0x5010B000 + 14,
  kCopyFailed = 0x5010B000 + 22,
  kDeviceMemoryError = 507053,
  kSuspectRemote = 507057,
  kFailed = 0xFFFFFFFF,
};

struct Outcome {
  int64_t code = kSuccess;
  std::string message;

  bool ok() const { return code == kSuccess; }
};

// A failed copy as a return code. Only a lack of memory leaves the copier fit for another try.
inline Outcome outcome_of(const Failure& failure) {
  if (!failure) return {};
  return {failure->code == ENOMEM ? kNoDeviceMemory : kCopyFailed, failure->message};
}

// A library call or a copy that has not returned, and how long it has run. The core watches these
// for one that hangs, and tells them apart by `number`.
struct Work {
  uint64_t number, link;
  bool copy;
  Seconds seconds;
  bool first_read = false;  // of its link, and so it fetches the rank's table too
};

// Asks the rank to gather a wave, range by range.
struct Stage {
  uint64_t wave;
  Selection selection;   // the wave's rows in the rank's cache
  uint64_t grain;        // a range may end only after a multiple of so many rows of a cut
  uint64_t range_bytes;  // the most in one range
  uint64_t siblings;     // how many ranks of the reader's engine read from this rank
  uint64_t patience_us;  // refuse the wave if no memory comes free for so long
  uint64_t lease_us;     // forget the reader if it is silent for so long
};

// The reader has read the range that starts at byte `begin` of the wave, so its memory is free.
struct Credit {
  uint64_t wave, serial, begin;
};

// The reader no longer wants the wave.
struct Drop {
  uint64_t wave;
};

// The reader is not frozen, and has finished with every wave before `oldest`.
struct Alive {
  uint64_t oldest;
};

// The wave's bytes [begin, end) now lie at `offset` of the rank's staging area.
struct Ready {
  uint64_t wave, serial, begin, end, offset;
};

// Every range of the wave stayed untouched from its Ready to its Credit.
struct Kept {
  uint64_t wave, serial;
};

// The rank will not serve the wave, or has cancelled it.
struct Refused {
  uint64_t wave;
  Outcome outcome;
};

using Message = std::variant<Stage, Credit, Drop, Alive, Ready, Kept, Refused>;

// The contents of one frame. `reader` and `rank` are the cluster ids of the link's two ends.
struct Batch {
  uint64_t reader = 0, rank = 0;
  std::vector<Message> messages;
};

// A frame, and the peer that it comes from or goes to.
struct Frame {
  std::string peer, bytes;
  std::string host = {};  // of a received frame: the IP address that it came from
};

bool is_pump_frame(std::string_view bytes);
std::string encode(Batch batch);
std::optional<Batch> decode(std::string_view bytes);

}  // namespace pdkv
