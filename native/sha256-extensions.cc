// SHA-256 by the SHA extensions. One hash leaves their unit idle about half the time, so several are interleaved.
#include "cpu.h"
#include "sha256-kernel.h"

#if defined(__x86_64__)
#include <immintrin.h>
#define SHA_TARGET __attribute__((target("sha,sse4.1,ssse3")))

namespace tensorswap {
namespace {

SHA_TARGET inline __m128i SwapWordBytes(__m128i words) {
  return _mm_shuffle_epi8(words, _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3));
}

template <int Ways>
SHA_TARGET void Interleave(Hash* const* hashes, size_t chunks) {
  __m128i abef[Ways], cdgh[Ways], before[Ways][2];
  const __m128i* input[Ways];
  for (int way = 0; way < Ways; way++) {
    const uint32_t* state = hashes[way]->state;
    before[way][0] = abef[way] = _mm_set_epi32(state[0], state[1], state[4], state[5]);
    before[way][1] = cdgh[way] = _mm_set_epi32(state[2], state[3], state[6], state[7]);
    input[way] = reinterpret_cast<const __m128i*>(hashes[way]->next);
  }
  for (; chunks > 0; chunks--) {
    __m128i schedule[Ways][4];
#pragma GCC unroll 16
    for (int step = 0; step < 16; step++) {
      const __m128i constants = _mm_load_si128(reinterpret_cast<const __m128i*>(kRoundConstants) + step);
#pragma GCC unroll 4
      for (int way = 0; way < Ways; way++) {
        __m128i* words = schedule[way];
        __m128i& current = words[step % 4];
        if (step < 4) {
          current = SwapWordBytes(_mm_loadu_si128(input[way]++));
        } else {
          const __m128i last = words[(step + 3) % 4];
          const __m128i sevenBack = _mm_alignr_epi8(last, words[(step + 2) % 4], 4);
          const __m128i partial = _mm_sha256msg1_epu32(current, words[(step + 1) % 4]);
          current = _mm_sha256msg2_epu32(_mm_add_epi32(partial, sevenBack), last);
        }
        const __m128i sums = _mm_add_epi32(current, constants);
        cdgh[way] = _mm_sha256rnds2_epu32(cdgh[way], abef[way], sums);
        abef[way] = _mm_sha256rnds2_epu32(abef[way], cdgh[way], _mm_shuffle_epi32(sums, 0x0e));
      }
    }
    for (int way = 0; way < Ways; way++) {
      before[way][0] = abef[way] = _mm_add_epi32(abef[way], before[way][0]);
      before[way][1] = cdgh[way] = _mm_add_epi32(cdgh[way], before[way][1]);
    }
  }
  for (int way = 0; way < Ways; way++) {
    auto* state = reinterpret_cast<__m128i*>(hashes[way]->state);
    _mm_store_si128(state, _mm_shuffle_epi32(_mm_unpackhi_epi64(cdgh[way], abef[way]), 0x1b));
    _mm_store_si128(state + 1, _mm_shuffle_epi32(_mm_unpacklo_epi64(cdgh[way], abef[way]), 0x1b));
  }
}

}  // namespace

std::vector<HashKernel> ShaNiHashKernels() {
  if (!HasShaExtensions()) return {};
  return {{"sha-ni", 1, Interleave<1>}, {"sha-ni", 2, Interleave<2>},
          {"sha-ni", 3, Interleave<3>}, {"sha-ni", 4, Interleave<4>}};
}

}  // namespace tensorswap

#else

std::vector<tensorswap::HashKernel> tensorswap::ShaNiHashKernels() { return {}; }

#endif
