#include "driver/gate.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <thread>

namespace pdkv {
namespace {

constexpr auto kSourceAddress = static_cast<uint32_t>(SKF_NET_OFF + 12);  // in an IPv4 header
constexpr uint32_t kWholePacket = UINT32_MAX;
constexpr size_t kLongestJump = 255;  // in a filter's program
constexpr auto kTimeToAccept = std::chrono::seconds(2);

std::optional<uint32_t> ip_number(const std::string& host) {
  in_addr address;
  if (inet_pton(AF_INET, host.c_str(), &address) != 1) return {};
  return ntohl(address.s_addr);
}

bool is_bound_to(int descriptor, uint32_t host, uint16_t port) {
  sockaddr_in address{};
  socklen_t size = sizeof(address);
  return getsockname(descriptor, reinterpret_cast<sockaddr*>(&address), &size) == 0 &&
         address.sin_family == AF_INET && ntohl(address.sin_addr.s_addr) == host &&
         ntohs(address.sin_port) == port;
}

bool listens(const Fd& socket) {
  int value = 0;
  socklen_t size = sizeof(value);
  return getsockopt(socket.get(), SOL_SOCKET, SO_ACCEPTCONN, &value, &size) == 0 && value != 0;
}

// Duplicates of this process's sockets that have that local address.
Result<std::vector<Fd>> sockets_at(uint32_t host, uint16_t port) {
  std::vector<Fd> found;
  std::error_code error;
  std::filesystem::directory_iterator entry("/proc/self/fd", error), end;
  std::vector<int> descriptors;
  for (; !error && entry != end; entry.increment(error)) {
    descriptors.push_back(std::atoi(entry->path().filename().c_str()));
  }
  if (error) return Error{error.value(), "listing /proc/self/fd: " + error.message()};
  std::erase_if(descriptors, [&](int each) { return !is_bound_to(each, host, port); });
  for (const int descriptor : descriptors) {
    Fd copy(fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
    if (!copy && errno != EBADF) return last_error("duplicating a socket");
    // Asked again, since another thread may have closed the descriptor and opened another.
    if (!copy || !is_bound_to(copy.get(), host, port)) continue;
    // Without this, a child process would keep the library's port open, with nobody to serve it.
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    found.push_back(std::move(copy));
  }
  return found;
}

// Waits for the library to accept the connections that were queued before the filter. Only then do
// they have descriptors, by which we can end them.
Failure wait_until_accepted(const Fd& listener) {
  const Deadline deadline = Clock::now() + kTimeToAccept;
  pollfd waiting{listener.get(), POLLIN, 0};
  while (poll(&waiting, 1, 0) != 0) {
    if (Clock::now() > deadline) return Error{ETIMEDOUT, "an earlier connection is still waiting"};
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return {};
}

}  // namespace

Result<Gate> Gate::at(const std::string& host, uint16_t port) {
  const std::optional<uint32_t> number = ip_number(host);
  if (!number) return Error{EAFNOSUPPORT, host + " is not an IPv4 address"};

  auto before = sockets_at(*number, port);
  if (const auto* error = std::get_if<Error>(&before)) return *error;
  Gate gate;
  for (Fd& socket : std::get<0>(before)) {
    if (listens(socket)) gate.listener_ = std::move(socket);
  }
  if (!gate.listener_) return Error{ENOENT, "no socket of this process listens there"};
  if (Failure failure = gate.admit({})) return *failure;

  if (Failure failure = wait_until_accepted(gate.listener_)) return *failure;
  const auto after = sockets_at(*number, port);
  if (const auto* error = std::get_if<Error>(&after)) return *error;
  for (const Fd& socket : std::get<0>(after)) {
    if (!listens(socket)) shutdown(socket.get(), SHUT_RDWR);
  }
  return gate;
}

// The program compares the packet's source with each host. A match jumps to the end of its batch of
// comparisons, where the packet is let through.
Failure Gate::admit(const std::vector<std::string>& hosts) {
  if (!listener_) return {};
  std::vector<sock_filter> program{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, kSourceAddress)};
  for (size_t at = 0; at < hosts.size(); ++at) {
    const std::optional<uint32_t> number = ip_number(hosts[at]);
    if (!number) return Error{EAFNOSUPPORT, "'" + hosts[at] + "' is not an IPv4 address"};
    const size_t batch_end = std::min(hosts.size(), (at / kLongestJump + 1) * kLongestJump);
    const auto left = static_cast<uint8_t>(batch_end - at - 1);
    program.push_back(BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, *number, left, left == 0));
    if (left == 0) program.push_back(BPF_STMT(BPF_RET | BPF_K, kWholePacket));
  }
  program.push_back(BPF_STMT(BPF_RET | BPF_K, 0));
  if (program.size() > BPF_MAXINSNS) return Error{E2BIG, "a filter cannot list so many hosts"};

  const sock_fprog filter{static_cast<uint16_t>(program.size()), program.data()};
  if (setsockopt(listener_.get(), SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof(filter)) == 0) {
    return {};
  }
  return last_error("attaching a socket filter");
}

}  // namespace pdkv
