// Reads from a mapping of the peer's memfds.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "kernels/copy.h"
#include "sim/second_thread.h"
#include "sim/shared_memory.h"
#include "sim/transport.h"

namespace pdkv::sim {
namespace {

constexpr Sharing kShmSharing{.chunk = kMiB, .worth_it = 4 * kMiB};

// One of the peer's files: where the peer has it, and our own mapping of it.
struct View {
  Region at_peer;
  Mapping here;
};

class Shm final : public Transport {
 public:
  Shm(std::vector<View> views, Fd lifeline)
      : views_(std::move(views)), lifeline_(std::move(lifeline)) {}

  Failure read(const Plan& plan, Range range, Deadline deadline) override {
    std::vector<uint64_t> shifts;  // for each tensor, from the peer's addresses to ours
    shifts.reserve(plan.source.bases().size());
    for (const uint64_t base : plan.source.bases()) {
      const auto view = std::ranges::find_if(
          views_, [&](const View& v) { return v.at_peer.holds(base, plan.source.reach()); });
      if (view == views_.end()) {
        return Error{EFAULT, "the read is outside the peer's shared memory"};
      }
      shifts.push_back(view->here.address() - view->at_peer.start);
    }
    const auto copy = [&](size_t, Range chunk) {
      Copier copier;
      for (Cursor from(plan.source, chunk), to(plan.destination, chunk); !from.done();) {
        const uint64_t shift = shifts[from.tensor()];
        const Region piece = from.next();
        copier.add(pointer(to.next().start), pointer(piece.start + shift), piece.size);
      }
      return Failure{};
    };
    if (auto failure = read_chunks(range, kShmSharing, deadline, std::cref(copy))) return failure;
    // The mapping outlives the peer, so the copy itself never notices a death.
    return check_alive(lifeline_);
  }

 private:
  std::vector<View> views_;
  Fd lifeline_;
};

// Touching a mapping past the end of its file raises SIGBUS, so the peer must not be able to
// shrink the file.
bool is_safe_to_map(const SharedFile& file) {
  struct stat status{};
  const int seals = fcntl(file.fd, F_GET_SEALS);
  return seals >= 0 && (seals & F_SEAL_SHRINK) && fstat(file.fd, &status) == 0 &&
         static_cast<uint64_t>(status.st_size) >= file.at_peer.size;
}

}  // namespace

Result<std::unique_ptr<Transport>> open_shm(std::span<const SharedFile> files, Fd lifeline) {
  std::vector<View> views;
  for (const SharedFile& file : files) {
    if (!is_safe_to_map(file)) return Error{EPROTO, "the peer's memory is not a sealed memfd"};
    auto mapped = Mapping::of(file.fd, file.at_peer.size, PROT_READ);
    if (auto* error = std::get_if<Error>(&mapped)) return *error;
    views.push_back({file.at_peer, std::move(std::get<Mapping>(mapped))});
  }
  return std::make_unique<Shm>(std::move(views), std::move(lifeline));
}

}  // namespace pdkv::sim
