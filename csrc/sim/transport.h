// The three ways to read another process's memory.
#pragma once

#include <sys/types.h>

#include <memory>

#include "sim/plan.h"

namespace pdkv::sim {

class Transport {
 public:
  virtual ~Transport() = default;

  // Reads a range of the plan's bytes. One call at a time. Nothing is written after it returns.
  virtual Failure read(const Plan& plan, Range range, Deadline deadline) = 0;
};

// A descriptor of a peer's memfd, which stays the caller's, and where the peer has it mapped.
struct SharedFile {
  int fd;
  Region at_peer;
};

// A `lifeline` is the read end of a pipe whose write end the peer holds for as long as it serves.
Result<std::unique_ptr<Transport>> open_shm(std::span<const SharedFile> files, Fd lifeline);

// Fails unless the kernel lets this process read the byte at `probe`.
Result<std::unique_ptr<Transport>> open_cma(pid_t pid, uint64_t probe, Fd lifeline);

// Takes a connected socket for each of a read's two threads. The peer's Server has the other ends.
std::unique_ptr<Transport> open_tcp(Fd first, Fd second);

// Fails if the peer has let go of its lifeline.
Failure check_alive(const Fd& lifeline);

// Reads, and then waits until `at_least` has passed since the start: the time of a modelled link.
Failure paced_read(Transport& transport, const Plan& plan, Range range, Clock::duration timeout,
                   Clock::duration at_least);

}  // namespace pdkv::sim
