// Answers reads over TCP, as a network card would: without the owner's threads or its GIL.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "sim/plan.h"

namespace pdkv::sim {

class Stream;

// It has no thread or descriptor until the first stream arrives, and then two threads however many
// streams there are. No thread ever waits for one reader, so a stalled one delays nobody.
class Server {
 public:
  Server() = default;
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server() { stop(); }

  // Replaces the memory that may be read. The regions must not overlap.
  void expose(std::vector<Region> regions);
  // Serves an admitted connection until its reader closes it or sends something malformed.
  Failure serve(Fd socket);
  // Closes every stream. Not to be called at the same time as serve().
  void stop();
  size_t stream_count();

 private:
  Failure start();
  void work();

  std::mutex mutex_;  // guards the next two
  std::shared_ptr<const std::vector<Region>> regions_ = std::make_shared<std::vector<Region>>();
  std::map<int, std::shared_ptr<Stream>> streams_;
  Fd epoll_, stop_;
  std::vector<std::thread> workers_;
};

}  // namespace pdkv::sim
