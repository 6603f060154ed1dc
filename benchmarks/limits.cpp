// How fast this host can move scattered blocks between two processes, with no protocol at all.
// It shares no code with csrc/, so that it is a fair yardstick for that code.
// compare.py builds and drives it:
//
//   limits shm|cma|tcp POOL_BLOCKS PULL_BLOCKS PAGE_BYTES...
//
// Each line of input, "THREADS VARIANT SECONDS", is answered by a line with the time of each pull.
// Variant 0 is the plain call: memcpy, process_vm_readv or writev. Variant 1 is streaming stores
// with prefetch for shm, and vmsplice for tcp. The last pull of each answer is checked.

#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <iostream>
#include <numeric>
#include <random>
#include <span>
#include <string>
#include <thread>
#include <vector>

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace {

using Ids = std::span<const uint32_t>;
using Segments = std::vector<iovec>;

constexpr size_t kHugePage = 2 << 20;
constexpr size_t kSocketCall = 1 << 20;
constexpr size_t kPrefetchAhead = 4096;
constexpr int kMadvCollapse = 25;
constexpr size_t kLanes = 2;

void need(bool ok, const char* what) {
  if (ok) return;
  std::perror(what);
  _exit(1);
}

struct Pool {
  std::vector<size_t> pages;
  size_t blocks;
  char* base = nullptr;

  size_t size() const { return blocks * std::reduce(pages.begin(), pages.end()); }

  Pool mapped(bool shared) const {
    const size_t length = size() + kHugePage;
    void* room = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    need(room != MAP_FAILED, "mmap");
    char* start = static_cast<char*>(room) + -reinterpret_cast<uintptr_t>(room) % kHugePage;
    if (shared) {
      const int file = memfd_create("limits", 0);
      need(file >= 0 && ftruncate(file, static_cast<off_t>(size())) == 0, "memfd");
      need(mmap(start, size(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == start,
           "mapping the memfd");
      for (size_t at = 0; at + kHugePage <= size(); at += kHugePage) {
        start[at] = 0;  // shared memory gets huge pages only by a collapse
        madvise(start + at, kHugePage, kMadvCollapse);
      }
    }
    madvise(start, size(), MADV_HUGEPAGE);
    return {pages, blocks, start};
  }

  // Each word holds its own index.
  void fill() const {
    auto* words = reinterpret_cast<uint64_t*>(base);
    std::iota(words, words + size() / sizeof *words, uint64_t{0});
  }

  Segments segments(Ids ids) const {
    Segments all;
    all.reserve(pages.size() * ids.size());
    char* tensor = base;
    for (size_t page : pages) {
      for (uint32_t id : ids) all.push_back({tensor + id * page, page});
      tensor += blocks * page;
    }
    return all;
  }
};

// Laps of the whole pool, each in a new order.
class Walk {
 public:
  Walk(size_t blocks, size_t pull, unsigned seed) : ids_(blocks), pull_(pull), dice_(seed) {
    std::iota(ids_.begin(), ids_.end(), 0);
  }

  Ids next() {
    if (left_.size() < pull_) {
      std::ranges::shuffle(ids_, dice_);
      left_ = ids_;
    }
    const Ids taken = left_.first(pull_);
    left_ = left_.subspan(pull_);
    return taken;
  }

 private:
  std::vector<uint32_t> ids_;
  Ids left_;
  size_t pull_;
  std::mt19937 dice_;
};

void read_mapping(const Segments& from, const Segments& to, [[maybe_unused]] bool streaming) {
#ifdef __AVX2__
  if (streaming) {
    for (size_t i = 0; i < from.size(); ++i) {
      const auto* source = static_cast<const char*>(from[i].iov_base);
      const auto* next = static_cast<const char*>(from[std::min(i + 1, from.size() - 1)].iov_base);
      auto* target = static_cast<char*>(to[i].iov_base);
      auto run = [&](size_t begin, size_t end, const char* hint) {
        for (size_t at = begin; at < end; at += 64, hint += 64) {
          __builtin_prefetch(hint, 0, 2);
          const auto* line = reinterpret_cast<const __m256i*>(source + at);
          _mm256_stream_si256(reinterpret_cast<__m256i*>(target + at), line[0]);
          _mm256_stream_si256(reinterpret_cast<__m256i*>(target + at) + 1, line[1]);
        }
      };
      const size_t size = from[i].iov_len, turn = size - std::min(size, kPrefetchAhead);
      run(0, turn, source + kPrefetchAhead);
      run(turn, size, next);
    }
    _mm_sfence();
    return;
  }
#endif
  for (size_t i = 0; i < from.size(); ++i) {
    std::memcpy(to[i].iov_base, from[i].iov_base, from[i].iov_len);
  }
}

void read_process(pid_t pid, const Segments& from, const Segments& to) {
  for (size_t at = 0; at < from.size(); at += IOV_MAX) {
    const size_t count = std::min<size_t>(IOV_MAX, from.size() - at);
    need(process_vm_readv(pid, &to[at], count, &from[at], count, 0) > 0, "process_vm_readv");
  }
}

// Repeats a vectored system call until it has taken every byte.
template <typename Syscall>
void pump(Segments segments, Syscall transfer) {
  for (std::span<iovec> left = segments; !left.empty();) {
    size_t offered = 0, bytes = 0;
    while (offered < std::min<size_t>(IOV_MAX, left.size()) && bytes < kSocketCall) {
      bytes += left[offered++].iov_len;
    }
    const ssize_t result = transfer(left.data(), static_cast<int>(offered));
    need(result > 0, "moving bytes over TCP");
    for (auto moved = static_cast<size_t>(result); moved > 0;) {
      const size_t step = std::min(moved, left[0].iov_len);
      left[0] = {static_cast<char*>(left[0].iov_base) + step, left[0].iov_len - step};
      if (left[0].iov_len == 0) left = left.subspan(1);
      moved -= step;
    }
  }
}

// A request is the variant, the number of ids, and the ids.
void request(int line, uint32_t variant, Ids ids) {
  std::vector<uint32_t> words{variant, static_cast<uint32_t>(ids.size())};
  words.insert(words.end(), ids.begin(), ids.end());
  pump({{words.data(), words.size() * sizeof words[0]}},
       [&](iovec* some, int count) { return writev(line, some, count); });
}

void serve(int line, const Pool& pool) {
  int pipe_ends[2];
  need(pipe(pipe_ends) == 0, "pipe");
  fcntl(pipe_ends[1], F_SETPIPE_SZ, kSocketCall);
  uint32_t head[2];
  while (recv(line, head, sizeof head, MSG_WAITALL) == sizeof head) {
    std::vector<uint32_t> ids(head[1]);
    need(recv(line, ids.data(), ids.size() * sizeof ids[0], MSG_WAITALL) > 0, "reading the ids");
    pump(pool.segments(ids), [&](iovec* some, int count) {
      if (head[0] == 0) return writev(line, some, count);
      const ssize_t lent = vmsplice(pipe_ends[1], some, static_cast<size_t>(count), 0);
      for (ssize_t sent = 0; sent < lent;) {
        const auto rest = static_cast<size_t>(lent - sent);
        const ssize_t more = splice(pipe_ends[0], nullptr, line, nullptr, rest, 0);
        need(more > 0, "splice");
        sent += more;
      }
      return lent;
    });
  }
}

struct Line {
  int reader, source;
};

Line connect_loopback() {
  sockaddr_in place{};
  place.sin_family = AF_INET;
  place.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  socklen_t length = sizeof place;
  auto* address = reinterpret_cast<sockaddr*>(&place);
  const int door = socket(AF_INET, SOCK_STREAM, 0), reader = socket(AF_INET, SOCK_STREAM, 0);
  for (const int on = 1; int end : {door, reader}) {
    setsockopt(end, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    setsockopt(end, IPPROTO_TCP, TCP_CONGESTION, "reno", 4);
  }
  need(bind(door, address, length) == 0 && listen(door, 1) == 0, "listening");
  need(getsockname(door, address, &length) == 0 && connect(reader, address, length) == 0, "dial");
  return {reader, accept(door, nullptr, nullptr)};
}

// The child fills `pool`, at the same address as here, and then answers requests.
pid_t start_source(const Pool& pool, const Line (&lines)[kLanes]) {
  const pid_t child = fork();
  need(child >= 0, "fork");
  char ready = 0;
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (const Line& line : lines) close(line.reader);
    pool.fill();
    need(write(lines[0].source, &ready, 1) == 1, "saying ready");
    std::jthread second(serve, lines[1].source, pool);
    serve(lines[0].source, pool);
    _exit(0);
  }
  for (const Line& line : lines) close(line.source);
  need(read(lines[0].reader, &ready, 1) == 1, "waiting for the source");
  return child;
}

void check(const Pool& source, Ids src, const Pool& target, Ids dst) {
  const Segments from = source.segments(src), to = target.segments(dst);
  for (size_t i = 0; i < from.size(); ++i) {
    uint64_t right = static_cast<uint64_t>(static_cast<char*>(from[i].iov_base) - source.base) / 8;
    for (uint64_t word : std::span(static_cast<uint64_t*>(to[i].iov_base), to[i].iov_len / 8)) {
      if (word == right++) continue;
      std::cerr << "wrong bytes in segment " << i << "\n";
      _exit(1);
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv, argv + argc);
  if (argc < 5 || (words[1] != "shm" && words[1] != "cma" && words[1] != "tcp")) {
    std::cerr << "usage: limits shm|cma|tcp POOL_BLOCKS PULL_BLOCKS PAGE_BYTES...\n";
    return 2;
  }
  const std::string& path = words[1];
  const size_t pull = std::stoul(words[3]);
  Pool shape{{}, std::stoul(words[2])};
  for (const std::string& page : std::span(words).subspan(4)) {
    shape.pages.push_back(std::stoul(page));
  }

  const Pool source = shape.mapped(path == "shm");
  const Line lines[kLanes] = {connect_loopback(), connect_loopback()};
  if (path == "shm") source.fill();  // a mapping is the same whichever process wrote it
  const pid_t child = path == "shm" ? 0 : start_source(source, lines);
  const Pool target = shape.mapped(false);
  std::memset(target.base, 0xFF, target.size());
  Walk sources(shape.blocks, pull, 1), targets(shape.blocks, pull, 2);

  size_t threads;
  uint32_t variant;
  for (double seconds; std::cin >> threads >> variant >> seconds;) {
    threads = std::clamp<size_t>(threads, 1, std::min(kLanes, pull));
    Ids src, dst;
    auto lane = [&](size_t number) {
      const size_t first = pull * number / threads, count = pull * (number + 1) / threads - first;
      const Ids theirs = src.subspan(first, count), ours = dst.subspan(first, count);
      if (path == "shm")
        return read_mapping(source.segments(theirs), target.segments(ours), variant);
      if (path == "cma") return read_process(child, source.segments(theirs), target.segments(ours));
      const int line = lines[number].reader;
      request(line, variant, theirs);
      pump(target.segments(ours), [&](iovec* some, int n) { return readv(line, some, n); });
    };
    do {
      src = sources.next(), dst = targets.next();
      const auto started = std::chrono::steady_clock::now();
      {
        const std::jthread second = threads > 1 ? std::jthread(lane, 1) : std::jthread();
        lane(0);
      }
      const std::chrono::duration<double> took = std::chrono::steady_clock::now() - started;
      std::cout << took.count() << ' ';
      seconds -= took.count();
    } while (seconds > 0);
    check(source, src, target, dst);
    std::cout << std::endl;
  }
}
