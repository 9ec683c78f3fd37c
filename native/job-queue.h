// Threads that carry out the arithmetic and checksums of a round's slices.
// src/collective/jobs/slice-job.ts describes a job.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "floats.h"

namespace tensorswap {

struct SliceJob {
  struct Checksummed {
    const uint8_t* data;
    size_t length;
    // A little-endian u32, with no alignment.
    uint8_t* checksum;
  };

  struct Pass {
    // Its terms follow those of the pass before, in `terms`.
    size_t termCount;
    size_t count;
    float divisor;
    uint8_t* target;
    Format format;
    // These three are for an INT8 target only. `owed` may be null.
    const uint8_t* owed;
    float owedDivisor;
    uint8_t* lost;
  };

  int64_t ticket = 0;
  std::vector<Checksummed> checks;
  std::vector<Term> terms;
  std::vector<Pass> passes;
  std::vector<Checksummed> seals;
};

struct JobOutcome {
  int64_t ticket = 0;
  // The index of the check that failed, or -1, and the checksum that its bytes give.
  int64_t failedCheck = -1;
  uint32_t found = 0;
  std::vector<uint32_t> nonFinite;
};

JobOutcome RunJob(const FloatKernels& kernels, const SliceJob& job);

// One thread owns it and makes every call. Its own threads take the jobs in the order in which they came.
class JobQueue {
 public:
  // `onOutcome` is called on one of its threads when `TakeOutcomes` begins to have something to give.
  JobQueue(const FloatKernels& kernels, size_t threads, std::function<void()> onOutcome);
  ~JobQueue() { Stop(); }

  void Add(SliceJob job);
  // Drops those of these jobs that have not begun, and waits for those that have.
  void Cancel(std::vector<int64_t> tickets);
  std::vector<JobOutcome> TakeOutcomes();
  // Once it returns, no job runs and `onOutcome` is not called, ever again.
  void Stop();

 private:
  void Work();

  const FloatKernels& kernels_;
  const std::function<void()> onOutcome_;
  std::mutex mutex_;
  std::condition_variable added_;
  std::condition_variable finished_;
  std::deque<SliceJob> waiting_;
  std::vector<int64_t> running_;
  std::vector<JobOutcome> outcomes_;
  bool isStopped_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace tensorswap
