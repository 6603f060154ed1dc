#include "sim/transport.h"

#include <poll.h>

#include <thread>

namespace pdkv::sim {

Failure check_alive(const Fd& lifeline) {
  pollfd watch{lifeline.get(), POLLIN, 0};
  while (poll(&watch, 1, 0) < 0) {
    if (errno != EINTR) return last_error("checking on the peer");
  }
  return watch.revents == 0 ? Failure{} : peer_gone();
}

Failure paced_read(Transport& transport, const Plan& plan, Range range, Clock::duration timeout,
                   Clock::duration at_least) {
  if (range.begin > range.end || range.end > plan.bytes()) {
    return Error{EINVAL, "the range is outside the plan's bytes"};
  }
  const auto start = Clock::now();
  if (auto failure = transport.read(plan, range, start + timeout)) return failure;
  if (at_least == Clock::duration::zero()) return {};
  // A sleep overshoots by about this much, which is longer than several modelled reads. So the
  // last part of the wait is a spin.
  constexpr auto kOvershoot = std::chrono::microseconds(80);
  std::this_thread::sleep_until(start + at_least - kOvershoot);
  while (Clock::now() < start + at_least) {
  }
  return {};
}

}  // namespace pdkv::sim
