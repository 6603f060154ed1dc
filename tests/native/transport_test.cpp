// Both ends of each transport in one process, where the sanitizers see every thread.
#include "sim/transport.h"

#include <sys/mman.h>
#include <sys/socket.h>

#include <cstring>
#include <numeric>

#include "check.h"
#include "sim/second_thread.h"
#include "sim/server.h"
#include "sim/shared_memory.h"
#include "sim/wire.h"

using namespace pdkv;
using namespace pdkv::sim;
using namespace std::chrono_literals;

namespace {

enum class Kind { kShm, kCma, kTcp };

constexpr uint64_t kTensors = 4, kBlocks = 96, kBlock = 48 * kKiB + 8;  // 18 MiB: two threads
constexpr uint64_t kTensor = kBlocks * kBlock, kAll = kTensors * kTensor;

Deadline patiently() { return Clock::now() + 120s; }

int code_of(const Failure& failure) { return failure ? failure->code : 0; }

std::pair<Fd, Fd> socket_pair() {
  int ends[2];
  CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
  return {Fd(ends[0]), Fd(ends[1])};
}

Tensors tensors_at(uint64_t address) {
  Tensors tensors{{}, kTensor};
  for (uint64_t i = 0; i < kTensors; ++i) tensors.addresses.push_back(address + i * kTensor);
  return tensors;
}

struct Source {
  std::shared_ptr<SharedMemory> memory = std::get<0>(SharedMemory::allocate(kAll, true));
  std::pair<Fd, Fd> lifeline = socket_pair();
  Server server;

  Source() {
    static const Bytes contents = random_bytes(kAll, 1);
    std::memcpy(pointer(memory->address()), contents.data(), kAll);
    server.expose({{memory->address(), kAll}});
  }

  Fd stream() {
    auto [here, there] = socket_pair();
    CHECK(!server.serve(std::move(there)));
    return std::move(here);
  }

  std::unique_ptr<Transport> open(Kind kind) {
    if (kind == Kind::kTcp) return open_tcp(stream(), stream());
    Fd watched(dup(lifeline.first.get()));
    const SharedFile file{memory->fd(), {memory->address(), memory->size()}};
    return std::get<0>(kind == Kind::kShm
                           ? open_shm({&file, 1}, std::move(watched))
                           : open_cma(getpid(), memory->address(), std::move(watched)));
  }
};

// A pull of every block in a shuffled order, and what its bytes should be.
struct Pull {
  Bytes got = Bytes(kAll), want = Bytes(kAll);
  std::optional<Plan> plan;

  Pull(const Source& source, uint64_t seed) {
    std::vector<uint64_t> from(kBlocks), to(kBlocks);
    std::iota(from.begin(), from.end(), 0);
    to = from;
    std::shuffle(from.begin() + 8, from.end(), std::mt19937_64(seed));
    const Tensors there = tensors_at(source.memory->address());
    const Tensors here = tensors_at(address_of(got.data()));
    plan = std::get<Plan>(
        Plan::of_blocks({there, 0, kTensors}, {here, 0, kTensors}, from, to, kBlock));
    for (uint64_t i = 0; i < kTensors * kBlocks; ++i) {
      std::memcpy(&want[i * kBlock],
                  pointer(there.addresses[i / kBlocks] + from[i % kBlocks] * kBlock), kBlock);
    }
  }

  // The destination is in order, so the plan's byte numbers are offsets in it.
  bool has_only(Range range) const {
    static const Bytes zeros(kAll);
    return std::memcmp(got.data(), zeros.data(), range.begin) == 0 &&
           std::memcmp(got.data() + range.begin, want.data() + range.begin, range.size()) == 0 &&
           std::memcmp(got.data() + range.end, zeros.data(), kAll - range.end) == 0;
  }
};

void any_range_of_a_plan_lands_exactly(Kind kind) {
  Source source;
  const auto transport = source.open(kind);
  Pull pull(source, 1);
  for (Range range : {Range{0, kAll},
                      {0, 0},
                      {5, 6},
                      {kBlock - 1, 9 * kBlock + 1},
                      {kTensor - 3, kTensor + 3},
                      {77, kAll - 77},
                      {kAll - 1, kAll}}) {
    pull.plan->fill(0);
    CHECK(!transport->read(*pull.plan, range, patiently()));
    CHECK(pull.has_only(range));
  }
}

void readers_on_several_threads_get_their_own_bytes(Kind kind) {
  Source source;
  std::vector<std::jthread> readers;
  for (uint64_t seed = 0; seed < 3; ++seed) {
    readers.emplace_back([&, seed, transport = source.open(kind)] {
      Pull pull(source, seed);
      source.server.expose({{source.memory->address(), kAll}});
      CHECK(!transport->read(*pull.plan, {0, kAll}, patiently()));
      CHECK(pull.has_only({0, kAll}));
    });
  }
}

void a_passed_deadline_and_a_lost_peer_are_errors(Kind kind) {
  Source source;
  Pull pull(source, 1);
  CHECK(code_of(source.open(kind)->read(*pull.plan, {0, kAll}, Clock::now())) == ETIMEDOUT);
  CHECK(pull.has_only({0, 0}));
  const auto transport = source.open(kind);
  source.lifeline.second = Fd();
  source.server.stop();
  CHECK(code_of(transport->read(*pull.plan, {0, kAll}, patiently())) == ECONNRESET);
}

void a_read_outside_the_peers_memory_is_refused(Kind kind) {
  Source source;
  Bytes got(16);
  const Plan plan{{{kind == Kind::kCma ? 8 : source.memory->address()},
                   {{kind == Kind::kCma ? 0 : source.memory->size() - 15, 16}}},
                  {{address_of(got.data())}, {{0, 16}}}};
  CHECK(code_of(source.open(kind)->read(plan, {0, 16}, patiently())) == EFAULT);
  CHECK(got == Bytes(16));
}

void stalled_and_malformed_readers_hold_up_nobody() {
  Source source;
  Pull pull(source, 1);
  const Bytes request = wire::encode(pull.plan->source, {0, kAll});
  std::vector<Fd> stalled;
  for (size_t size :
       {size_t{3}, request.size() - 1, request.size(), request.size(), request.size()}) {
    stalled.push_back(source.stream());
    CHECK(write(stalled.back().get(), request.data(), size) == static_cast<ssize_t>(size));
  }
  const Fd malformed = source.stream();
  char byte;
  CHECK(write(malformed.get(), request.data() + 1, sizeof(wire::Header)) > 0);
  CHECK(read(malformed.get(), &byte, 1) == 0);
  CHECK(!source.open(Kind::kTcp)->read(*pull.plan, {0, kAll}, patiently()));
  CHECK(pull.has_only({0, kAll}));

  stalled.clear();  // in the middle of their answers
  for (const Deadline deadline = patiently(); source.server.stream_count() > 0;) {
    CHECK(Clock::now() < deadline);
    std::this_thread::sleep_for(1ms);
  }
}

void a_late_answer_is_never_taken_for_the_next() {
  Source source;
  Pull pull(source, 1);
  auto [here, silent] = socket_pair();
  const auto transport = open_tcp(std::move(here), source.stream());
  CHECK(code_of(transport->read(*pull.plan, {0, 4}, Clock::now() + 10ms)) == ETIMEDOUT);
  send(silent.get(), "Glate", 5, MSG_NOSIGNAL);
  CHECK(code_of(transport->read(*pull.plan, {0, 4}, patiently())) == ETIMEDOUT);
  CHECK(pull.has_only({0, 0}));
}

void shared_memory_can_be_neither_shrunk_nor_faked() {
  Source source;
  CHECK(ftruncate(source.memory->fd(), 0) != 0);
  const Fd unsealed(memfd_create("unsealed", 0));
  CHECK(ftruncate(unsealed.get(), 4096) == 0);
  for (SharedFile file :
       {SharedFile{unsealed.get(), {0, 4096}}, {source.memory->fd(), {0, 2 * kAll}}}) {
    CHECK(std::get<Error>(open_shm({&file, 1}, Fd())).code == EPROTO);
  }
}

void no_chunk_is_read_twice_or_after_the_return() {
  for (uint64_t round = 0; round < 300; ++round) {
    const uint64_t failing = round % 2 ? round % 64 : 64;
    std::vector<int> reads(64);  // plain ints, so that the sanitizers see a late or double read
    const auto failure = read_chunks({0, 64}, {1, 2}, patiently(), [&](size_t, Range chunk) {
      std::this_thread::yield();
      ++reads[chunk.begin];
      return chunk.begin == failing ? Failure(peer_gone()) : Failure();
    });
    CHECK(failure.has_value() == (failing < 64));
    for (uint64_t i = 0; i < 64; ++i) CHECK(reads[i] == 1 || (reads[i] == 0 && i > failing));
  }
}

}  // namespace

int main() {
  for (Kind kind : {Kind::kShm, Kind::kCma, Kind::kTcp}) {
    std::printf("over %s:\n", kind == Kind::kShm ? "shm" : kind == Kind::kCma ? "cma" : "tcp");
    RUN(any_range_of_a_plan_lands_exactly(kind));
    RUN(readers_on_several_threads_get_their_own_bytes(kind));
    RUN(a_passed_deadline_and_a_lost_peer_are_errors(kind));
    RUN(a_read_outside_the_peers_memory_is_refused(kind));
  }
  RUN(stalled_and_malformed_readers_hold_up_nobody());
  RUN(a_late_answer_is_never_taken_for_the_next());
  RUN(shared_memory_can_be_neither_shrunk_nor_faked());
  RUN(no_chunk_is_read_twice_or_after_the_return());
}
