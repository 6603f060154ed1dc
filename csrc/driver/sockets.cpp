#include "driver/sockets.h"

#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

namespace pdkv {
namespace {

// Beyond these limits, frames stay in ZeroMQ's queues, so a flood starves no timer and fills no
// memory.
constexpr size_t kFramesAtOnce = 256, kInboxBytes = 32 * kMiB;

constexpr int kConnectRoutingId = 61;  // ZeroMQ's option
constexpr std::array kSides{Sockets::kServer, Sockets::kClient};

bool watch(int epoll, int descriptor, uint32_t flags) {
  epoll_event event{EPOLLIN | EPOLLET | flags, {.fd = descriptor}};
  return epoll_ctl(epoll, EPOLL_CTL_ADD, descriptor, &event) == 0;
}

}  // namespace

Result<std::shared_ptr<Sockets>> Sockets::open(ZeroMQ zmq, Router server, Router client,
                                               int epoll) {
  std::shared_ptr<Sockets> self(new Sockets(std::move(zmq)));
  self->sockets_[kServer].router = server;
  self->sockets_[kClient].router = client;
  self->python_epoll_ = epoll;
  for (Fd* event : {&self->stop_, &self->bell_, &self->mail_}) {
    *event = Fd(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
    if (!*event) return last_error("making an event");
  }
  self->bell_number_ = self->bell_.get();
  self->mail_number_ = self->mail_.get();
  self->timer_ = Fd(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC));
  if (!self->timer_) return last_error("making a timer");
  self->epoll_ = Fd(epoll_create1(EPOLL_CLOEXEC));
  if (!self->epoll_) return last_error("making an epoll");

  // Of the epolls that watch a descriptor exclusively, the kernel wakes the first that has a
  // waiting thread. So Python's epoll is added before the listener's.
  const int own = self->epoll_.get();
  bool watched = watch(epoll, self->bell_.get(), 0) && watch(epoll, self->mail_.get(), 0) &&
                 watch(own, self->stop_.get(), 0) && watch(own, self->timer_.get(), 0);
  for (const int each : {epoll, own}) {
    watched = watched && watch(each, server.descriptor, EPOLLEXCLUSIVE) &&
              watch(each, client.descriptor, EPOLLEXCLUSIVE);
  }
  if (!watched) return last_error("watching the control sockets");
  try {
    self->listener_ = std::thread(&Sockets::listen, self.get());
  } catch (const std::system_error& error) {
    return Error{error.code().value(), "starting the listener"};
  }
  return self;
}

void Sockets::close() {
  if (process_ != getpid()) {
    // In a forked child the listener does not exist, and `stop_` would stop the parent's. The
    // thread object is leaked, since destroying one that was not joined aborts the process.
    new std::thread(std::move(listener_));
    return;
  }
  std::array<std::shared_ptr<FrameSink>, 2> sinks;  // destroyed after the lock is released
  {
    const std::lock_guard lock(mutex_);
    if (std::exchange(closed_, true)) return;
    for (const Side side : kSides) sinks[side] = std::move(sockets_[side].sink);
  }
  if (!listener_.joinable()) return;
  eventfd_write(stop_.get(), 1);
  listener_.join();
  const std::lock_guard lock(mutex_);
  for (Fd* each : {&epoll_, &timer_, &stop_, &bell_, &mail_}) *each = Fd();
}

// ---- For Python

Failure Sockets::dial(const std::string& address, const std::string& name,
                      const std::vector<std::pair<int, std::string>>& options) {
  const std::lock_guard lock(mutex_);
  if (closed_) return {};
  void* socket = sockets_[kClient].router.socket;
  for (const auto& [option, value] : options) {
    if (Failure failure = zmq_.set_option(socket, option, value)) return failure;
  }
  if (Failure failure = zmq_.set_option(socket, kConnectRoutingId, name)) return failure;
  names_[address] = name;
  addresses_[name] = address;
  return zmq_.connect(socket, "tcp://" + address);
}

Failure Sockets::hang_up(const std::string& address) {
  const std::lock_guard lock(mutex_);
  const auto name = names_.extract(address);
  if (closed_ || !name) return {};
  addresses_.erase(name.mapped());
  std::erase_if(sockets_[kClient].inbox, [&](const Frame& each) { return each.peer == address; });
  const Failure failure = zmq_.disconnect(sockets_[kClient].router.socket, "tcp://" + address);
  // A failed handshake ends the connection by itself.
  return failure && failure->code == ENOENT ? Failure{} : failure;
}

Failure Sockets::send(Side side, const Frame& frame) {
  const std::lock_guard lock(mutex_);
  return send_locked(side, frame);
}

std::vector<Frame> Sockets::receive(Side side, bool unchecked) {
  if (unchecked && check(side).pump) ring(side);
  const std::lock_guard lock(mutex_);
  Socket& socket = sockets_[side];
  socket.inbox_bytes = 0;
  if (socket.unread) eventfd_write(mail_.get(), 1);
  return std::exchange(socket.inbox, {});
}

std::vector<int> Sockets::wait(std::chrono::milliseconds longest) {
  const auto started = Clock::now();
  std::vector<int> news;
  std::array<epoll_event, 8> events;
  while (news.empty()) {
    const auto waited = Clock::now() - started;
    if (waited >= longest) break;
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(longest - waited);
    const int count =
        epoll_wait(python_epoll_, events.data(), events.size(), static_cast<int>(left.count()));
    if (count < 0 && errno != EINTR) break;
    for (int at = 0; at < count; ++at) {
      const int descriptor = events[static_cast<size_t>(at)].data.fd;
      // A socket's own descriptor is news only if it brings frames for Python. The mail may mean
      // that either socket has frames left unread.
      bool of_a_socket = false;
      for (const Side side : kSides) {
        const bool its_own = descriptor == sockets_[side].router.descriptor;
        if (!its_own && descriptor != mail_number_) continue;
        of_a_socket = of_a_socket || its_own;
        const Found found = check(side);
        if (found.control) news.push_back(sockets_[side].router.descriptor);
        if (found.pump) news.push_back(news_descriptor(side));
      }
      if (!of_a_socket) news.push_back(descriptor);
    }
  }
  return news;
}

// ---- For the pump

void Sockets::ring(Side side) {
  const std::lock_guard lock(mutex_);
  if (!closed_) eventfd_write(news_descriptor(side), 1);
}

void Sockets::attach(Side side, std::shared_ptr<FrameSink> sink) {
  const std::lock_guard lock(mutex_);
  if (!closed_) std::swap(sockets_[side].sink, sink);
}

void Sockets::keep_time(Side side, bool ticking) {
  const std::lock_guard lock(mutex_);
  // The timer stops at a tick that finds nothing to do, so a run of short waves sets it only once.
  sockets_[side].ticking = ticking;
  if (!ticking || closed_ || std::exchange(timer_runs_, true)) return;
  const timespec every{0, static_cast<long>(kTick * 1e9)};
  const itimerspec when{every, every};
  timerfd_settime(timer_.get(), 0, &when, nullptr);
}

std::vector<Frame> Sockets::exchange(Side side, const std::vector<Frame>& frames) {
  const std::lock_guard lock(mutex_);
  // A failure to send is ignored: the frame is then lost, and its wave times out.
  for (const Frame& frame : frames) send_locked(side, frame);
  bool control = false;
  std::vector<Frame> found = read_locked(side, control);
  if (control || sockets_[side].unread) eventfd_write(mail_.get(), 1);
  return found;
}

// ---- Inside

Failure Sockets::send_locked(Side side, const Frame& frame) {
  if (closed_) return {};
  if (side == kServer) return zmq_.send(sockets_[side].router.socket, frame.peer, frame.bytes);
  const auto name = names_.find(frame.peer);
  if (name == names_.end()) return {};
  return zmq_.send(sockets_[side].router.socket, name->second, frame.bytes);
}

// Gives the pump's frames, and sets `control` if it has added others to the inbox.
std::vector<Frame> Sockets::read_locked(Side side, bool& control) {
  Socket& socket = sockets_[side];
  std::vector<Frame> for_pump;
  socket.unread = false;
  while (!closed_) {
    if (socket.inbox.size() + for_pump.size() >= kFramesAtOnce ||
        socket.inbox_bytes >= kInboxBytes) {
      socket.unread = true;
      break;
    }
    auto message = zmq_.receive(socket.router.socket);
    if (!message) break;
    Frame frame{std::move(message->peer), std::move(message->frame), std::move(message->host)};
    if (side == kClient) {
      const auto address = addresses_.find(frame.peer);
      if (address == addresses_.end()) continue;
      frame.peer = address->second;
    }
    if (is_pump_frame(frame.bytes)) {
      for_pump.push_back(std::move(frame));
    } else {
      socket.inbox_bytes += frame.bytes.size();
      socket.inbox.push_back(std::move(frame));
      control = true;
    }
  }
  return for_pump;
}

// Reads a socket, and hands the pump's frames to that side's half.
Sockets::Found Sockets::check(Side side) {
  Found found;
  std::unique_lock lock(mutex_);
  std::vector<Frame> frames = read_locked(side, found.control);
  found.control = found.control || sockets_[side].unread;
  const std::shared_ptr<FrameSink> sink = sockets_[side].sink;
  lock.unlock();  // the pump's lock is always taken before ours
  if (sink && !frames.empty()) found.pump = sink->receive(std::move(frames));
  return found;
}

void Sockets::listen() {
  pthread_setname_np(pthread_self(), "pdkv-listener");
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);  // signals are for Python's threads
  for (epoll_event event;;) {
    if (epoll_wait(epoll_.get(), &event, 1, -1) < 1) continue;
    if (event.data.fd == stop_.get()) return;
    const bool timer = event.data.fd == timer_.get();
    // A tick reads both sockets first. If this process was paused, a wave would otherwise time out
    // though its answer has come.
    for (const Side side : kSides) {
      if (!timer && event.data.fd != sockets_[side].router.descriptor) continue;
      const Found found = check(side);
      if (found.control) eventfd_write(mail_.get(), 1);
      if (found.pump) ring(side);
    }
    if (timer) tick();
  }
}

void Sockets::tick() {
  uint64_t ticks = 0;
  if (read(timer_.get(), &ticks, sizeof(ticks)) < 0)
    return;  // an unread timer gives no more events
  for (const Side side : kSides) {
    std::unique_lock lock(mutex_);
    const std::shared_ptr<FrameSink> sink = sockets_[side].sink;
    lock.unlock();
    if (sink && sink->tick()) ring(side);
  }
  const std::lock_guard lock(mutex_);
  if (sockets_[kServer].ticking || sockets_[kClient].ticking) return;
  timer_runs_ = false;
  const itimerspec never{};
  timerfd_settime(timer_.get(), 0, &never, nullptr);
}

}  // namespace pdkv
