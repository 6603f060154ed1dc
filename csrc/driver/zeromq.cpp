#include "driver/zeromq.h"

#include "kernels/symbols.h"

namespace pdkv {
namespace {

// These belong to ZeroMQ's ABI.
constexpr int kDontWait = 1, kSendMore = 2;
struct alignas(8) MessagePart {
  char opaque[64];
};

template <class Attempt>
Failure despite_signals(const char* doing, Attempt attempt) {
  while (attempt() < 0) {
    if (errno != EINTR) return last_error(doing);
  }
  return {};
}

}  // namespace

Result<ZeroMQ> ZeroMQ::in(const char* path) {
  const Symbols symbols(path);
  ZeroMQ zmq;
  if (symbols.find("zmq_send", zmq.send_) && symbols.find("zmq_msg_init", zmq.init_) &&
      symbols.find("zmq_msg_recv", zmq.receive_) && symbols.find("zmq_msg_data", zmq.data_) &&
      symbols.find("zmq_msg_more", zmq.more_) && symbols.find("zmq_msg_close", zmq.close_) &&
      symbols.find("zmq_msg_gets", zmq.property_) &&
      symbols.find("zmq_setsockopt", zmq.set_option_) &&
      symbols.find("zmq_connect", zmq.connect_) &&
      symbols.find("zmq_disconnect", zmq.disconnect_)) {
    return zmq;
  }
  return Error{ENOENT, std::string("ZeroMQ's functions are not in ") + path};
}

Failure ZeroMQ::send(void* socket, std::string_view peer, std::string_view frame) const {
  const auto send_part = [&](std::string_view part, int flags) {
    return despite_signals("sending a control frame", [&] {
      return send_(socket, part.data(), part.size(), flags | kDontWait);
    });
  };
  if (Failure failure = send_part(peer, kSendMore)) return failure;
  return send_part(frame, 0);
}

std::optional<ZeroMQ::Part> ZeroMQ::receive_part(void* socket) const {
  MessagePart part;
  init_(&part);
  int size = 0;
  do {
    size = receive_(&part, socket, kDontWait);
  } while (size < 0 && errno == EINTR);
  std::optional<Part> found;
  if (size >= 0) {
    const char* host = property_(&part, "Peer-Address");
    found = {std::string(static_cast<const char*>(data_(&part)), static_cast<size_t>(size)),
             host ? host : "", more_(&part) != 0};
  }
  close_(&part);
  return found;
}

std::optional<ZeroMQ::Message> ZeroMQ::receive(void* socket) const {
  while (auto first = receive_part(socket)) {
    if (!first->more) continue;
    auto next = receive_part(socket);
    if (next && !next->more) {
      return Message{std::move(first->bytes), std::move(next->bytes), std::move(next->host)};
    }
    while (next && next->more) next = receive_part(socket);
  }
  return {};
}

Failure ZeroMQ::set_option(void* socket, int option, std::string_view value) const {
  return despite_signals("setting a socket's option",
                         [&] { return set_option_(socket, option, value.data(), value.size()); });
}

Failure ZeroMQ::connect(void* socket, const std::string& endpoint) const {
  return despite_signals("dialling", [&] { return connect_(socket, endpoint.c_str()); });
}

Failure ZeroMQ::disconnect(void* socket, const std::string& endpoint) const {
  return despite_signals("hanging up", [&] { return disconnect_(socket, endpoint.c_str()); });
}

}  // namespace pdkv
