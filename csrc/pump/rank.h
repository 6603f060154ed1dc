// A prompt rank's half of the pump: it gathers staged waves ahead of their readers.
//
// How a staged wave moves. A wave's blocks lie scattered through the cache, and the link is slow at
// small reads. So the reader sends one Stage, which names all the wave's rows. Both sides see those
// rows as one stream of bytes (stream.h). The rank copies the next stretch of that stream, a
// *range*, into its staging area, and says where with Ready. The reader reads the range in one
// large read, answers with a Credit, and scatters it into its own blocks (reader.h). The Credit
// frees the memory for another range. The rank does not wait for it, but gathers on while it has
// room, so one range is gathered while a second crosses the link and a third is scattered.
//
// Why it is safe. Reads are one-sided: the rank cannot see one, or stop it. If it reused a range's
// memory too early, the reader would get other bytes, and its read would still succeed. So a range
// is the reader's from its Ready to its Credit. But a frozen reader never sends the Credit, and
// must not starve the others. The rank may therefore take its memory back, and when it does, it
// cancels all of that reader's waves. It says Kept only when every range of a wave was returned by
// a Credit, and the reader counts no wave without Kept. So whatever a reader finds in memory that
// was taken back is never counted.
//
// Kept vouches only for the staging area. That the cache's blocks still held the offer while they
// were gathered is confirmed afterwards by the desk, as for a direct wave (pdkv/core).
//
// This is a state machine with no socket, thread or clock. Its driver (running.h, or the seeded
// simulation) gives it frames and the time, runs its copies one at a time, and sends its frames.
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

  // Cancels the waves of a reader whose link is gone.
  void forget(uint64_t reader);

  // Cancels all waves, and refuses new ones. Once nothing is `running`, it reads the cache no more.
  void retire();

  std::vector<Work> running(Seconds now) const;

  // The failed copy after which the copier cannot be trusted, if any. Every later copy fails too.
  const std::optional<Outcome>& fault() const { return fault_; }

  // Whether the core must be woken. It needs to hear only of a fault, and then retires the pump.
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
    uint64_t gathered = 0;  // how many of the stream's bytes have had their Ready
    // The ranges that await their Credit, by where they begin in the stream.
    std::map<uint64_t, Range> announced{};

    bool has_more_to_gather() const { return gathered < stream->bytes(); }
  };

  struct Reader {
    std::string peer;
    double weight = 1;  // 1 / siblings, so that a decode engine gets one share for all its ranks
    Seconds patience = 0, lease = 0;  // as in Stage
    Seconds heard = 0;                // the time of its last frame
    Seconds advanced = 0;  // when it last arrived, sent a Credit, or got a range while it had none
    uint64_t held = 0;     // the bytes of its announced ranges
    uint64_t oldest = 0;   // as in Alive
    std::map<uint64_t, Wave> waves;
  };

  // The copy that is running.
  struct Gather {
    uint64_t reader, wave, serial, begin, end;
    Range range;
    Seconds started;
  };

  void on_stage(uint64_t id, Reader& reader, Stage& stage);
  void on_credit(uint64_t id, Reader& reader, const Credit& credit, Seconds now);
  std::optional<Copy> gather_for(uint64_t id, Reader& reader, Seconds now);
  uint64_t next_range_bytes(const Reader& reader, uint64_t wave, uint64_t share) const;
  uint64_t share(const Reader& reader, Seconds now) const;
  bool take_back_for(uint64_t id, bool starving, Seconds now);
  void cancel(uint64_t id, Reader& reader, const Outcome& why);
  void drop(Reader& reader, uint64_t wave);
  void say(uint64_t id, const std::string& peer, Message message);

  uint64_t cluster_;
  CacheMap cache_;
  Area area_;
  std::map<uint64_t, Reader> readers_;  // the readers that have waves, by cluster id
  std::optional<Gather> gather_;
  // The messages to send, by their peer and the cluster ids of their Batch.
  std::map<std::tuple<std::string, uint64_t, uint64_t>, std::vector<Message>> outbox_;
  uint64_t serials_ = 0, copies_ = 0;
  std::optional<Outcome> fault_;
  bool retired_ = false;
};

}  // namespace pdkv
