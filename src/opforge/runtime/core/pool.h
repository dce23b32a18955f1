// A thread pool, for a framework that does not share its own.
#pragma once

#include <opforge/abi.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <system_error>
#include <thread>

namespace engine {

// Its workers sleep between loops, so they take nothing from the framework's own.
class Pool {
 public:
  // Covers [0, count) with the help of up to threads - 1 workers.
  void run(int threads, int64_t count, int64_t grain, OpforgeLoopBody body, void* closure) {
    const int64_t shares = std::min<int64_t>(threads, count / std::max<int64_t>(grain, 1));
    // A forked child has no workers. A nested or concurrent loop does not wait for them.
    if (shares < 2 || getpid() != owner_ || busy_.exchange(true)) return body(0, count, closure);

    std::unique_lock lock(mutex_);
    hire(shares - 1);
    loop_ = {body, closure, count, shares, 0, 0};
    pthread_cond_broadcast(&posted_);
    work(lock);
    while (loop_.done < loop_.shares) pthread_cond_wait(&finished_, mutex_.native_handle());
    busy_ = false;
  }

 private:
  struct Loop {
    OpforgeLoopBody body;
    void* closure;
    int64_t count, shares, taken, done;

    int64_t start(int64_t share) const {
      return share * (count / shares) + std::min(share, count % shares);
    }
  };

  void hire(int64_t wanted) {
    try {
      for (; workers_ < wanted; ++workers_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {  // Those that exist take the other shares.
    }
  }

  void serve() {
    for (std::unique_lock lock(mutex_);; work(lock)) {
      while (loop_.taken == loop_.shares) pthread_cond_wait(&posted_, mutex_.native_handle());
    }
  }

  void work(std::unique_lock<std::mutex>& lock) {
    while (loop_.taken < loop_.shares) {
      const Loop loop = loop_;
      ++loop_.taken;
      lock.unlock();
      loop.body(loop.start(loop.taken), loop.start(loop.taken + 1), loop.closure);
      lock.lock();
      if (++loop_.done == loop_.shares) pthread_cond_signal(&finished_);
    }
  }

  const pid_t owner_ = getpid();
  std::atomic<bool> busy_{false};
  std::mutex mutex_;
  // std::condition_variable would need GCC 12's runtime, which many conda environments lack.
  pthread_cond_t posted_ = PTHREAD_COND_INITIALIZER, finished_ = PTHREAD_COND_INITIALIZER;
  Loop loop_{};
  int64_t workers_ = 0;
};

// Never destroyed: its workers outlive main.
inline Pool& pool() {
  static Pool& instance = *new Pool;
  return instance;
}

}  // namespace engine
