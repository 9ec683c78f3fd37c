#include "job-queue.h"

#include <algorithm>
#include <cstring>
#include <system_error>
#include <utility>

#include "crc32.h"

namespace tensorswap {

JobOutcome RunJob(const FloatKernels& kernels, const SliceJob& job) {
  JobOutcome outcome;
  outcome.ticket = job.ticket;
  for (size_t index = 0; index < job.checks.size(); index++) {
    const auto& [data, length, checksum] = job.checks[index];
    outcome.found = Crc32(data, length, 0);
    if (std::memcmp(checksum, &outcome.found, sizeof outcome.found) == 0) continue;
    outcome.failedCheck = static_cast<int64_t>(index);
    return outcome;
  }
  const Term* terms = job.terms.data();
  for (size_t index = 0; index < job.passes.size(); index++) {
    const auto& [termCount, count, divisor, target, format, owed, owedDivisor, lost] = job.passes[index];
    if (format == kInt8) {
      kernels.quantise(terms, termCount, count, divisor, target, owed, owedDivisor, lost);
    } else if (!kernels.sum(terms, termCount, count, divisor, target, format)) {
      outcome.nonFinite.push_back(static_cast<uint32_t>(index));
    }
    terms += termCount;
  }
  for (const auto& [data, length, checksum] : job.seals) {
    const uint32_t found = Crc32(data, length, 0);
    std::memcpy(checksum, &found, sizeof found);
  }
  return outcome;
}

JobQueue::JobQueue(const FloatKernels& kernels, size_t threads, std::function<void()> onOutcome)
    : kernels_(kernels), onOutcome_(std::move(onOutcome)) {
  try {
    while (threads_.size() < threads) threads_.emplace_back([this] { Work(); });
  } catch (const std::system_error&) {
    // A container may limit its threads, and fewer than were asked for do the same work.
    if (threads_.empty()) throw;
  }
}

void JobQueue::Add(SliceJob job) {
  {
    const std::lock_guard lock(mutex_);
    waiting_.push_back(std::move(job));
  }
  added_.notify_one();
}

void JobQueue::Cancel(std::vector<int64_t> tickets) {
  std::sort(tickets.begin(), tickets.end());
  const auto isCancelled = [&](int64_t ticket) { return std::binary_search(tickets.begin(), tickets.end(), ticket); };
  const auto isCancelledJob = [&](const SliceJob& job) { return isCancelled(job.ticket); };
  std::unique_lock lock(mutex_);
  waiting_.erase(std::remove_if(waiting_.begin(), waiting_.end(), isCancelledJob), waiting_.end());
  finished_.wait(lock, [&] { return std::none_of(running_.begin(), running_.end(), isCancelled); });
}

std::vector<JobOutcome> JobQueue::TakeOutcomes() {
  const std::lock_guard lock(mutex_);
  return std::exchange(outcomes_, {});
}

void JobQueue::Stop() {
  {
    const std::lock_guard lock(mutex_);
    isStopped_ = true;
  }
  added_.notify_all();
  for (auto& thread : threads_) thread.join();
  threads_.clear();
}

void JobQueue::Work() {
  std::unique_lock lock(mutex_);
  for (;;) {
    added_.wait(lock, [this] { return isStopped_ || !waiting_.empty(); });
    if (isStopped_) return;
    const SliceJob job = std::move(waiting_.front());
    waiting_.pop_front();
    running_.push_back(job.ticket);
    lock.unlock();
    JobOutcome outcome = RunJob(kernels_, job);
    lock.lock();
    running_.erase(std::find(running_.begin(), running_.end(), job.ticket));
    outcomes_.push_back(std::move(outcome));
    finished_.notify_one();
    // The owner takes all outcomes at once, so only the first needs to wake it.
    if (outcomes_.size() > 1) continue;
    lock.unlock();
    onOutcome_();
    lock.lock();
  }
}

}  // namespace tensorswap
