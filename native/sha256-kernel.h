// What the SHA-256 kernels (FIPS 180-4) share. One hash is a chain of dependent instructions, so most run several.
#pragma once

#include <cstring>
#include <utility>

#include "sha256.h"

namespace tensorswap {

constexpr size_t kChunkBytes = 64;

alignas(16) constexpr uint32_t kRoundConstants[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

// One hash in progress. It reads the block's whole chunks in place, then the padded tail.
struct Hash {
  alignas(16) uint32_t state[8] = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                                   0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
  const uint8_t* next = nullptr;
  size_t chunks = 0;
  size_t tailChunks = 0;
  uint8_t* digest = nullptr;
  uint8_t tail[2 * kChunkBytes] = {};

  void Begin(Span<const uint8_t> block, uint8_t* into) {
    *this = {};
    next = block.data;
    chunks = block.length / kChunkBytes;
    digest = into;
    const size_t rest = block.length % kChunkBytes;
    const uint64_t bits = __builtin_bswap64(static_cast<uint64_t>(block.length) * 8);
    tailChunks = rest + 1 + sizeof bits > kChunkBytes ? 2 : 1;
    if (rest > 0) std::memcpy(tail, block.data + block.length - rest, rest);
    tail[rest] = 0x80;
    std::memcpy(tail + tailChunks * kChunkBytes - sizeof bits, &bits, sizeof bits);
  }

  // Notes that `count` chunks are in the state. After the last, it writes the digest and returns true.
  bool Advance(size_t count) {
    next += count * kChunkBytes;
    chunks -= count;
    if (chunks > 0) return false;
    if (tailChunks > 0) {
      next = tail;
      std::swap(chunks, tailChunks);
      return false;
    }
    for (uint32_t& word : state) word = __builtin_bswap32(word);
    std::memcpy(digest, state, kDigestBytes);
    return true;
  }
};

// Each of these lists the kernels of its kind that this processor can run.
std::vector<HashKernel> ArmHashKernels();
std::vector<HashKernel> ScalarHashKernels();
std::vector<HashKernel> ShaNiHashKernels();
std::vector<HashKernel> VectorHashKernels();
std::vector<HashKernel> WideHashKernels();

}  // namespace tensorswap
