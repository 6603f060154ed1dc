// Waiting on an epoll descriptor, awake at first.
#pragma once

#include <sched.h>
#include <sys/epoll.h>

#include <array>
#include <chrono>
#include <vector>

namespace pdkv {

// Gives the descriptors that have news, or none after `milliseconds` or a signal. For the first
// `awake` it only yields its core, since a core that has gone to sleep is slow to wake and cold.
inline std::vector<int> wait_for_news(int epoll, std::chrono::microseconds awake,
                                      int milliseconds) {
  const auto end = std::chrono::steady_clock::now() + awake;
  std::array<epoll_event, 8> events;
  int count = 0;
  while (count == 0 && std::chrono::steady_clock::now() < end) {
    sched_yield();
    count = epoll_wait(epoll, events.data(), events.size(), 0);
  }
  if (count == 0) count = epoll_wait(epoll, events.data(), events.size(), milliseconds);
  std::vector<int> descriptors;
  for (int i = 0; i < count; ++i) descriptors.push_back(events[static_cast<size_t>(i)].data.fd);
  return descriptors;
}

}  // namespace pdkv
