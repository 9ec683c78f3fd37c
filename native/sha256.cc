// Chooses among the SHA-256 kernels by measuring them, since a processor's features do not tell which is fastest.
#include <algorithm>
#include <chrono>

#include "sha256-kernel.h"

namespace tensorswap {
namespace {

// A trial lasts a few microseconds, so few are interrupted, and only a kernel's best one counts.
constexpr int kHashTrials = 8;
constexpr size_t kTrialChunks = 16;
// Gathering more blocks costs memory and pushes them out of the cache, so it must raise the rate by this factor.
constexpr double kMinGatherGain = 1.25;
// With more blocks left than this, the kernel with the best rate is the right one.
constexpr size_t kPlannedBlocks = 2 * kMaxHashWays;

void MeasureRates(std::vector<HashKernel>& kernels) {
  // Every kernel takes the same time on any bytes.
  alignas(64) const uint8_t input[kTrialChunks * kChunkBytes] = {};
  Hash slots[kMaxHashWays];
  Hash* hashes[kMaxHashWays];
  for (size_t way = 0; way < kMaxHashWays; way++) (hashes[way] = &slots[way])->next = input;
  // The kernels take turns, so that a slow spell falls on all alike.
  for (int trial = 0; trial < kHashTrials; trial++) {
    for (HashKernel& kernel : kernels) {
      const auto start = std::chrono::steady_clock::now();
      kernel.compress(hashes, kTrialChunks);
      const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
      kernel.bytesPerSecond = std::max(kernel.bytesPerSecond, kernel.ways * sizeof input / std::max(took.count(), 1e-9));
    }
  }
}

struct HashPlan {
  HashPlan() {
    for (const auto list : {ScalarHashKernels, ArmHashKernels, ShaNiHashKernels, VectorHashKernels, WideHashKernels}) {
      for (const HashKernel& kernel : list()) kernels.push_back(kernel);
    }
    std::stable_sort(kernels.begin(), kernels.end(), [](auto& a, auto& b) { return a.ways < b.ways; });
    MeasureRates(kernels);
    ChooseWays();
    ChoosePasses();
  }

  void ChooseWays() {
    double rate = 0;
    for (const HashKernel& kernel : kernels) {
      if (kernel.bytesPerSecond <= rate * (kernel.ways > ways ? kMinGatherGain : 1)) continue;
      rate = kernel.bytesPerSecond;
      ways = kernel.ways;
    }
  }

  // A pass costs the same however few of its ways are in use. The cheapest passes for some blocks are therefore one
  // pass, and then the cheapest for the blocks that it leaves.
  void ChoosePasses() {
    double costs[kPlannedBlocks + 1] = {};
    for (size_t count = 1; count <= kPlannedBlocks; count++) {
      for (const HashKernel& kernel : kernels) {
        const double cost = kernel.ways / kernel.bytesPerSecond + costs[count - std::min(count, kernel.ways)];
        // The same passes in another order differ only by rounding. The widest goes first, while there are blocks for it.
        if (firstPass[count] != nullptr && cost > costs[count] * 1.000001) continue;
        costs[count] = cost;
        firstPass[count] = &kernel;
      }
    }
  }

  std::vector<HashKernel> kernels;
  size_t ways = 1;
  // By the number of unfinished blocks.
  const HashKernel* firstPass[kPlannedBlocks + 1] = {};
};

// It is never destroyed, because a thread may still be hashing while the process exits.
const HashPlan& MeasuredPlan() {
  static const HashPlan* plan = new HashPlan;
  return *plan;
}

// Gives out the long blocks first, since one that began late would be left to finish alone.
class LongBlocksFirst {
 public:
  explicit LongBlocksFirst(const Blocks& blocks) : blocks_(blocks) {
    for (const auto& block : blocks) longest_ = std::max(longest_, block.length);
  }

  // The next block's index. It may be called once for each block.
  size_t Next() {
    while (long_ < blocks_.size() && !IsLong(long_)) long_++;
    if (long_ < blocks_.size()) return long_++;
    while (IsLong(short_)) short_++;
    return short_++;
  }

 private:
  bool IsLong(size_t block) const { return blocks_[block].length > longest_ / 2; }

  const Blocks& blocks_;
  size_t longest_ = 0, long_ = 0, short_ = 0;
};

// A pass runs until one of its hashes ends. The next block then takes that place, so that blocks of unequal length keep
// every way busy, and the kernel is chosen again, so that the last few blocks move to a narrower one.
template <typename Choose>
void HashSideBySide(const Blocks& blocks, uint8_t* digests, Choose kernelFor) {
  Hash slots[kMaxHashWays];
  Hash* running[kMaxHashWays];
  for (size_t way = 0; way < kMaxHashWays; way++) running[way] = &slots[way];
  LongBlocksFirst order(blocks);
  for (size_t waiting = blocks.size(), count = 0; waiting + count > 0;) {
    const HashKernel& kernel = kernelFor(waiting + count);
    for (; count < kernel.ways && waiting > 0; waiting--) {
      const size_t block = order.Next();
      running[count++]->Begin(blocks[block], digests + block * kDigestBytes);
    }
    Hash* pass[kMaxHashWays];
    size_t chunks = SIZE_MAX;
    for (size_t way = 0; way < kernel.ways; way++) {
      // A way with no block of its own repeats the first block's work.
      pass[way] = running[way < count ? way : 0];
      chunks = std::min(chunks, pass[way]->chunks);
    }
    if (chunks > 0) kernel.compress(pass, chunks);
    for (size_t way = std::min(count, kernel.ways); way-- > 0;) {
      if (running[way]->Advance(chunks)) std::swap(running[way], running[--count]);
    }
  }
}

}  // namespace

void HashBlocks(const Blocks& blocks, uint8_t* digests) {
  const HashPlan& plan = MeasuredPlan();
  HashSideBySide(blocks, digests, [&](size_t left) -> auto& { return *plan.firstPass[std::min(left, kPlannedBlocks)]; });
}

void HashBlocksBy(const HashKernel& kernel, const Blocks& blocks, uint8_t* digests) {
  HashSideBySide(blocks, digests, [&](size_t) -> auto& { return kernel; });
}

size_t HashWays() { return MeasuredPlan().ways; }

const std::vector<HashKernel>& HashKernels() { return MeasuredPlan().kernels; }

}  // namespace tensorswap
