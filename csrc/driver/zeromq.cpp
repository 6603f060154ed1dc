#include "driver/zeromq.h"

#include <dlfcn.h>

namespace pdkv {
namespace {

// These belong to ZeroMQ's ABI.
constexpr int kDontWait = 1, kSendMore = 2;
struct alignas(8) Part {
  char opaque[64];
};

template <class Function>
bool find(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  return function != nullptr;
}

}  // namespace

Result<ZeroMQ> ZeroMQ::in(const char* path) {
  void* library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  ZeroMQ zmq;
  if (library && find(library, "zmq_send", zmq.send_) && find(library, "zmq_msg_init", zmq.init_) &&
      find(library, "zmq_msg_recv", zmq.receive_) && find(library, "zmq_msg_data", zmq.data_) &&
      find(library, "zmq_msg_more", zmq.more_) && find(library, "zmq_msg_close", zmq.close_)) {
    return zmq;
  }
  return Error{ENOENT, std::string("ZeroMQ's functions are not in ") + path};
}

Failure ZeroMQ::send(void* socket, std::string_view peer, std::string_view frame) const {
  for (const auto& [part, flags] : {std::pair(peer, kSendMore), std::pair(frame, 0)}) {
    while (send_(socket, part.data(), part.size(), flags | kDontWait) < 0) {
      if (errno != EINTR) return last_error("sending a control frame");
    }
  }
  return {};
}

std::optional<std::string> ZeroMQ::receive_part(void* socket, bool& more) const {
  Part part;
  init_(&part);
  int size = 0;
  do {
    size = receive_(&part, socket, kDontWait);
  } while (size < 0 && errno == EINTR);
  std::optional<std::string> bytes;
  if (size >= 0) bytes.emplace(static_cast<const char*>(data_(&part)), static_cast<size_t>(size));
  more = bytes && more_(&part);
  close_(&part);
  return bytes;
}

bool ZeroMQ::receive(void* socket, int limit, std::vector<Message>& messages) const {
  for (bool more = false; limit > 0; --limit) {
    auto first = receive_part(socket, more);
    if (!first) return true;
    if (!more) continue;
    auto second = receive_part(socket, more);
    if (second && !more) messages.emplace_back(std::move(*first), std::move(*second));
    while (more) receive_part(socket, more);
  }
  return false;
}

}  // namespace pdkv
