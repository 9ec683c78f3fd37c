#include "lane-thread.h"

#ifdef TENSORSWAP_HAS_OPENSSL
#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>

namespace tensorswap {

std::shared_ptr<LaneThread> LaneThread::Share(size_t maxThreads) {
  // Neither is ever destroyed, since workers may still run while the process exits.
  static auto& mutex = *new std::mutex;
  static auto& threads = *new std::vector<std::weak_ptr<LaneThread>>;
  const std::lock_guard lock(mutex);
  threads.erase(std::remove_if(threads.begin(), threads.end(), [](auto& one) { return one.expired(); }), threads.end());
  const auto least =
      std::min_element(threads.begin(), threads.end(), [](auto& a, auto& b) { return a.use_count() < b.use_count(); });
  const auto shared = least == threads.end() ? nullptr : least->lock();
  if (shared != nullptr && threads.size() >= maxThreads) return shared;
  try {
    const auto started = std::make_shared<LaneThread>();
    threads.push_back(started);
    return started;
  } catch (const std::system_error&) {
    return shared;
  }
}

LaneThread::LaneThread() {
  if (pipe(wakePipe_) != 0) throw std::system_error(errno, std::generic_category());
  for (const int end : wakePipe_) {
    fcntl(end, F_SETFD, FD_CLOEXEC);
    fcntl(end, F_SETFL, O_NONBLOCK);
  }
  try {
    thread_ = std::thread(&LaneThread::Run, this);
  } catch (const std::system_error&) {
    for (const int end : wakePipe_) close(end);
    throw;
  }
}

LaneThread::~LaneThread() {
  {
    const std::lock_guard lock(mutex_);
    isStopping_ = true;
  }
  Wake();
  thread_.join();
  for (const int end : wakePipe_) close(end);
}

uint64_t LaneThread::Add(Lane& lane, std::function<void()> hasNews) {
  const std::lock_guard lock(mutex_);
  lanes_[++lastId_] = {&lane, std::move(hasNews)};
  Wake();
  return lastId_;
}

void LaneThread::Remove(uint64_t id) {
  const std::lock_guard lock(mutex_);
  lanes_.erase(id);
  // A socket stays open for as long as a thread waits on it.
  Wake();
}

void LaneThread::Wake() {
  const char byte = 0;
  // The pipe never holds more than this byte, so the write cannot fail for lack of room.
  if (!isWoken_.exchange(true)) [[maybe_unused]] const ssize_t count = write(wakePipe_[1], &byte, 1);
}

void LaneThread::Run() {
  std::vector<pollfd> waits;
  std::vector<uint64_t> ids;
  for (std::unique_lock lock(mutex_); !isStopping_;) {
    waits.clear();
    ids.clear();
    bool isDue = false;
    for (const auto& [id, driven] : lanes_) {
      Lane& lane = *driven.lane;
      const short events = (lane.WantsToRead() ? POLLIN : 0) | (lane.WantsToWrite() ? POLLOUT : 0);
      // A socket that has hung up is reported whatever is asked of it, unless it is left out.
      waits.push_back({events == 0 ? -1 : lane.fd(), events, 0});
      ids.push_back(id);
      isDue |= lane.IsDue();
    }
    waits.push_back({wakePipe_[0], POLLIN, 0});
    lock.unlock();
    poll(waits.data(), waits.size(), isDue ? 0 : -1);
    char byte;
    if (waits.back().revents != 0 && read(wakePipe_[0], &byte, 1) == 1) isWoken_.exchange(false);
    lock.lock();
    for (size_t index = 0; index < ids.size(); index++) {
      const auto found = lanes_.find(ids[index]);
      if (found == lanes_.end()) continue;
      Lane& lane = *found->second.lane;
      if (lane.IsDue() || (waits[index].revents & ~POLLOUT) != 0) lane.Turn();
      else lane.Send();
      if (lane.HasNews()) found->second.hasNews();
    }
  }
}

}  // namespace tensorswap

#endif
