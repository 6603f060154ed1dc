// ZeroMQ's own functions, for use on pyzmq's sockets. They never block, and ignore the GIL.
//
// The pump's threads need them since they never take the GIL. Python uses them too, because pyzmq
// lets go of the GIL several times for one message, and beside a busy thread waits each time.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "kernels/system.h"

namespace pdkv {

class ZeroMQ {
 public:
  struct Message {
    std::string peer, frame;
    std::string host;  // the address at the other end of its connection
  };

  // Finds the functions in a shared object that is already loaded, or in those that it links.
  static Result<ZeroMQ> in(const char* path);

  // Sends a message of two parts. If the peer's queue is full, it is dropped.
  Failure send(void* socket, std::string_view peer, std::string_view frame) const;

  // The next waiting message of two parts. Any other is dropped.
  std::optional<Message> receive(void* socket) const;

  Failure set_option(void* socket, int option, std::string_view value) const;
  Failure connect(void* socket, const std::string& endpoint) const;
  Failure disconnect(void* socket, const std::string& endpoint) const;

 private:
  struct Part {
    std::string bytes, host;
    bool more;
  };

  std::optional<Part> receive_part(void* socket) const;

  int (*send_)(void*, const void*, size_t, int) = nullptr;
  int (*init_)(void*) = nullptr;
  int (*receive_)(void*, void*, int) = nullptr;
  void* (*data_)(void*) = nullptr;
  int (*more_)(const void*) = nullptr;
  const char* (*property_)(const void*, const char*) = nullptr;
  int (*close_)(void*) = nullptr;
  int (*set_option_)(void*, int, const void*, size_t) = nullptr;
  int (*connect_)(void*, const char*) = nullptr;
  int (*disconnect_)(void*, const char*) = nullptr;
};

}  // namespace pdkv
