// An agent's two control sockets, shared between Python and the pump.
//
// The pump's frames travel on the control connections, so they need no port or key of their own.
// Whichever thread finds a socket readable sorts its frames: the pump's go straight to the pump,
// and the rest wait in an inbox for Python. A thread of Python's that is waiting is woken first,
// which saves a control message one hand-over. The listener here is woken when there is none, so
// the pump goes on while every thread of Python's waits for the GIL.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "driver/zeromq.h"
#include "pump/messages.h"

namespace pdkv {

// Each method gives whether Python now has something to do.
class FrameSink {
 public:
  virtual ~FrameSink() = default;
  virtual bool receive(std::vector<Frame> frames) = 0;
  virtual bool tick() = 0;
};

class Sockets {
 public:
  // A frame's peer is the sender's name on the server socket, and an address on the client socket.
  enum Side { kServer, kClient };

  // A ROUTER socket, and the descriptor that says that it may have news.
  struct Router {
    void* socket;
    int descriptor;
  };

  // `epoll` is what Python's threads wait on. Nothing else may use the sockets until `close`.
  static Result<std::shared_ptr<Sockets>> open(ZeroMQ zmq, Router server, Router client, int epoll);
  ~Sockets() { close(); }

  // Once a pump is attached, the owner must call this: the last to let go could be the listener.
  void close();

  // `options` are set on the client socket first, and `name` must be new.
  Failure dial(const std::string& address, const std::string& name,
               const std::vector<std::pair<int, std::string>>& options);
  Failure hang_up(const std::string& address);

  // For Python, which calls `receive` afterwards. A frame for a peer that is gone is dropped.
  Failure send(Side side, const Frame& frame);

  // The control frames that have come. If the socket is `unchecked` it is read first.
  std::vector<Frame> receive(Side side, bool unchecked);

  // Waits for something that Python must see, and gives the descriptors that have news: `bell` for
  // the pump's, and a socket's for its inbox.
  std::vector<int> wait(std::chrono::milliseconds longest);
  int bell() const { return bell_number_; }
  void ring();

  // For the pump.
  void attach(Side side, std::shared_ptr<FrameSink> sink);
  void keep_time(Side side, bool ticking);

  // Sends the frames, and gives those for the pump that have come.
  std::vector<Frame> exchange(Side side, const std::vector<Frame>& frames);

 private:
  struct Socket {
    Router router{};
    std::vector<Frame> inbox;
    size_t inbox_bytes = 0;
    bool unread = false;  // it may have more than was taken from it
    bool ticking = false;
    std::shared_ptr<FrameSink> sink;
  };

  struct Found {
    bool control = false, pump = false;  // news for Python, of each kind
  };

  explicit Sockets(ZeroMQ zmq) : zmq_(std::move(zmq)) {}
  Failure send_locked(Side side, const Frame& frame);
  std::vector<Frame> read_locked(Side side, bool& control);
  Found check(Side side);
  void listen();
  void tick();

  ZeroMQ zmq_;
  std::mutex mutex_;  // of the sockets, and of all that follows
  std::array<Socket, 2> sockets_;
  std::map<std::string, std::string> names_, addresses_;  // of those dialled, each by the other
  bool closed_ = false, timer_runs_ = false;

  pid_t process_ = getpid();
  int python_epoll_ = -1, bell_number_ = -1, mail_number_ = -1;  // they outlast `close`
  Fd epoll_, timer_, stop_;                                      // the listener's
  Fd bell_, mail_;  // they tell Python of the pump's news, and of the inboxes'
  std::thread listener_;
};

}  // namespace pdkv
