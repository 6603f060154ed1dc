// A decode device's half of the pump: it turns waves into library calls and scatters.
//
// This is a state machine with no socket, thread or clock. The core starts waves and hears of each
// one's end. Whoever drives it makes the calls and the copies that it asks for, and carries frames.
//
// Three facts about the library shape it.
// - It runs one call at a time on a link. So that the link does not idle while Python wakes, a
//   second call may wait at the library's own mutex. That one cannot be withdrawn.
// - Nobody can tell which of two such partners ran first, and a call that runs after a failed one
//   may report a success that is false. So a call is settled only when its partners have returned,
//   and it fails if any of them did.
// - After some failures, reads may still land until the link is torn down. The staging memory of
//   such a call stays pinned until the core says that this has happened.
#pragma once

#include <deque>
#include <list>
#include <map>
#include <optional>
#include <set>

#include "pump/area.h"
#include "pump/messages.h"

namespace pdkv {

struct LinkTerms {
  uint64_t cluster;     // the rank's
  std::string address;  // of its control port
  uint64_t staging_bytes, page_bytes;
  uint64_t siblings;
};

// A call for the library. A direct one reads the blocks of all its waves. A staged one reads
// `units` pieces of `unit` bytes, from piece `there` of the rank's area to piece `here` of ours.
struct Read {
  uint64_t call = 0, cluster = 0;
  std::vector<uint64_t> waves;  // empty in a staged one
  uint64_t there = 0, here = 0, units = 0, unit = 0;
};

// A wave has landed if its outcome is a success. Unless it is `unsettled`, it writes no more.
struct WaveEnd {
  uint64_t wave = 0;
  Outcome outcome;
  bool call_failed = false;  // the outcome is the library's, and the link waits to be resumed
  bool unsettled = false;
  bool touched = false;             // it may have written to its blocks
  uint64_t calls = 0, bytes = 0;    // that succeeded, whether or not the wave did
  Seconds queued = 0, staging = 0;  // before its first call: behind other waves; for the rank
  // How long its calls took, with all the waits. A shared call counts for its first wave.
  uint64_t timed_bytes = 0;
  Seconds timed_seconds = 0;
  Seconds link_seconds = 0;  // its own share of the link's time
};

class ReaderPump {
 public:
  // `most_links` bounds the links that have calls in the library at once; 0 is no bound.
  ReaderPump(uint64_t cluster, CacheMap cache, Area area, Seconds call_timeout,
             uint64_t most_links);

  // Links and waves are known by numbers that the core chooses. They only grow.
  void open_link(uint64_t link, LinkTerms terms);

  // Starts nothing more on it, and fails each wave that would need more.
  void close_link(uint64_t link, Seconds now);

  // After a failed call that the core has dealt with.
  void resume_link(uint64_t link);

  // For a closed link whose waves have ended and whose reads can land no more.
  void forget_link(uint64_t link);

  // Waves of one `shape` (other than 0) that follow each other share a call of up to `call_bytes`.
  // Only a wave that `overlaps` has a call that is one of two partners.
  void start_direct(uint64_t link, uint64_t wave, uint64_t bytes, uint64_t shape,
                    uint64_t call_bytes, bool overlaps, Seconds now);
  void start_staged(uint64_t link, uint64_t wave, Selection theirs, Selection mine,
                    uint64_t range_bytes, bool overlaps, Seconds now);

  // Starts nothing more of it. It still ends, when what has started has returned.
  void stop(uint64_t link, uint64_t wave, Seconds now);

  std::vector<WaveEnd> take_ends();

  bool can_read(Seconds now) const { return choose(now).has_value(); }
  std::optional<Read> take_read(Seconds now);
  void finish_read(uint64_t call, const Outcome& outcome, bool unsettled, Seconds now);

  std::optional<Copy> take_copy(Seconds now);
  void finish_copy(const Failure& failure, Seconds now);

  void receive(const Frame& frame, Seconds now);
  std::vector<Frame> take_frames();

  // To be called every kTick while it is `active`.
  void tick(Seconds now);
  bool active() const { return staged_waves_ > 0; }

  bool touched(uint64_t link, uint64_t wave) const;
  std::vector<Work> running(Seconds now) const;

  // The largest range that fits beside the memory that sick links hold.
  uint64_t room(Seconds now) const;

  // Why the copier can no longer be trusted; or nothing. Every later copy fails for this cause.
  const std::optional<Outcome>& fault() const { return fault_; }
  bool has_news(Seconds now) const { return !ends_.empty() || can_read(now); }
  bool has_ends() const { return !ends_.empty(); }

  const Area& area() const { return area_; }

 private:
  // A range of the rank's staging area. It may be read in several pieces.
  struct Range {
    uint64_t end, offset;
    uint64_t next;            // where its next piece begins
    uint64_t unreturned = 0;  // calls
  };

  struct Wave {
    uint64_t bytes = 0;
    bool overlaps = false;
    uint64_t shape = 0, call_bytes = 0;  // of a direct wave
    StreamPtr stream;                    // of a staged wave, as are the next four
    uint64_t serial = 0;
    std::map<uint64_t, Range> ranges;  // by where they begin
    bool kept = false;
    Seconds heard = 0;   // its last progress
    uint64_t taken = 0;  // the bytes that calls have been started for
    uint64_t open = 0;   // calls that are not settled or not scattered
    Seconds started = 0;
    WaveEnd end;

    bool failed() const { return !end.outcome.ok(); }
    bool has_unread_range() const {
      return std::ranges::any_of(ranges, [](const auto& each) {
        return each.second.next < each.second.end || each.second.unreturned > 0;
      });
    }
  };

  struct Link {
    LinkTerms terms;
    std::map<uint64_t, Wave> waves;
    std::set<uint64_t> in_library;  // calls
    std::vector<Area::Gap> pinned;
    bool sound = false;  // its last call succeeded
    bool paused = false, unsettled = false, closed = false;
    Seconds last_return = 0;
    std::vector<Message> outbox;
  };

  // The bytes [begin, end) of a stream, in the rank's range from `range`. In our own area they
  // start `lead` bytes into `here`.
  struct Piece {
    uint64_t range = 0, begin = 0, end = 0, lead = 0;
    Area::Gap here;
  };

  struct Call {
    uint64_t link = 0;
    std::vector<uint64_t> waves;
    std::optional<Piece> piece;
    uint64_t bytes = 0;
    bool overlaps = false;
    Seconds started = 0;
    std::set<uint64_t> partners;  // those that have not returned
    bool returned = false, scattering = false;
    Outcome outcome;
    bool unsettled = false;
  };

  struct Choice {
    uint64_t link, wave;
    std::optional<Piece> piece;
  };

  // How the staging area is used now, as the next piece must allow for.
  struct Budget {
    uint64_t at_risk = 0;    // bytes of healthy links that a freeze would pin
    uint64_t usable = 0;     // the most that those may be
    uint64_t piece = 0;      // the most in one piece
    bool will_free = false;  // a healthy link holds memory, so more comes free without help
  };

  std::optional<Choice> choose(Seconds now) const;
  bool may_call(const Link& link) const;
  std::optional<Piece> fit(const Link& link, const Wave& wave, uint64_t range,
                           const Budget& budget) const;
  Budget budget(Seconds now) const;
  bool is_sick(const Link& link, Seconds now) const;
  uint64_t unit(const Link& link) const { return std::min(link.terms.page_bytes, area_.page()); }

  Wave& add_wave(uint64_t link, uint64_t wave, uint64_t bytes, bool overlaps, Seconds now);
  void enter(Call& call, uint64_t wave, uint64_t bytes, Seconds now);
  void share_time(Link& link, Seconds now);
  void return_credit(Link& link, const Call& call);
  void on_ready(uint64_t link, const Ready& ready, Seconds now);
  void release_if_done(uint64_t call, Seconds now);
  void fail(uint64_t link, uint64_t wave, const Outcome& why);
  void end_if_done(uint64_t link, uint64_t wave, Seconds now);
  void say(uint64_t link, Message message);

  uint64_t cluster_;
  CacheMap cache_;
  Area area_;
  Seconds call_timeout_;
  uint64_t most_links_;
  std::map<uint64_t, Link> links_;
  std::list<uint64_t> turns_;    // the links that have waves; the one that was served last is last
  std::set<uint64_t> speaking_;  // the links with something in their outbox
  std::set<uint64_t> pinning_;   // and those with pinned memory
  std::map<uint64_t, Call> calls_;
  std::deque<uint64_t> scatters_;  // calls
  std::optional<uint64_t> scatter_;
  Seconds scatter_started_ = 0;
  std::vector<WaveEnd> ends_;
  uint64_t call_numbers_ = 0, staged_waves_ = 0;
  std::optional<Outcome> fault_;
};

}  // namespace pdkv
