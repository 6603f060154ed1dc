// Reads by cross-memory attach, for memory that the peer did not allocate as shared.
#include "sim/second_thread.h"
#include "sim/transport.h"

namespace pdkv::sim {
namespace {

constexpr Sharing kCmaSharing{.chunk = kMiB, .worth_it = 2 * kMiB};

class Cma final : public Transport {
 public:
  Cma(pid_t pid, Fd lifeline) : pid_(pid), lifeline_(std::move(lifeline)) {}

  Failure read(const Plan& plan, Range range, Deadline deadline) override {
    // Checked before and after, because a dead peer's pid can be given to another process.
    if (auto gone = check_alive(lifeline_)) return gone;
    Failure failure = read_chunks(range, kCmaSharing, deadline,
                                  [&](size_t, Range chunk) { return copy(plan, chunk); });
    if (auto gone = check_alive(lifeline_)) return gone;
    return failure;
  }

 private:
  Failure copy(const Plan& plan, Range chunk) const {
    while (chunk.size() > 0) {
      IoVector to(plan.destination, chunk), from(plan.source, chunk);
      const ssize_t got =
          process_vm_readv(pid_, to.data(), to.count(), from.data(), from.count(), 0);
      if (got <= 0) return errno == ESRCH ? peer_gone() : last_error("process_vm_readv");
      chunk.begin += static_cast<uint64_t>(got);
    }
    return {};
  }

  pid_t pid_;
  Fd lifeline_;
};

}  // namespace

Result<std::unique_ptr<Transport>> open_cma(pid_t pid, uint64_t probe, Fd lifeline) {
  std::byte byte;
  const iovec to{&byte, 1}, from{pointer(probe), 1};
  if (process_vm_readv(pid, &to, 1, &from, 1, 0) != 1) return last_error("process_vm_readv");
  return std::make_unique<Cma>(pid, std::move(lifeline));
}

}  // namespace pdkv::sim
