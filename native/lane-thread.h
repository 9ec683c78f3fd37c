// A native thread that drives some lanes, so that their encryption and system calls leave the owner's thread free.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <thread>

#include "lane.h"

#ifdef TENSORSWAP_HAS_OPENSSL

namespace tensorswap {

class LaneThread {
 public:
  // A new thread while the process has fewer than `maxThreads`, and else the one with the fewest lanes. It is null if
  // the system will give none. A thread ends when its last user lets go of it.
  static std::shared_ptr<LaneThread> Share(size_t maxThreads);

  LaneThread();
  ~LaneThread();

  // `hasNews` is called on the thread. The number that comes back is for Remove.
  uint64_t Add(Lane& lane, std::function<void()> hasNews);
  // When it returns, the thread will not touch the lane, its reader or its pieces again.
  void Remove(uint64_t id);
  // Has the thread look at its lanes again: the owner has queued a write, or has emptied a reader that was full.
  void Wake();

 private:
  struct Driven {
    Lane* lane;
    std::function<void()> hasNews;
  };

  int wakePipe_[2];
  std::atomic<bool> isWoken_{false};
  // The thread holds the mutex except while it waits.
  std::mutex mutex_;
  std::map<uint64_t, Driven> lanes_;
  uint64_t lastId_ = 0;
  bool isStopping_ = false;
  std::thread thread_;

  void Run();
};

}  // namespace tensorswap

#endif
