// SHA-256 of many blocks at once. Nothing here knows of Node, and any thread may call it at any time.
#pragma once

#include <cstdint>
#include <vector>

#include "span.h"

namespace tensorswap {

using Blocks = std::vector<Span<const uint8_t>>;

constexpr size_t kDigestBytes = 32;
constexpr size_t kMaxHashWays = 16;

// Writes the blocks' digests back to back, by whichever kernels are cheapest for blocks of this number and length.
void HashBlocks(const Blocks& blocks, uint8_t* digests);

// How many whole blocks a caller should gather for the best rate, from 1 to kMaxHashWays.
size_t HashWays();

struct Hash;

struct HashKernel {
  const char* name;
  size_t ways;
  // One pass, which takes `chunks` chunks into the state of each of `ways` hashes. A hash may be listed several times.
  void (*compress)(Hash* const* hashes, size_t chunks);
  // With every way in use.
  double bytesPerSecond = 0;
};

// Every kernel that this processor can run, narrowest first. They are measured once a process.
const std::vector<HashKernel>& HashKernels();

// As HashBlocks, but by this kernel alone.
void HashBlocksBy(const HashKernel& kernel, const Blocks& blocks, uint8_t* digests);

}  // namespace tensorswap
