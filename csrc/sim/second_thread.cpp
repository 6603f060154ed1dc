#include "sim/second_thread.h"

#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>

namespace pdkv::sim {
namespace {

using namespace std::chrono_literals;

// The second thread must not slow an engine that is busy on the other core. With a low priority it
// would not, but a loaded host could then starve it in the middle of a chunk, and the caller would
// have to wait. So it has normal priority, and yields its core between chunks. If the yield takes
// longer than kKeptTheCore, another thread wants that core: the second thread ends, and none is
// started for a rest. Each rest is twice the last, until a thread runs undisturbed for a while.
constexpr Clock::duration kKeptTheCore = 1ms;
constexpr Clock::duration kShortestRest = 2ms;
constexpr Clock::duration kLongestRest = 128ms;
constexpr Clock::duration kUndisturbed = 4ms;

// A process has one second thread at most. `rest` belongs to the thread that holds `taken`.
struct SecondThread {
  std::atomic<bool> taken = false;
  std::atomic<Clock::time_point> rest_until{};
  Clock::duration rest = kShortestRest;
} second_thread;

// One read, whose chunks the two threads take in turn.
class Job {
 public:
  Job(Range range, const Sharing& sharing, Deadline deadline, const ChunkReader& read)
      : left_(range), sharing_(sharing), deadline_(deadline), read_(read) {}

  const Sharing& sharing() const { return sharing_; }

  uint64_t bytes_left() {
    std::lock_guard lock(mutex_);
    return left_.size();
  }

  // Reads one chunk. Returns false if there was none to take.
  bool step(size_t lane) {
    std::unique_lock lock(mutex_);
    if (left_.size() == 0 || failure_) return false;
    const Range chunk{left_.begin, left_.begin + std::min(left_.size(), sharing_.chunk)};
    left_.begin = chunk.end;
    ++reading_;
    lock.unlock();
    Failure failure = Clock::now() < deadline_ ? read_(lane, chunk) : timed_out();
    lock.lock();
    if (!failure_) failure_ = std::move(failure);
    if (--reading_ == 0) idle_.notify_one();
    return true;
  }

  // Waits for the chunks that are still being read.
  Failure finish() {
    std::unique_lock lock(mutex_);
    idle_.wait(lock, [&] { return reading_ == 0; });
    return failure_;
  }

 private:
  std::mutex mutex_;
  std::condition_variable idle_;
  Range left_;
  int reading_ = 0;
  Failure failure_;
  const Sharing sharing_;
  const Deadline deadline_;
  const ChunkReader& read_;  // on the caller's stack, so valid only until finish() returns
};

// The second thread's work. `asked` is when the caller started the thread.
void assist(Job& job, Clock::time_point asked) {
  for (Clock::time_point offered = asked;; offered = Clock::now()) {
    sched_yield();
    const auto now = Clock::now();
    if (now - offered > kKeptTheCore) {
      second_thread.rest_until = now + second_thread.rest;
      second_thread.rest = std::min(2 * second_thread.rest, kLongestRest);
      return;
    }
    if (offered - asked > kUndisturbed) second_thread.rest = kShortestRest;
    if (!job.step(1)) return;
  }
}

bool has_second_core() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) != 0 || CPU_COUNT(&cores) > 1;
}

struct ThreadStart {
  std::shared_ptr<Job> job;
  Clock::time_point asked;
};

void* run_second_thread(void* argument) {
  const std::unique_ptr<ThreadStart> start(static_cast<ThreadStart*>(argument));
  pthread_setname_np(pthread_self(), "pdkv-copy");
  assist(*start->job, start->asked);
  second_thread.taken = false;
  return nullptr;
}

// The thread is detached, so that the caller never waits for it to be given a core. It is barred
// from the caller's core, because the kernel often queues it there if the caller has just woken.
bool start_second_thread(ThreadStart* start) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  cpu_set_t cores;
  const int mine = sched_getcpu();
  if (mine >= 0 && sched_getaffinity(0, sizeof cores, &cores) == 0) {
    CPU_CLR(static_cast<size_t>(mine), &cores);
    pthread_attr_setaffinity_np(&attributes, sizeof cores, &cores);
  }
  pthread_t thread;
  const int error = pthread_create(&thread, &attributes, run_second_thread, start);
  pthread_attr_destroy(&attributes);
  return error == 0;
}

void try_second_thread(const std::shared_ptr<Job>& job) {
  if (second_thread.taken || job->bytes_left() < job->sharing().worth_it) return;
  const auto now = Clock::now();
  if (now < second_thread.rest_until.load() || second_thread.taken.exchange(true)) return;
  auto* start = new ThreadStart{job, now};  // the thread deletes it
  if (!start_second_thread(start)) {
    delete start;
    second_thread.rest_until = now + kLongestRest;  // out of threads: the caller does it all
    second_thread.taken = false;
  }
}

}  // namespace

Failure read_chunks(Range range, const Sharing& sharing, Deadline deadline,
                    const ChunkReader& read) {
  if (range.size() == 0) return {};
  if (range.size() <= sharing.chunk) return read(0, range);
  const auto job = std::make_shared<Job>(range, sharing, deadline, read);
  const bool share = range.size() >= sharing.worth_it && has_second_core();
  do {
    if (share) try_second_thread(job);
  } while (job->step(0));
  return job->finish();
}

}  // namespace pdkv::sim
