// A decode device's half of the pump: it turns waves into library calls and scatters.
//
// How a wave moves. The core starts a wave on a link, and later hears of its end. A direct wave is
// one call, which reads from the rank's blocks into ours. For a staged wave the reader sends Stage,
// and the rank answers with a Ready for each range that it has gathered (rank.h). The reader reads
// a range into its own staging area: in one call, or in several *pieces* if memory is short. When
// the range has arrived it sends the Credit, and it scatters each piece into the wave's blocks.
//
// Why it is safe. A wave has landed only when all its calls have succeeded, all its pieces are
// scattered, and the rank has said Kept. A wave that fails or is stopped does not end at once, but
// only when none of its calls or scatters is still running, so its blocks get no late write. The
// one exception is marked in its WaveEnd as `unsettled`. Three facts about the library shape this.
//
// - The library runs one call at a time on a link. So that the link does not idle while Python
//   wakes, a second call may wait at the library's own mutex. The two calls are *partners*, and
//   neither can be withdrawn.
// - Nobody can tell which partner ran first, and a call that runs after a failed one may claim a
//   success that is false. So a call counts only when its partners have returned too, and it fails
//   if any of them did. No call starts after a failure until the core resumes the link.
// - After some failures, such as a timeout, a read may still land until the link is torn down. Such
//   a call is *unsettled*. If it is staged, its piece of our area stays *pinned*, and is used for
//   nothing else until the core says that the link is gone.
//
// This is a state machine with no socket, thread or clock. Its driver (running.h, or the seeded
// simulation) makes the calls and the copies that it asks for, and carries its frames.
//
//   reader_waves.cpp    a link's and a wave's life, as the core sees it
//   reader_calls.cpp    which call comes next, what comes of it, and the scatters
//   reader_memory.cpp   how large a piece may be, so that stalled links cannot pin the whole area
//   reader_frames.cpp   what the rank says, and how long the reader waits for it
#pragma once

#include <deque>
#include <list>
#include <map>
#include <optional>
#include <set>

#include "pump/area.h"
#include "pump/messages.h"

namespace pdkv {

// What the reader knows of the rank at the other end of a link.
struct LinkTerms {
  uint64_t cluster;
  std::string address;  // of its control port
  uint64_t staging_bytes, cell_bytes;
  uint64_t siblings;  // as in Stage
};

// A call that the driver is to make. A direct one reads the blocks of all its waves. A staged one
// reads `units` units of `unit` bytes, from unit `there` of the rank's area to unit `here` of ours.
struct Read {
  uint64_t call = 0, cluster = 0;
  std::vector<uint64_t> waves;  // empty in a staged call
  uint64_t there = 0, here = 0, units = 0, unit = 0;
};

// How a wave has ended. It has landed if its outcome is a success.
struct WaveEnd {
  uint64_t wave = 0;
  Outcome outcome;
  bool call_failed = false;       // the outcome is the library's, and the link waits to be resumed
  bool unsettled = false;         // one of its reads may still land
  bool touched = false;           // it may have written to its blocks
  uint64_t calls = 0, bytes = 0;  // of its calls that succeeded, even if the wave did not

  // The wait before its first call: behind other waves, and then for the rank's first range.
  Seconds queued = 0, staging = 0;
  // A sample of the link's speed: the bytes of its calls, and their time with the waits between
  // them. A call that several waves share counts wholly for the first of them.
  uint64_t timed_bytes = 0;
  Seconds timed_seconds = 0;
  // Its share, by bytes, of the time for which the link was in use.
  Seconds link_seconds = 0;
};

class ReaderPump {
 public:
  // `most_links` bounds the links that have calls in the library at once; 0 is no bound.
  ReaderPump(uint64_t cluster, CacheMap cache, Area area, Seconds call_timeout,
             uint64_t most_links);

  // ---- For the core. It numbers the links and the waves, and its numbers only grow.

  void open_link(uint64_t link, LinkTerms terms);

  // Starts no more calls on the link, and fails each wave that would need one, or the rank's Kept.
  void close_link(uint64_t link, Seconds now);

  // Lets calls start again, once the core has dealt with a failed one.
  void resume_link(uint64_t link);

  // Frees the pinned memory of a closed link. Its waves must have ended, and the library must have
  // torn it down, so that no read can land any more.
  void forget_link(uint64_t link);

  // Consecutive direct waves with the same `shape`, unless that is 0, may share a call of up to
  // `call_bytes`. A wave's calls may have partners only if it `overlaps`.
  void start_direct(uint64_t link, uint64_t wave, uint64_t bytes, uint64_t shape,
                    uint64_t call_bytes, bool overlaps, Seconds now);

  // `theirs` and `mine` are the wave's rows in the rank's cache and in ours.
  void start_staged(uint64_t link, uint64_t wave, Selection theirs, Selection mine,
                    uint64_t range_bytes, bool overlaps, Seconds now);

  // Starts nothing more for the wave. It ends when all that has been started has returned.
  void stop(uint64_t link, uint64_t wave, Seconds now);

  bool has_ends() const { return !ends_.empty(); }
  std::vector<WaveEnd> take_ends();

  // As in WaveEnd, for a wave whose end the core has not taken yet.
  bool touched(uint64_t link, uint64_t wave) const;

  std::vector<Work> running(Seconds now) const;

  // The most bytes that sick links leave for a piece of a new wave on `links`. It is 0 if they hold
  // them all. A stall of `links` alone costs it nothing, since it cannot land until that is over.
  uint64_t room(const std::vector<uint64_t>& links, Seconds now) const;

  // The failed copy after which the copier cannot be trusted, if any. Every later copy fails too.
  const std::optional<Outcome>& fault() const { return fault_; }

  const Area& area() const { return area_; }

  // ---- For the driver

  bool can_read(Seconds now) const { return choose(now).has_value(); }
  std::optional<Read> take_read(Seconds now);
  void finish_read(uint64_t call, const Outcome& outcome, bool unsettled, Seconds now);

  // The next scatter, unless one is running or none is due.
  std::optional<Copy> take_copy(Seconds now);
  void finish_copy(const Failure& failure, Seconds now);

  void receive(const Frame& frame, Seconds now);
  std::vector<Frame> take_frames();

  // To be called every kTick while it is `active`.
  void tick(Seconds now);
  bool active() const { return staged_waves_ > 0; }

  // Whether a Python thread must be woken: to tell the core of an end, or to make a call.
  bool has_news(Seconds now) const { return has_ends() || can_read(now); }

 private:
  // A range that the rank has announced. `end` and `next` are positions in the wave's stream.
  struct Range {
    uint64_t end;
    uint64_t offset;          // in the rank's staging area
    uint64_t next;            // where its next piece begins
    uint64_t unreturned = 0;  // how many calls for its pieces are in the library
  };

  struct Wave {
    uint64_t bytes = 0;
    bool overlaps = false;
    Seconds started = 0;
    uint64_t taken = 0;  // the bytes for which calls have been started
    uint64_t open = 0;   // how many of its calls have not been released
    WaveEnd end;         // filled in as it goes

    // Only a direct wave has these.
    uint64_t shape = 0, call_bytes = 0;

    // Only a staged wave has these.
    StreamPtr stream;
    uint64_t serial = 0;               // of the first Ready
    std::map<uint64_t, Range> ranges;  // by where they begin in the stream
    bool kept = false;
    Seconds heard = 0;  // since when it has waited for the rank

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
    std::set<uint64_t> in_library;  // its calls that have not returned
    std::vector<Area::Gap> pinned;
    bool has_read = false;   // a call has succeeded, so the library has the rank's table
    bool sound = false;      // its last call succeeded; until then a call gets no partner
    bool paused = false;     // a call has failed, and the core has not resumed the link
    bool unsettled = false;  // a call was unsettled, so the link is never used again
    bool closed = false;
    Seconds last_return = 0;
    std::vector<Message> outbox;
  };

  // What one staged call reads: the stream's bytes [begin, end), out of the range that begins at
  // `range`. The library reads whole units, so `lead` unwanted bytes come first in `here`, which is
  // the memory that the piece has in our area.
  struct Piece {
    uint64_t range = 0, begin = 0, end = 0, lead = 0;
    Area::Gap here;
  };

  // It is kept until it is released: it and its partners have returned, and its scatter is over.
  struct Call {
    uint64_t link = 0;
    std::vector<uint64_t> waves;
    std::optional<Piece> piece;  // if it is staged
    uint64_t bytes = 0;
    bool overlaps = false;  // all its waves do
    Seconds started = 0;
    std::set<uint64_t> partners;  // those that have not returned
    bool returned = false;
    bool scattering = false;  // its scatter is queued or running
    uint64_t scattered = 0;   // how many of its piece's bytes have had a scatter started
    Outcome outcome;          // the gravest of its own and its partners'
    bool unsettled = false;
  };

  // What the next call would be for.
  struct Choice {
    uint64_t link, wave;
    std::optional<Piece> piece;
  };

  // What the staging area allows the next piece. reader_memory.cpp explains it.
  struct Budget {
    std::set<uint64_t> holders, sick;  // the links with memory at risk, and those that are sick
    uint64_t at_risk = 0;              // the bytes that would be pinned if every link froze now
    uint64_t held_by_sick = 0;         // of those bytes
    uint64_t sharers = 1;              // how many healthy links are reading staged waves
  };

  // reader_waves.cpp
  Wave& add_wave(uint64_t link, uint64_t wave, uint64_t bytes, bool overlaps, Seconds now);
  void fail(uint64_t link, uint64_t wave, const Outcome& why);
  void end_if_done(uint64_t link, uint64_t wave, Seconds now);

  // reader_calls.cpp
  std::optional<Choice> choose(Seconds now) const;
  bool may_call(const Link& link) const;
  Read staged_read(Call& call, uint64_t wave, Seconds now);
  Read direct_read(Call& call, uint64_t first_wave, Seconds now);
  void add_to_call(Call& call, uint64_t wave, uint64_t bytes, Seconds now);
  void share_time(Link& link, Seconds now);
  void return_credit(Link& link, const Call& call);
  void release_if_done(uint64_t call, Seconds now);

  // reader_memory.cpp
  bool is_sick(const Link& link, Seconds now) const;
  Budget budget(Seconds now) const;
  uint64_t piece_beside_sick(const Budget& budget) const;
  std::optional<Piece> fit(uint64_t link, const Wave& wave, uint64_t range,
                           const Budget& budget) const;

  // reader_frames.cpp
  Wave* live_staged_wave(uint64_t link, uint64_t wave);
  void on_ready(uint64_t link, const Ready& ready, Seconds now);
  void on_kept(uint64_t link, const Kept& kept, Seconds now);
  void on_refused(uint64_t link, const Refused& refused, Seconds now);
  void say(uint64_t link, Message message);

  // The smaller of the two areas' cells. A staged call reads whole ones.
  uint64_t unit(const Link& link) const { return std::min(link.terms.cell_bytes, area_.cell()); }

  uint64_t cluster_;
  CacheMap cache_;
  Area area_;
  Seconds call_timeout_;
  uint64_t most_links_;
  std::map<uint64_t, Link> links_;
  std::list<uint64_t> turns_;    // the links that have waves, in the order of their turns
  std::set<uint64_t> speaking_;  // the links with something in their outbox
  std::set<uint64_t> pinning_;   // the links with pinned memory
  std::map<uint64_t, Call> calls_;
  std::deque<uint64_t> scatters_;    // the calls whose pieces wait to be scattered
  std::optional<uint64_t> scatter_;  // the call whose piece is being scattered
  Seconds scatter_started_ = 0;
  std::vector<WaveEnd> ends_;
  uint64_t call_numbers_ = 0, staged_waves_ = 0;
  std::optional<Outcome> fault_;
};

}  // namespace pdkv
