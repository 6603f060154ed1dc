#include "sim/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "sim/plan.h"

namespace pdkv::sim {
namespace {

constexpr uint64_t kHugePage = 2 * kMiB;
constexpr uint64_t kLargestMapping = uint64_t{1} << 46;
// Some C libraries' headers lack these constants. An old kernel refuses them, which is harmless.
constexpr int kMadvPopulateWrite = 23;
constexpr int kMadvCollapse = 25;
constexpr int kSealFutureWrite = 0x10;

uint64_t page_size() { return static_cast<uint64_t>(sysconf(_SC_PAGESIZE)); }

uint64_t round_up(uint64_t value, uint64_t unit) { return (value + unit - 1) / unit * unit; }

struct Allocations {
  std::mutex mutex;
  std::map<uint64_t, std::weak_ptr<SharedMemory>> by_address;
};

Allocations& allocations() {
  static auto* all = new Allocations;  // never destroyed: arrays can outlive static destructors
  return *all;
}

void touch(uint64_t address, uint64_t size, uint64_t step) {
  for (uint64_t at = 0; at < size; at += step) *reinterpret_cast<volatile char*>(address + at) = 0;
}

Failure fault_in(const Mapping& mapping) {
  struct sysinfo host{};
  if (sysinfo(&host) == 0 && mapping.size() / host.mem_unit > host.totalram + host.totalswap) {
    return Error{ENOMEM, "cannot allocate " + std::to_string(mapping.size()) +
                             " bytes: that is more memory than this host has"};
  }
  // The kernel usually ignores MADV_HUGEPAGE on shared memory. MADV_COLLAPSE does give a huge page,
  // but only for a range of which some part has been touched.
  const uint64_t whole = mapping.size() / kHugePage * kHugePage;
  madvise(pointer(mapping.address()), whole, MADV_HUGEPAGE);
  for (uint64_t at = 0; at < whole; at += kHugePage) {
    touch(mapping.address() + at, 1, 1);
    madvise(pointer(mapping.address() + at), kHugePage, kMadvCollapse);
  }
  if (madvise(pointer(mapping.address()), mapping.size(), kMadvPopulateWrite) != 0) {
    if (errno != EINVAL) return Error{ENOMEM, last_error("faulting in shared memory").message};
    touch(mapping.address(), mapping.size(), page_size());
  }
  return {};
}

}  // namespace

Result<Mapping> Mapping::of(int fd, uint64_t size, int protection) {
  size = round_up(size, page_size());
  // mmap cannot be asked for an alignment, so reserve too much and give back both ends.
  void* room = mmap(nullptr, size + kHugePage, PROT_NONE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (room == MAP_FAILED) return last_error("reserving addresses for shared memory");
  const uint64_t start = round_up(address_of(room), kHugePage);
  const uint64_t before = start - address_of(room);
  if (before > 0) munmap(room, before);
  munmap(pointer(start + size), kHugePage - before);
  Mapping mapping(start, size);
  if (mmap(pointer(start), size, protection, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED) {
    return last_error("mapping shared memory");
  }
  return mapping;
}

Mapping::~Mapping() {
  if (size_ > 0) munmap(pointer(address_), size_);
}

Result<std::shared_ptr<SharedMemory>> SharedMemory::allocate(uint64_t size, bool populate) {
  if (size > kLargestMapping) {
    return Error{ENOMEM, "cannot allocate " + std::to_string(size) + " bytes of shared memory"};
  }
  size = round_up(std::max<uint64_t>(size, 1), page_size());
  Fd file(memfd_create("pdkv", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file) return last_error("memfd_create");
  if (ftruncate(file.get(), static_cast<off_t>(size)) != 0) return last_error("sizing a memfd");
  auto mapped = Mapping::of(file.get(), size, PROT_READ | PROT_WRITE);
  if (auto* error = std::get_if<Error>(&mapped)) return *error;
  auto& mapping = std::get<Mapping>(mapped);
  if (populate) {
    if (auto failure = fault_in(mapping)) return *failure;
  }
  // Peers get this descriptor. They must not write, and a file that shrank would give SIGBUS.
  fcntl(file.get(), F_ADD_SEALS, kSealFutureWrite);
  if (fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return last_error("sealing a memfd");
  }
  auto memory = std::make_shared<SharedMemory>(std::move(file), std::move(mapping));
  std::lock_guard lock(allocations().mutex);
  allocations().by_address[memory->address()] = memory;
  return memory;
}

std::shared_ptr<SharedMemory> SharedMemory::find(uint64_t address, uint64_t size) {
  // If this becomes the last owner, ~SharedMemory takes the lock. So it is declared outside it.
  std::shared_ptr<SharedMemory> memory;
  {
    std::lock_guard lock(allocations().mutex);
    auto after = allocations().by_address.upper_bound(address);
    if (after != allocations().by_address.begin()) memory = std::prev(after)->second.lock();
  }
  if (memory && Region{memory->address(), memory->size()}.holds(address, size)) return memory;
  return nullptr;
}

SharedMemory::~SharedMemory() {
  std::lock_guard lock(allocations().mutex);
  allocations().by_address.erase(address());
}

bool is_mapped(uint64_t address, uint64_t size) {
  if (size > kLargestMapping) return false;
  const uint64_t inside = address % page_size();
  return msync(pointer(address - inside), inside + size, MS_ASYNC) == 0;
}

}  // namespace pdkv::sim
