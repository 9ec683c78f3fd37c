// SHA-256 of eight blocks at once, one in each element of a 256-bit vector.
// One source serves both kernels. With AVX-512 the compiler makes one instruction of a rotation, or of three-way logic.
#include "cpu.h"
#include "sha256-kernel.h"

#if defined(__x86_64__)
#include <immintrin.h>
#define VECTOR_INLINE __attribute__((target("avx2"), always_inline)) inline

namespace tensorswap {
namespace {

constexpr size_t kVectorWays = 8;
constexpr size_t kPrefetchChunks = 4;
using Words = uint32_t __attribute__((vector_size(4 * kVectorWays)));

VECTOR_INLINE Words Rotate(Words words, int by) { return words >> by | words << (32 - by); }

// A sum that the compiler cannot regroup. Its own grouping lengthens the chain between rounds.
VECTOR_INLINE Words AddInOrder(Words a, Words b) {
  Words sum = a + b;
  asm("" : "+v"(sum));
  return sum;
}

// Four big-endian words from each input, so that each vector holds the same word of all.
VECTOR_INLINE void LoadAcross(const uint8_t* const* inputs, size_t at, Words* words) {
  const __m256i swap = _mm256_broadcastsi128_si256(_mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3));
  __m256i rows[4];
#pragma GCC unroll 4
  for (int row = 0; row < 4; row++) {
    const __m128i low = _mm_loadu_si128(reinterpret_cast<const __m128i*>(inputs[row] + at));
    const __m128i high = _mm_loadu_si128(reinterpret_cast<const __m128i*>(inputs[row + 4] + at));
    rows[row] = _mm256_shuffle_epi8(_mm256_inserti128_si256(_mm256_castsi128_si256(low), high, 1), swap);
  }
  const __m256i early[] = {_mm256_unpacklo_epi32(rows[0], rows[1]), _mm256_unpacklo_epi32(rows[2], rows[3])};
  const __m256i late[] = {_mm256_unpackhi_epi32(rows[0], rows[1]), _mm256_unpackhi_epi32(rows[2], rows[3])};
  words[0] = Words(_mm256_unpacklo_epi64(early[0], early[1]));
  words[1] = Words(_mm256_unpackhi_epi64(early[0], early[1]));
  words[2] = Words(_mm256_unpacklo_epi64(late[0], late[1]));
  words[3] = Words(_mm256_unpackhi_epi64(late[0], late[1]));
}

// Sixteen rounds, after which the state and the schedule have each turned back to where they began.
template <bool Extends>
VECTOR_INLINE void SixteenRounds(Words* state, Words* schedule, const uint32_t* constants) {
#pragma GCC unroll 16
  for (int round = 0; round < 16; round++) {
    if (Extends) {
      const Words far = schedule[(round + 1) % 16], near = schedule[(round + 14) % 16];
      schedule[round] += (Rotate(far, 7) ^ Rotate(far, 18) ^ far >> 3) + schedule[(round + 9) % 16] +
                         (Rotate(near, 17) ^ Rotate(near, 19) ^ near >> 10);
    }
    const int turn = 16 - round;
    const Words a = state[turn % 8], b = state[(turn + 1) % 8], c = state[(turn + 2) % 8];
    const Words e = state[(turn + 4) % 8], f = state[(turn + 5) % 8], g = state[(turn + 6) % 8];
    Words &d = state[(turn + 3) % 8], &h = state[(turn + 7) % 8];
    h = AddInOrder(AddInOrder(h, schedule[round] + constants[round]), g ^ (e & (f ^ g)));
    h = AddInOrder(h, Rotate(e, 6) ^ Rotate(e, 11) ^ Rotate(e, 25));
    d += h;
    h = AddInOrder(AddInOrder(h, (a & b) | (c & (a | b))), Rotate(a, 2) ^ Rotate(a, 13) ^ Rotate(a, 22));
  }
}

VECTOR_INLINE void CompressEight(Hash* const* hashes, size_t chunks) {
  const uint8_t* inputs[kVectorWays];
  Words before[8];
  for (size_t way = 0; way < kVectorWays; way++) {
    const Hash& hash = *hashes[way];
    inputs[way] = hash.next;
    for (int word = 0; word < 8; word++) before[word][way] = hash.state[word];
  }
  for (size_t at = 0; at < chunks * kChunkBytes; at += kChunkBytes) {
    Words state[8], schedule[16];
    for (const uint8_t* input : inputs) __builtin_prefetch(input + at + kPrefetchChunks * kChunkBytes);
#pragma GCC unroll 4
    for (int word = 0; word < 16; word += 4) LoadAcross(inputs, at + 4 * word, schedule + word);
    for (int word = 0; word < 8; word++) state[word] = before[word];
    SixteenRounds<false>(state, schedule, kRoundConstants);
#pragma GCC unroll 1
    for (int round = 16; round < 64; round += 16) SixteenRounds<true>(state, schedule, kRoundConstants + round);
    for (int word = 0; word < 8; word++) before[word] += state[word];
  }
  for (size_t way = 0; way < kVectorWays; way++) {
    for (int word = 0; word < 8; word++) hashes[way]->state[word] = before[word][way];
  }
}

__attribute__((target("avx2"))) void CompressByAvx2(Hash* const* hashes, size_t chunks) {
  CompressEight(hashes, chunks);
}

// Intel's processors have more units for 256-bit vectors than for 512-bit ones, so this pass is shorter than a 16-way one.
__attribute__((target("avx2,avx512vl"))) void CompressByAvx512(Hash* const* hashes, size_t chunks) {
  CompressEight(hashes, chunks);
}

}  // namespace

std::vector<HashKernel> VectorHashKernels() {
  if (HasAvx512()) return {{"avx2", kVectorWays, CompressByAvx2}, {"avx512", kVectorWays, CompressByAvx512}};
  if (HasAvx2AndF16c()) return {{"avx2", kVectorWays, CompressByAvx2}};
  return {};
}

}  // namespace tensorswap

#else

std::vector<tensorswap::HashKernel> tensorswap::VectorHashKernels() { return {}; }

#endif
