// An agent's two control sockets, shared between Python and the pump.
//
// The pump's frames travel on the control connections, so they need no port or key of their own.
// The rank's half of the pump is attached to the server socket, and the reader's half to the client
// socket. An agent may have either half, or both. Whichever thread finds a socket readable sorts
// its frames: the pump's go straight to that socket's half, and the rest wait in an inbox for
// Python.
//
// Two kinds of thread watch the sockets. Python's threads wait in `wait`, and the kernel wakes one
// of them if it can, so that a control message needs no second wake-up. But beside a busy engine
// they may all be waiting for the GIL, and a wave must not stop for that. Then the kernel wakes the
// *listener*, a native thread that also gives the pump its ticks.
//
// A ZeroMQ socket's descriptor only hints that frames may have come, and any call on the socket can
// swallow the hint. So whoever sends must also read the socket afterwards.
//
// Locks: a half calls in here while it holds its own lock. So we never call a half while we hold
// ours, and no thread ever holds the locks of both halves.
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

// A half of the pump, as the sockets see it. Each method returns whether it has news for Python.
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

  // A ZeroMQ ROUTER socket, and its descriptor.
  struct Router {
    void* socket;
    int descriptor;
  };

  // `epoll` is what Python's threads wait on. Nothing else may use the sockets until `close`.
  static Result<std::shared_ptr<Sockets>> open(ZeroMQ zmq, Router server, Router client, int epoll);
  ~Sockets() { close(); }

  // The owner must call this once a pump is attached. Otherwise the listener might drop the last
  // reference, and the destructor would have it join itself.
  void close();

  // ---- For Python

  // Connects the client socket, after it has set `options` on it. ZeroMQ will know the connection
  // by `name`, which must not have been used before.
  Failure dial(const std::string& address, const std::string& name,
               const std::vector<std::pair<int, std::string>>& options);
  Failure hang_up(const std::string& address);

  // The caller must `receive` afterwards. A frame for a peer that is gone is dropped.
  Failure send(Side side, const Frame& frame);

  // Empties a socket's inbox. If the socket is `unchecked`, since Python has used it or has seen
  // its descriptor, it is read first.
  std::vector<Frame> receive(Side side, bool unchecked);

  // Waits for something that Python must see, and returns the descriptors that have news.
  std::vector<int> wait(std::chrono::milliseconds longest);

  // The descriptor that stands for the news of the reader's half, and for nothing else. If `wait`
  // returns only this one, Python may just make the next read, without running the core.
  int bell() const { return bell_number_; }

  // ---- For the pump

  void attach(Side side, std::shared_ptr<FrameSink> sink);

  // Wakes one of Python's threads, for the news of that side's half.
  void ring(Side side);

  // Says whether that side's half needs ticks.
  void keep_time(Side side, bool ticking);

  // Sends the frames, then reads the socket, and returns the frames that have come for the pump.
  std::vector<Frame> exchange(Side side, const std::vector<Frame>& frames);

 private:
  struct Socket {
    Router router{};
    std::vector<Frame> inbox;
    size_t inbox_bytes = 0;
    bool unread = false;  // reading stopped at a limit, so ZeroMQ may hold more frames
    bool ticking = false;
    std::shared_ptr<FrameSink> sink;
  };

  struct Found {
    bool control = false, pump = false;  // news for Python, of each kind
  };

  explicit Sockets(ZeroMQ zmq) : zmq_(std::move(zmq)) {}
  int news_descriptor(Side side) const { return side == kClient ? bell_number_ : mail_number_; }
  Failure send_locked(Side side, const Frame& frame);
  std::vector<Frame> read_locked(Side side, bool& control);
  Found check(Side side);
  void listen();
  void tick();

  ZeroMQ zmq_;
  std::mutex mutex_;  // guards the sockets, and all that follows
  std::array<Socket, 2> sockets_;
  std::map<std::string, std::string> names_;      // of dialled peers, by address
  std::map<std::string, std::string> addresses_;  // of the same, by name
  bool closed_ = false, timer_runs_ = false;

  pid_t process_ = getpid();
  Fd epoll_, timer_, stop_;  // the listener's
  Fd bell_;                  // wakes Python for the reader's half
  Fd mail_;                  // wakes Python to run the core: for an inbox, or for the rank's half
  // `wait` reads these without the lock, so `close` leaves them as they are.
  int python_epoll_ = -1, bell_number_ = -1, mail_number_ = -1;
  std::thread listener_;
};

}  // namespace pdkv
