// Calls on pyzmq's sockets that never block. pyzmq lets go of the GIL for each, and beside a busy
// thread it then waits to get it back: several times for one message.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kernels/system.h"

namespace pdkv {

class ZeroMQ {
 public:
  using Message = std::pair<std::string, std::string>;

  // Finds the functions in a shared object that is already loaded, or in those that it links.
  static Result<ZeroMQ> in(const char* path);

  // Sends a message of two parts. If the peer's queue is full, it is dropped.
  Failure send(void* socket, std::string_view peer, std::string_view frame) const;

  // Adds waiting messages of two parts and drops any other, up to `limit` in all. Gives whether
  // the socket was then found empty.
  bool receive(void* socket, int limit, std::vector<Message>& messages) const;

 private:
  std::optional<std::string> receive_part(void* socket, bool& more) const;

  int (*send_)(void*, const void*, size_t, int) = nullptr;
  int (*init_)(void*) = nullptr;
  int (*receive_)(void*, void*, int) = nullptr;
  void* (*data_)(void*) = nullptr;
  int (*more_)(const void*) = nullptr;
  int (*close_)(void*) = nullptr;
};

}  // namespace pdkv
