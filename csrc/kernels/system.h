// Errors as values, owned descriptors and deadlines.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <system_error>
#include <utility>
#include <variant>

namespace pdkv {

inline constexpr uint64_t kKiB = 1024;
inline constexpr uint64_t kMiB = 1024 * kKiB;

using Clock = std::chrono::steady_clock;
using Deadline = Clock::time_point;

struct Error {
  int code;  // an errno value
  std::string message;
};

// Empty on success.
using Failure = std::optional<Error>;

template <class T>
using Result = std::variant<T, Error>;

// The error of the system call that has just failed.
inline Error last_error(const char* doing) {
  const int code = errno;
  return {code, std::string(doing) + ": " + std::generic_category().message(code)};
}

inline Error timed_out() { return {ETIMEDOUT, "the read did not finish in time"}; }

inline Error peer_gone() { return {ECONNRESET, "the peer has died or finalized"}; }

inline std::byte* pointer(uint64_t address) { return reinterpret_cast<std::byte*>(address); }

inline uint64_t address_of(const void* data) { return reinterpret_cast<uint64_t>(data); }

class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd() {
    if (fd_ >= 0) ::close(fd_);
  }

  int get() const { return fd_; }
  int release() { return std::exchange(fd_, -1); }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

}  // namespace pdkv
