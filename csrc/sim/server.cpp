#include "sim/server.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "sim/wire.h"

namespace pdkv::sim {
namespace {

constexpr size_t kWorkers = 2;
constexpr uint64_t kBytesPerSend = kMiB;
constexpr uint64_t kWorthLending = 256 * kKiB;  // the least answer that goes by Stream::lend
constexpr int kSendsPerTurn = 4;

// What a stream needs before it can go on.
enum class Need : uint32_t { kInput = EPOLLIN, kRoom = EPOLLOUT, kClosing = 0 };

// After a socket call that moved nothing: `need` if the call would have blocked, else closing.
Need after_stall(ssize_t result, Need need) {
  return result < 0 && (errno == EAGAIN || errno == EINTR) ? need : Need::kClosing;
}

bool watch(const Fd& epoll, int operation, int fd, uint32_t events) {
  epoll_event event{};
  event.events = events;
  event.data.fd = fd;
  return epoll_ctl(epoll.get(), operation, fd, &event) == 0;
}

}  // namespace

// One reader's connection: a request in, its answer out, and again.
class Stream {
 public:
  explicit Stream(Fd socket) : socket_(std::move(socket)) {}

  // Does what can be done without blocking, and has `epoll` report when there is more to do.
  // Returns false if the stream is finished.
  bool turn(std::span<const Region> regions, const Fd& epoll) {
    std::lock_guard lock(mutex_);
    Need need = request_ ? Need::kRoom : receive();
    if (need == Need::kRoom) need = answer(regions);
    if (need == Need::kClosing) {
      // Closing is not enough to leave the epoll set if a forked child shares the socket.
      watch(epoll, EPOLL_CTL_DEL, socket_.get(), 0);
      return false;
    }
    return watch(epoll, EPOLL_CTL_MOD, socket_.get(), static_cast<uint32_t>(need) | EPOLLONESHOT);
  }

 private:
  struct Pipe {
    Fd out, in;
    size_t held = 0;  // bytes that are in the pipe and not yet in the socket

    // Gives no pipe if the process is out of descriptors or the user is out of pipe buffers.
    static std::optional<Pipe> open() {
      int ends[2];
      if (pipe2(ends, O_CLOEXEC) != 0) return {};
      Pipe pipe{Fd(ends[0]), Fd(ends[1])};
      if (fcntl(ends[1], F_SETPIPE_SZ, static_cast<int>(kBytesPerSend)) < 0) return {};
      return pipe;
    }
  };

  Need receive() {
    while (received_ < input_.size()) {
      const ssize_t got = recv(socket_.get(), &input_[received_], input_.size() - received_, 0);
      if (got <= 0) return after_stall(got, Need::kInput);
      received_ += static_cast<size_t>(got);
      if (received_ == sizeof(wire::Header)) {
        const auto size = wire::request_size(input_);
        if (!size) return Need::kClosing;
        input_.resize(*size);
      }
    }
    request_ = wire::parse(input_);
    input_ = std::vector<std::byte>(sizeof(wire::Header));
    received_ = 0;
    granted_ = false;
    if (!request_) return Need::kClosing;
    if (request_->range.size() >= kWorthLending) pipe_ = Pipe::open();
    return Need::kRoom;
  }

  Need answer(std::span<const Region> regions) {
    // Checked on every turn, since memory can be unregistered in the middle of an answer.
    if (!wire::is_inside(request_->source, regions)) {
      const auto refusal = wire::Verdict::kRefused;
      if (!granted_) send(socket_.get(), &refusal, sizeof refusal, MSG_NOSIGNAL);
      return Need::kClosing;
    }
    for (int sends = 0; sends < kSendsPerTurn; ++sends) {
      const ssize_t sent = granted_ && pipe_ ? lend() : copy();
      if (sent <= 0) return after_stall(sent, Need::kRoom);
      if (request_->range.size() == 0) {
        request_.reset();
        pipe_.reset();
        return Need::kInput;
      }
    }
    return Need::kRoom;
  }

  Range next_bytes() const {
    const Range& left = request_->range;
    return {left.begin, std::min(left.end, left.begin + kBytesPerSend)};
  }

  // Sends the verdict, if it has not been sent, and then the next bytes by an ordinary copy. With a
  // pipe it sends only the verdict, and leaves the bytes to lend().
  ssize_t copy() {
    auto grant = wire::Verdict::kGranted;
    const auto prefix = std::as_writable_bytes(std::span(&grant, granted_ ? 0 : 1));
    IoVector pieces(request_->source, pipe_ ? Range{} : next_bytes(), prefix);
    msghdr message{};
    message.msg_iov = pieces.data();
    message.msg_iovlen = pieces.count();
    const ssize_t sent = sendmsg(socket_.get(), &message, MSG_NOSIGNAL | (pipe_ ? MSG_MORE : 0));
    if (sent <= 0) return sent;
    granted_ = true;
    request_->range.begin += static_cast<uint64_t>(sent) - prefix.size();
    return sent;
  }

  // Sends the next bytes without copying them: the pipe hands the socket references to the cache's
  // own memory. The kernel reads that memory later, at some time before the reader's call returns,
  // which is all that a one-sided read promises.
  ssize_t lend() {
    if (pipe_->held == 0) {
      IoVector pieces(request_->source, next_bytes());
      const ssize_t lent = vmsplice(pipe_->in.get(), pieces.data(), pieces.count(), 0);
      if (lent <= 0) {  // some sandboxes forbid it
        pipe_.reset();
        return copy();
      }
      pipe_->held = static_cast<size_t>(lent);
    }
    const ssize_t sent =
        splice(pipe_->out.get(), nullptr, socket_.get(), nullptr, pipe_->held, SPLICE_F_NONBLOCK);
    if (sent <= 0) return sent;
    pipe_->held -= static_cast<size_t>(sent);
    request_->range.begin += static_cast<uint64_t>(sent);
    return sent;
  }

  std::mutex mutex_;  // hands the stream from one worker to the next
  Fd socket_;
  std::vector<std::byte> input_ = std::vector<std::byte>(sizeof(wire::Header));
  size_t received_ = 0;
  std::optional<wire::Request> request_;
  bool granted_ = false;
  std::optional<Pipe> pipe_;  // only during a large answer
};

void Server::expose(std::vector<Region> regions) {
  std::ranges::sort(regions, {}, &Region::start);
  std::lock_guard lock(mutex_);
  regions_ = std::make_shared<const std::vector<Region>>(std::move(regions));
}

Failure Server::serve(Fd socket) {
  const int fd = socket.get();
  if (fcntl(fd, F_SETFL, O_NONBLOCK) != 0) return last_error("taking over a stream");
  std::lock_guard lock(mutex_);
  if (workers_.empty()) {
    if (auto failure = start()) return failure;
  }
  if (!watch(epoll_, EPOLL_CTL_ADD, fd, EPOLLIN | EPOLLONESHOT)) return last_error("epoll_ctl");
  streams_[fd] = std::make_shared<Stream>(std::move(socket));
  return {};
}

Failure Server::start() {
  epoll_ = Fd(epoll_create1(EPOLL_CLOEXEC));
  stop_ = Fd(eventfd(0, EFD_CLOEXEC));
  if (!epoll_ || !stop_ || !watch(epoll_, EPOLL_CTL_ADD, stop_.get(), EPOLLIN)) {
    return last_error("starting the TCP server");
  }
  try {
    while (workers_.size() < kWorkers) workers_.emplace_back([this] { work(); });
  } catch (const std::system_error& error) {
    if (workers_.empty()) return Error{error.code().value(), "no thread for the TCP server"};
  }
  return {};
}

void Server::work() {
  pthread_setname_np(pthread_self(), "pdkv-serve");
  // Signals are for other threads. Blocking them also stops the SIGPIPE that splice would raise.
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  while (true) {
    epoll_event event;
    if (epoll_wait(epoll_.get(), &event, 1, -1) != 1) continue;
    const int fd = event.data.fd;
    if (fd == stop_.get()) return;
    std::unique_lock lock(mutex_);
    const auto stream = streams_.at(fd);
    const auto regions = regions_;
    lock.unlock();
    if (stream->turn(*regions, epoll_)) continue;
    lock.lock();
    streams_.erase(fd);
  }
}

void Server::stop() {
  if (!workers_.empty()) eventfd_write(stop_.get(), 1);
  for (std::thread& worker : workers_) worker.join();
  workers_.clear();
  std::lock_guard lock(mutex_);
  streams_.clear();
  epoll_ = Fd();
  stop_ = Fd();
}

size_t Server::stream_count() {
  std::lock_guard lock(mutex_);
  return streams_.size();
}

}  // namespace pdkv::sim
