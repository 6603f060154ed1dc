// ZeroMQ's functions, for pairs of sockets in one process. One file of a program includes it.
//
// As in the real one, a socket is not safe for two threads. Its descriptor gives one sign, for the
// first message after a receive has found none, and any send or receive swallows that sign.
#pragma once

#include <sys/eventfd.h>

#include <deque>
#include <mutex>

#include "check.h"
#include "kernels/system.h"

namespace fake_zeromq {

struct Part {
  std::string bytes;
  bool more;
};

struct Socket {
  pdkv::Fd sign{eventfd(0, EFD_NONBLOCK)};
  Socket* peer = nullptr;
  uint64_t uses = 0;  // under no lock, so that TSan sees two threads that use it at once

  std::mutex mutex;  // of the next two
  std::deque<Part> parts;
  bool found_none = true;

  void use() {
    ++uses;
    eventfd_t swallowed;
    eventfd_read(sign.get(), &swallowed);
  }
};

// By which each socket knows its peer.
inline constexpr const char* kName = "peer";

inline Part*& part_in(void* message) { return *static_cast<Part**>(message); }

extern "C" {

int zmq_send(void* socket, const void* data, size_t size, int flags) {
  Socket& self = *static_cast<Socket*>(socket);
  self.use();
  const std::string bytes(static_cast<const char*>(data), size);
  if (flags & 2) {
    CHECK(bytes == kName);
    return 0;
  }
  Socket& peer = *self.peer;
  const std::lock_guard lock(peer.mutex);
  peer.parts.push_back({kName, /*more=*/true});
  peer.parts.push_back({bytes, /*more=*/false});
  if (std::exchange(peer.found_none, false)) eventfd_write(peer.sign.get(), 1);
  return 0;
}

int zmq_msg_recv(void* message, void* socket, int) {
  Socket& self = *static_cast<Socket*>(socket);
  self.use();
  const std::lock_guard lock(self.mutex);
  self.found_none = self.parts.empty();
  if (self.found_none) {
    errno = EAGAIN;
    return -1;
  }
  *part_in(message) = std::move(self.parts.front());
  self.parts.pop_front();
  return static_cast<int>(part_in(message)->bytes.size());
}

int zmq_msg_init(void* message) {
  part_in(message) = new Part;
  return 0;
}

int zmq_msg_close(void* message) {
  delete part_in(message);
  return 0;
}

void* zmq_msg_data(void* message) { return part_in(message)->bytes.data(); }
int zmq_msg_more(void* message) { return part_in(message)->more; }
const char* zmq_msg_gets(const void*, const char*) { return "127.0.0.1"; }
int zmq_setsockopt(void*, int, const void*, size_t) { return 0; }
int zmq_connect(void*, const char*) { return 0; }
int zmq_disconnect(void*, const char*) { return 0; }

}  // extern "C"

}  // namespace fake_zeromq
