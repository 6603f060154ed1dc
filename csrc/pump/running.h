// Drives either half of the pump in a real agent, with a lock, a clock, the control sockets and a
// copy thread.
//
// A half has no thread of its own. Whichever thread has news for it takes its lock, tells it, and
// then carries out what it asks for: starting a copy, or sending frames. That thread may be
// Python's, the sockets' listener, or the copy thread. So a Credit leads to a gather, and the
// gather to a Ready, without Python.
#pragma once

#include <memory>
#include <mutex>

#include "driver/sockets.h"
#include "pump/copier.h"
#include "pump/copy_thread.h"

namespace pdkv {

template <class Half>
class Running : public FrameSink, public std::enable_shared_from_this<Running<Half>> {
 public:
  Running(Half half, std::shared_ptr<CacheCopier> copier, std::shared_ptr<CopyThread> thread)
      : half_(std::move(half)), copier_(std::move(copier)), thread_(std::move(thread)) {}

  void attach(const std::shared_ptr<Sockets>& sockets, Sockets::Side side) {
    {
      const std::lock_guard lock(mutex_);
      sockets_ = sockets;
      side_ = side;
    }
    sockets->attach(side, this->shared_from_this());
  }

  // For Python: runs `change(half, now)` under the lock, and returns its result. It wakes no other
  // thread, so the caller must look for news itself afterwards.
  template <class Change>
  auto with(Change change) {
    const std::lock_guard lock(mutex_);
    if constexpr (std::is_void_v<decltype(change(half_, Seconds{}))>) {
      change(half_, now());
      carry_out();
    } else {
      auto result = change(half_, now());
      carry_out();
      return result;
    }
  }

  bool receive(std::vector<Frame> frames) override {
    const std::lock_guard lock(mutex_);
    for (const Frame& frame : frames) half_.receive(frame, now());
    carry_out();
    return half_.has_news(now());
  }

  bool tick() override {
    const std::lock_guard lock(mutex_);
    half_.tick(now());
    carry_out();
    return half_.has_news(now());
  }

  // Wakes another of Python's threads if the half has news. A thread calls this before it blocks.
  void pass_on_news() {
    const std::lock_guard lock(mutex_);
    wake_python();
  }

  // Lets go of the cache. A copy that is still running keeps it until it returns.
  void close() {
    // torch may give up the GIL to free a tensor, and a thread that has the GIL may want our lock.
    std::shared_ptr<CacheCopier> freed_after_the_lock;
    const std::lock_guard lock(mutex_);
    freed_after_the_lock.swap(copier_);
  }

 private:
  static Seconds now() {
    return std::chrono::duration<double>(Clock::now().time_since_epoch()).count();
  }

  // Starts the next copy and sends the frames.
  void carry_out() {
    for (;;) {
      while (const std::optional<Copy> copy = half_.take_copy(now())) {
        auto task = [self = this->shared_from_this(), copier = copier_, next = *copy] {
          self->finish_copy(copier->copy(next));
        };
        if (!copier_ || !thread_->post(std::move(task))) {
          half_.finish_copy(CopyThread::closed(), now());
        }
      }
      const auto sockets = sockets_.lock();
      const std::vector<Frame> outgoing = half_.take_frames();
      if (!sockets) return;
      if (half_.active() != ticking_) {
        ticking_ = half_.active();
        sockets->keep_time(side_, ticking_);
      }
      if (outgoing.empty()) return;
      // Sending also reads the socket, and the frames that it finds may ask for more.
      const std::vector<Frame> incoming = sockets->exchange(side_, outgoing);
      if (incoming.empty()) return;
      for (const Frame& frame : incoming) half_.receive(frame, now());
    }
  }

  void finish_copy(const Failure& failure) {
    const std::lock_guard lock(mutex_);
    half_.finish_copy(failure, now());
    carry_out();
    wake_python();
  }

  void wake_python() {
    const auto sockets = sockets_.lock();
    if (sockets && half_.has_news(now())) sockets->ring(side_);
  }

  std::mutex mutex_;
  Half half_;
  std::shared_ptr<CacheCopier> copier_;
  std::shared_ptr<CopyThread> thread_;
  std::weak_ptr<Sockets> sockets_;
  Sockets::Side side_ = Sockets::kServer;
  bool ticking_ = false;
};

}  // namespace pdkv
