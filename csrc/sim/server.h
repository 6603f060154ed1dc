// Answers reads over TCP, as a network card would: without the owner's threads or its GIL.
//
// Each reader's connection is a stream. Two workers share all the streams through one epoll set.
// A worker gives a stream a short turn, which never blocks, and puts it back in the set. So a slow
// or frozen reader delays nobody, and 512 readers need no more threads than one.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "sim/plan.h"

namespace pdkv::sim {

class Stream;

// The workers start with the first stream. Until then a server has no thread and no descriptor.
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

  std::mutex mutex_;  // guards regions_ and streams_
  std::shared_ptr<const std::vector<Region>> regions_ = std::make_shared<std::vector<Region>>();
  std::map<int, std::shared_ptr<Stream>> streams_;
  Fd epoll_, stop_;
  std::vector<std::thread> workers_;
};

}  // namespace pdkv::sim
