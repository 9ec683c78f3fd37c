// Drives a JobQueue as a group's thread does, for ThreadSanitizer. Usage: job-queue SEED RUNS SECONDS
// Each run is a round that finishes, is cancelled or is stopped. Its memory is then overwritten and freed at once, so
// a job that still runs is a race. A round that finishes must have the bits that one thread gives.
#include "../../../native/job-queue.h"

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>

using namespace tensorswap;

namespace {

void Require(bool isTrue, const char* what) {
  if (isTrue) return;
  std::fprintf(stderr, "%s\n", what);
  std::abort();
}

// The memory of one slice: an input, a residual before and after, a sealed chunk, and an output.
struct Slice {
  Slice(std::mt19937& random, Format format) : count(1 + random() % 20'000), format(format), input(count), owed(count) {
    for (float& value : input) value = static_cast<float>(random() % 2001) - 1000;
    lost.resize(4 * count);
    output.resize(4 * count);
    chunk.resize(4 + BytesOf(format, count));
  }

  SliceJob Job(int64_t ticket) {
    const auto* values = reinterpret_cast<const uint8_t*>(input.data());
    const auto* residual = reinterpret_cast<const uint8_t*>(owed.data());
    uint8_t* wire = chunk.data() + 4;
    SliceJob job;
    job.ticket = ticket;
    job.terms = {{values, kF32, 0.5f}, {values, kF32, 3}, {wire, format, 1}};
    job.passes = {{2, count, 3.5f, wire, format, residual, 1, lost.data()},
                  {1, count, 1, output.data(), kF32, nullptr, 1, nullptr}};
    job.seals = {{wire, chunk.size() - 4, chunk.data()}};
    return job;
  }

  size_t count;
  Format format;
  std::vector<float> input, owed;
  std::vector<uint8_t> lost, chunk, output;
};

// The owner's side of `onOutcome`.
struct Alarm {
  void Ring() {
    const std::lock_guard lock(mutex);
    isRinging = true;
    rung.notify_one();
  }

  void Wait() {
    std::unique_lock lock(mutex);
    const auto deadline = std::chrono::system_clock::now() + std::chrono::seconds(60);
    Require(rung.wait_until(lock, deadline, [this] { return isRinging; }), "an outcome woke nobody");
    isRinging = false;
  }

  std::mutex mutex;
  std::condition_variable rung;
  bool isRinging = false;
};

}  // namespace

int main(int, char** arguments) {
  std::mt19937 random(std::atol(arguments[1]));
  const long runs = std::atol(arguments[2]);
  const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(std::atol(arguments[3]));
  const FloatKernels& kernels = *BestFloatKernels();
  Alarm alarm;
  std::unique_ptr<JobQueue> queue;
  int64_t lastTicket = 0;
  long tried = 0, finished = 0;
  for (; tried < runs && (tried < 3 || std::chrono::steady_clock::now() < end); tried++) {
    if (!queue) queue = std::make_unique<JobQueue>(kernels, 1 + random() % 4, [&] { alarm.Ring(); });
    std::vector<Slice> slices;
    for (size_t left = 2 + random() % 10; left > 0; left--) slices.emplace_back(random, Format(random() % 4));
    std::vector<Slice> twins = slices;
    std::vector<int64_t> tickets;
    for (Slice& slice : slices) queue->Add(slice.Job(tickets.emplace_back(++lastTicket)));

    const bool finishes = tried % 3 == 0;
    for (size_t ended = 0; ended < (finishes ? slices.size() : 1);) {
      alarm.Wait();
      for (const JobOutcome& outcome : queue->TakeOutcomes()) ended += outcome.ticket >= tickets.front();
    }
    if (tried % 3 == 1) queue->Cancel(tickets);
    if (tried % 3 == 2) queue.reset();
    for (size_t at = 0; at < slices.size(); at++) {
      Slice &slice = slices[at], &twin = twins[at];
      if (finishes) {
        RunJob(kernels, twin.Job(0));
        Require(slice.chunk == twin.chunk && slice.output == twin.output && slice.lost == twin.lost, "the bits differ");
      }
      slice = twin;
    }
    finished += finishes;
  }
  queue.reset();
  std::printf("{\"tried\": %ld, \"accepted\": %ld}\n", tried, finished);
}
