// A prompt rank's half of the pump: it gathers waves ahead of their readers.
//
// This is a state machine with no socket, thread or clock. Whoever drives it gives it frames and
// the time, runs the copies that it asks for one at a time, and sends its frames.
//
// A range is the reader's from its Ready to its Credit. The rank may still need the memory for
// another reader, since this one may be frozen. It then cancels all of that reader's waves. That is
// always safe: a wave counts only after Kept, which a cancelled wave never gets.
#pragma once

#include <map>
#include <optional>
#include <tuple>

#include "pump/area.h"
#include "pump/messages.h"

namespace pdkv {

class RankPump {
 public:
  RankPump(uint64_t cluster, CacheMap cache, Area area);

  void receive(const Frame& frame, Seconds now);

  // To be called every kTick while it is `active`.
  void tick(Seconds now);
  bool active() const { return !readers_.empty(); }

  // The next gather, unless one is running or nothing can be gathered.
  std::optional<Copy> take_copy(Seconds now);
  void finish_copy(const Failure& failure, Seconds now);

  std::vector<Frame> take_frames();

  // The link to this reader is gone.
  void forget(uint64_t reader);

  // Refuses every wave from now on. The cache is not read once nothing is `running`.
  void retire();

  std::vector<Work> running(Seconds now) const;

  // Why the copier can no longer be trusted; or nothing. Every later copy fails for this cause.
  const std::optional<Outcome>& fault() const { return fault_; }
  bool has_news(Seconds) const { return fault_ && !retired_; }

  const Area& area() const { return area_; }

 private:
  struct Range {
    uint64_t offset, bytes;
  };

  struct Wave {
    uint64_t serial;
    StreamPtr stream;
    uint64_t range_bytes;
    uint64_t gathered = 0;                  // the stream's bytes that have been announced
    std::map<uint64_t, Range> announced{};  // by where they begin
  };

  struct Reader {
    std::string peer;
    double weight = 1;  // makes the ranks of one decode engine count as one
    Seconds patience = 0, lease = 0;
    Seconds heard = 0;
    Seconds advanced = 0;  // when it came, returned a credit or got its only range
    uint64_t held = 0;     // bytes
    uint64_t oldest = 0;
    std::map<uint64_t, Wave> waves;
  };

  struct Gather {
    uint64_t reader, wave, serial, begin, end;
    Range range;
    Seconds started;
  };

  void on_stage(uint64_t id, Reader& reader, Stage& stage);
  void on_credit(uint64_t id, Reader& reader, const Credit& credit, Seconds now);
  std::optional<Copy> gather_for(uint64_t id, Reader& reader, Seconds now);
  uint64_t next_range_bytes(const Reader& reader, uint64_t wave) const;
  uint64_t share(const Reader& reader) const;
  bool take_back_for(uint64_t id, Seconds now);
  void cancel(uint64_t id, Reader& reader, const Outcome& why);
  void drop(Reader& reader, uint64_t wave);
  void say(uint64_t id, const std::string& peer, Message message);

  uint64_t cluster_;
  CacheMap cache_;
  Area area_;
  std::map<uint64_t, Reader> readers_;  // by cluster id; those with a wave
  std::optional<Gather> gather_;
  // By peer, reader and rank.
  std::map<std::tuple<std::string, uint64_t, uint64_t>, std::vector<Message>> outbox_;
  uint64_t serials_ = 0, copies_ = 0;
  std::optional<Outcome> fault_;
  bool retired_ = false;
};

}  // namespace pdkv
