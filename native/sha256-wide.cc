// SHA-256 of sixteen blocks at once, one in each element of a 512-bit vector.
#include "cpu.h"
#include "sha256-kernel.h"

#if defined(__x86_64__)

// GCC 12 warns of the vectors that its own intrinsics leave undefined on purpose.
#pragma GCC diagnostic push
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#define WIDE_TARGET __attribute__((target("avx512f,avx512bw")))
#define WIDE_INLINE WIDE_TARGET __attribute__((always_inline)) inline

namespace tensorswap {
namespace wide_sha256 {
namespace {

constexpr size_t kWays = 16;
constexpr size_t kPrefetchChunks = 4;
// Staggering adds fifteen chunks' time to a pass, which only a long one wins back.
constexpr size_t kMinStaggeredChunks = 1024;
using Words = uint32_t __attribute__((vector_size(4 * kWays)));

// Truth tables of three inputs.
enum Logic { kParity = 0x96, kChoice = 0xca, kMajority = 0xe8 };

template <Logic Table>
WIDE_INLINE Words Combine(Words a, Words b, Words c) {
  return Words(_mm512_ternarylogic_epi32(__m512i(a), __m512i(b), __m512i(c), Table));
}

WIDE_INLINE Words Rotate(Words words, int by) { return words >> by | words << (32 - by); }

// A sum that the compiler cannot regroup. Its own grouping lengthens the chain between rounds, and costs a quarter.
WIDE_INLINE Words Add(Words a, Words b) {
  Words sum = a + b;
  asm("" : "+v"(sum));
  return sum;
}

// A chunk of each input, transposed so that each vector holds the same big-endian word of all.
WIDE_INLINE void LoadAcross(const uint8_t* const* inputs, size_t at, Words* words) {
  const __m512i swap = _mm512_set4_epi32(0x0c0d0e0f, 0x08090a0b, 0x04050607, 0x00010203);
  // Quarter q of groups[i][g] holds word 4q + i of inputs 4g to 4g + 3.
  __m512i groups[4][4];
#pragma GCC unroll 4
  for (int group = 0; group < 4; group++) {
    __m512i rows[4];
#pragma GCC unroll 4
    for (int row = 0; row < 4; row++) {
      rows[row] = _mm512_shuffle_epi8(_mm512_loadu_si512(inputs[4 * group + row] + at), swap);
    }
    const __m512i early[] = {_mm512_unpacklo_epi32(rows[0], rows[1]), _mm512_unpacklo_epi32(rows[2], rows[3])};
    const __m512i late[] = {_mm512_unpackhi_epi32(rows[0], rows[1]), _mm512_unpackhi_epi32(rows[2], rows[3])};
    groups[0][group] = _mm512_unpacklo_epi64(early[0], early[1]);
    groups[1][group] = _mm512_unpackhi_epi64(early[0], early[1]);
    groups[2][group] = _mm512_unpacklo_epi64(late[0], late[1]);
    groups[3][group] = _mm512_unpackhi_epi64(late[0], late[1]);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; i++) {
    const __m512i* of = groups[i];
    const __m512i early[] = {_mm512_shuffle_i32x4(of[0], of[1], 0x44), _mm512_shuffle_i32x4(of[2], of[3], 0x44)};
    const __m512i late[] = {_mm512_shuffle_i32x4(of[0], of[1], 0xee), _mm512_shuffle_i32x4(of[2], of[3], 0xee)};
    words[i] = Words(_mm512_shuffle_i32x4(early[0], early[1], 0x88));
    words[i + 4] = Words(_mm512_shuffle_i32x4(early[0], early[1], 0xdd));
    words[i + 8] = Words(_mm512_shuffle_i32x4(late[0], late[1], 0x88));
    words[i + 12] = Words(_mm512_shuffle_i32x4(late[0], late[1], 0xdd));
  }
}

// With `IsEager` a round has one more instruction, but a chain of three rather than four. That suits a processor whose
// vector units would otherwise wait, such as Zen 5.
template <bool IsEager>
WIDE_INLINE void Round(Words* state, int turn, Words input) {
  const Words a = state[turn % 8], b = state[(turn + 1) % 8], c = state[(turn + 2) % 8];
  const Words e = state[(turn + 4) % 8], f = state[(turn + 5) % 8], g = state[(turn + 6) % 8];
  Words &d = state[(turn + 3) % 8], &h = state[(turn + 7) % 8];
  Words sum = Add(Add(IsEager ? Add(h, d) : h, input), Combine<kChoice>(e, f, g));
  sum = Add(sum, Combine<kParity>(Rotate(e, 6), Rotate(e, 11), Rotate(e, 25)));
  h = Add(IsEager ? sum - d : sum, Combine<kMajority>(a, b, c));
  h = Add(h, Combine<kParity>(Rotate(a, 2), Rotate(a, 13), Rotate(a, 22)));
  d = IsEager ? sum : d + sum;
}

// After sixteen rounds the state and the schedule have each turned back to where they began. Each call also prefetches
// for four of the inputs, so that the cache is never asked for sixteen lines at once.
template <bool IsEager, bool Extends>
WIDE_INLINE void SixteenRounds(Words* state, Words* schedule, int first, const uint8_t* const* inputs, size_t at) {
#pragma GCC unroll 16
  for (int round = 0; round < 16; round++) {
    Round<IsEager>(state, 16 - round, schedule[round] + kRoundConstants[first + round]);
    if (round % 4 == 0) __builtin_prefetch(inputs[first / 4 + round / 4] + at + kPrefetchChunks * kChunkBytes);
    if (Extends) {
      const Words far = schedule[(round + 1) % 16], near = schedule[(round + 14) % 16];
      schedule[round] += Combine<kParity>(Rotate(far, 7), Rotate(far, 18), far >> 3) + schedule[(round + 9) % 16] +
                         Combine<kParity>(Rotate(near, 17), Rotate(near, 19), near >> 10);
    }
  }
}

// Takes `chunks` chunks of each input into `sums`, but only for the ways whose bits are set in `active`.
template <bool IsEager>
WIDE_INLINE void Absorb(Words* sums, const uint8_t* const* inputs, size_t chunks, __mmask16 active) {
  for (size_t at = 0; at < chunks * kChunkBytes; at += kChunkBytes) {
    Words state[8], schedule[16];
    LoadAcross(inputs, at, schedule);
    for (int word = 0; word < 8; word++) state[word] = sums[word];
#pragma GCC unroll 1
    for (int first = 0; first < 48; first += 16) SixteenRounds<IsEager, true>(state, schedule, first, inputs, at);
    SixteenRounds<IsEager, false>(state, schedule, 48, inputs, at);
    for (int word = 0; word < 8; word++) sums[word] += Words(_mm512_maskz_mov_epi32(active, __m512i(state[word])));
  }
}

// Whole blocks lie a power of two apart, so in step their chunks would all compete for one set of the cache. In a long
// pass each way therefore runs one chunk behind the way before it.
template <bool IsEager>
WIDE_TARGET void Compress(Hash* const* hashes, size_t chunks) {
  Words sums[8] = {};
  for (size_t way = 0; way < kWays; way++) {
    for (int word = 0; word < 8; word++) sums[word][way] = hashes[way]->state[word];
  }
  const size_t lag = chunks >= kMinStaggeredChunks ? 1 : 0;
  const size_t lastStart = lag * (kWays - 1);
  for (size_t step = 0; step < lastStart + chunks;) {
    const uint8_t* inputs[kWays];
    __mmask16 active = 0;
    for (size_t way = 0; way < kWays; way++) {
      const size_t start = way * lag;
      const bool isActive = step >= start && step < start + chunks;
      inputs[way] = hashes[way]->next + (isActive ? (step - start) * kChunkBytes : 0);
      active |= isActive << way;
    }
    const size_t steps = step == lastStart ? chunks - lastStart : 1;
    Absorb<IsEager>(sums, inputs, steps, active);
    step += steps;
  }
  for (size_t way = 0; way < kWays; way++) {
    for (int word = 0; word < 8; word++) hashes[way]->state[word] = sums[word][way];
  }
}

}  // namespace
}  // namespace wide_sha256

std::vector<HashKernel> WideHashKernels() {
  if (!HasAvx512()) return {};
  return {{"avx512", wide_sha256::kWays, wide_sha256::Compress<false>},
          {"avx512-eager", wide_sha256::kWays, wide_sha256::Compress<true>}};
}

}  // namespace tensorswap

#pragma GCC diagnostic pop

#else

std::vector<tensorswap::HashKernel> tensorswap::WideHashKernels() { return {}; }

#endif
