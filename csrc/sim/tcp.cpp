// Reads over TCP, from the socket straight into the destination's blocks.
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <climits>

#include "sim/second_thread.h"
#include "sim/transport.h"
#include "sim/wire.h"

namespace pdkv::sim {
namespace {

constexpr Sharing kTcpSharing{.chunk = 8 * kMiB, .worth_it = 9 * kMiB};
constexpr uint64_t kBytesPerReceive = kMiB;

// After a socket call that moved nothing: waits until it can be tried again, or gives the failure.
Failure await(int fd, short event, ssize_t result, Deadline deadline) {
  if (result == 0 || errno == ECONNRESET || errno == EPIPE) return peer_gone();
  if (errno != EAGAIN && errno != EINTR) return last_error("reading from the peer");
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
  if (left <= 0) return timed_out();
  pollfd watch{fd, event, 0};
  poll(&watch, 1, static_cast<int>(std::min<int64_t>(left, INT_MAX)));
  return {};
}

Failure send_request(int fd, std::span<const std::byte> bytes, Deadline deadline) {
  while (!bytes.empty()) {
    const ssize_t sent = send(fd, bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent > 0) {
      bytes = bytes.subspan(static_cast<size_t>(sent));
    } else if (auto failure = await(fd, POLLOUT, sent, deadline)) {
      return failure;
    }
  }
  return {};
}

Failure receive_answer(int fd, const Extents& destination, Range range, Deadline deadline) {
  // The verdict comes in the same receive as the first bytes, which saves a system call.
  wire::Verdict verdict{};
  auto verdict_left = std::as_writable_bytes(std::span(&verdict, 1));
  while (range.size() > 0) {
    IoVector pieces(destination, {range.begin, std::min(range.end, range.begin + kBytesPerReceive)},
                    verdict_left);
    msghdr message{};
    message.msg_iov = pieces.data();
    message.msg_iovlen = pieces.count();
    const ssize_t got = recvmsg(fd, &message, MSG_DONTWAIT);
    if (got <= 0) {
      if (auto failure = await(fd, POLLIN, got, deadline)) return failure;
      continue;
    }
    if (verdict != wire::Verdict::kGranted) {
      return Error{EFAULT, "the peer refused a read outside its registered memory"};
    }
    range.begin += static_cast<uint64_t>(got) - verdict_left.size();
    verdict_left = {};
    if (range.size() > 0 && Clock::now() >= deadline) return timed_out();
  }
  return {};
}

class Tcp final : public Transport {
 public:
  Tcp(Fd first, Fd second) : streams_{std::move(first), std::move(second)} {}

  Failure read(const Plan& plan, Range range, Deadline deadline) override {
    if (broken_) return broken_;
    broken_ = read_chunks(range, kTcpSharing, deadline, [&](size_t lane, Range chunk) {
      const int fd = streams_[lane].get();
      if (auto failure = send_request(fd, wire::encode(plan.source, chunk), deadline)) {
        return failure;
      }
      return receive_answer(fd, plan.destination, chunk, deadline);
    });
    // The rest of an abandoned answer would be taken for the start of the next one.
    if (broken_) streams_ = {};
    return broken_;
  }

 private:
  std::array<Fd, 2> streams_;
  Failure broken_;
};

}  // namespace

std::unique_ptr<Transport> open_tcp(Fd first, Fd second) {
  return std::make_unique<Tcp>(std::move(first), std::move(second));
}

}  // namespace pdkv::sim
