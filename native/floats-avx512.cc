// The float kernels on vectors of 16 values.
#if defined(__x86_64__)

// GCC 12 warns of the undefined vectors that its own AVX-512 intrinsics start from.
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif

#include <immintrin.h>

#include <cstdint>

#define FLOAT_TARGET __attribute__((target("avx512f,avx512vl,avx512bw")))

namespace tensorswap {
namespace {

using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));
using Bytes = uint8_t __attribute__((vector_size(64)));

FLOAT_TARGET inline __m256i LoadHalf(const uint8_t* from) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
}

FLOAT_TARGET inline void StoreHalf(uint8_t* to, __m256i half) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), half);
}

FLOAT_TARGET inline Floats LoadF16(const uint8_t* from) { return _mm512_cvtph_ps(LoadHalf(from)); }

FLOAT_TARGET inline void StoreF16(uint8_t* to, Floats values) {
  StoreHalf(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

FLOAT_TARGET inline Words LoadHighHalves(const uint8_t* from) {
  return Words(_mm512_cvtepu16_epi32(LoadHalf(from))) << 16;
}

FLOAT_TARGET inline void StoreHighHalves(uint8_t* to, Words words) {
  StoreHalf(to, _mm512_cvtepi32_epi16(__m512i(words >> 16)));
}

FLOAT_TARGET inline Ints LoadCodes(const uint8_t* from) {
  return Ints(_mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}

FLOAT_TARGET inline void StoreCodes(uint8_t* to, const Ints (&codes)[4]) {
  // Packing works within each quarter of a register, which leaves groups of four out of order.
  const __m512i packed = _mm512_packs_epi16(_mm512_packs_epi32(__m512i(codes[0]), __m512i(codes[1])),
                                            _mm512_packs_epi32(__m512i(codes[2]), __m512i(codes[3])));
  const Ints order{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  _mm512_storeu_si512(to, _mm512_permutexvar_epi32(__m512i(order), packed));
}

FLOAT_TARGET inline Ints RoundToEven(Floats values) { return Ints(_mm512_cvtps_epi32(values)); }
FLOAT_TARGET inline bool IsAnySet(Ints mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)) != 0; }
FLOAT_TARGET inline Ints Higher(Ints a, Ints b) { return Ints(_mm512_max_epi32(__m512i(a), __m512i(b))); }
FLOAT_TARGET inline int Highest(Ints values) { return _mm512_reduce_max_epi32(__m512i(values)); }

}  // namespace
}  // namespace tensorswap

#include "floats-quantise.h"

const tensorswap::FloatKernels tensorswap::kAvx512Floats{"Avx512", Sum, Quantise};

#endif
