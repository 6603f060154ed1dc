// The one thread on which a device's copies run, in order.
//
// A device, a stream and torch's inference mode each belong to a thread. So Python starts this one,
// sets those once, and then lends it to `serve`, which never needs the GIL.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>

#include "kernels/system.h"

namespace pdkv {

class CopyThread {
 public:
  // Runs the tasks until `close`, and then those that are left.
  void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      changed_.wait(lock, [&] { return closed_ || !tasks_.empty(); });
      if (tasks_.empty()) return;
      std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
      task = nullptr;  // what it holds is freed outside the lock
      lock.lock();
    }
  }

  // Queues a task. Returns false if the thread has been closed.
  bool post(std::function<void()> task) {
    {
      const std::lock_guard lock(mutex_);
      if (closed_) return false;
      tasks_.push_back(std::move(task));
    }
    changed_.notify_one();
    return true;
  }

  // Runs `work` on the thread, and waits for the Failure or the Result that it returns.
  template <class Work>
  auto run(Work work) -> decltype(work()) {
    const auto task = std::make_shared<std::packaged_task<decltype(work())()>>(std::move(work));
    auto result = task->get_future();
    if (!post([task] { (*task)(); })) return closed();
    return result.get();
  }

  void close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    changed_.notify_one();
  }

  static Error closed() { return {EIO, "the copier has been closed"}; }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;
  bool closed_ = false;
};

}  // namespace pdkv
