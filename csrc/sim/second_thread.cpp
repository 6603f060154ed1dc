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

// The second thread must not slow an engine that is busy on the other core. A low priority would
// see to that, but then a loaded host could starve it while the caller waits for its chunk. So it
// has normal priority and offers its core between chunks, when it holds no work. If another thread
// takes the core and keeps it, the second thread ends, and none is started for a while.
constexpr Clock::duration kKeptTheCore = 1ms;
constexpr Clock::duration kShortestRest = 2ms;
constexpr Clock::duration kLongestRest = 128ms;
constexpr Clock::duration kUndisturbed = 4ms;

// A process has one second thread at most. Only whoever set `taken` uses `rest`.
struct SecondThread {
  std::atomic<bool> taken = false;
  std::atomic<Clock::time_point> rest_until{};
  Clock::duration rest = kShortestRest;
} second_thread;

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
  const ChunkReader& read_;  // the caller's: used only while a chunk is held
};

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

struct Request {
  std::shared_ptr<Job> job;
  Clock::time_point asked;
};

void* run_second_thread(void* argument) {
  const std::unique_ptr<Request> request(static_cast<Request*>(argument));
  pthread_setname_np(pthread_self(), "pdkv-copy");
  assist(*request->job, request->asked);
  second_thread.taken = false;
  return nullptr;
}

// Detached, so that the caller never waits for a thread that has not been given a core yet. And
// kept off the caller's core, where the kernel often queues it if the caller has only just woken.
bool start_second_thread(Request* request) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  cpu_set_t cores;
  if (const int mine = sched_getcpu(); mine >= 0 && !sched_getaffinity(0, sizeof cores, &cores)) {
    CPU_CLR(static_cast<size_t>(mine), &cores);
    pthread_attr_setaffinity_np(&attributes, sizeof cores, &cores);
  }
  pthread_t thread;
  const int error = pthread_create(&thread, &attributes, run_second_thread, request);
  pthread_attr_destroy(&attributes);
  return error == 0;
}

void try_second_thread(const std::shared_ptr<Job>& job) {
  if (second_thread.taken || job->bytes_left() < job->sharing().worth_it) return;
  const auto now = Clock::now();
  if (now < second_thread.rest_until.load() || second_thread.taken.exchange(true)) return;
  if (auto* request = new Request{job, now}; !start_second_thread(request)) {
    delete request;
    second_thread.rest_until = now + kLongestRest;  // out of threads: the caller does it all
    second_thread.taken = false;
  }
}

}  // namespace

Failure read_chunks(Range range, const Sharing& sharing, Deadline deadline,
                    const ChunkReader& read) {
  if (range.size() <= sharing.chunk) return range.size() > 0 ? read(0, range) : Failure{};
  const auto job = std::make_shared<Job>(range, sharing, deadline, read);
  const bool share = range.size() >= sharing.worth_it && has_second_core();
  do {
    if (share) try_second_thread(job);
  } while (job->step(0));
  return job->finish();
}

}  // namespace pdkv::sim
