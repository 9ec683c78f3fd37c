// The float kernels on vectors of 8 values.
#if defined(__x86_64__)

#include <immintrin.h>

#include <cstdint>

#define FLOAT_TARGET __attribute__((target("avx2,f16c")))

namespace tensorswap {
namespace {

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));
using Bytes = uint8_t __attribute__((vector_size(32)));

FLOAT_TARGET inline __m128i LoadHalf(const uint8_t* from) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
}

FLOAT_TARGET inline void StoreHalf(uint8_t* to, __m128i half) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), half);
}

FLOAT_TARGET inline Floats LoadF16(const uint8_t* from) { return _mm256_cvtph_ps(LoadHalf(from)); }

FLOAT_TARGET inline void StoreF16(uint8_t* to, Floats values) {
  StoreHalf(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

FLOAT_TARGET inline Words LoadHighHalves(const uint8_t* from) {
  return Words(_mm256_cvtepu16_epi32(LoadHalf(from))) << 16;
}

FLOAT_TARGET inline void StoreHighHalves(uint8_t* to, Words words) {
  const __m256i halves = __m256i(words >> 16);
  StoreHalf(to, _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
}

FLOAT_TARGET inline Ints LoadCodes(const uint8_t* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}

FLOAT_TARGET inline void StoreCodes(uint8_t* to, const Ints (&codes)[4]) {
  // Packing works within each half of a register, which leaves groups of four out of order.
  const __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32(__m256i(codes[0]), __m256i(codes[1])),
                                            _mm256_packs_epi32(__m256i(codes[2]), __m256i(codes[3])));
  const __m256i ordered = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), ordered);
}

FLOAT_TARGET inline Ints RoundToEven(Floats values) { return Ints(_mm256_cvtps_epi32(values)); }
FLOAT_TARGET inline bool IsAnySet(Ints mask) { return _mm256_movemask_epi8(__m256i(mask)) != 0; }
FLOAT_TARGET inline Ints Higher(Ints a, Ints b) { return Ints(_mm256_max_epi32(__m256i(a), __m256i(b))); }

FLOAT_TARGET inline int Highest(Ints values) {
  __m128i four = _mm_max_epi32(_mm256_castsi256_si128(__m256i(values)), _mm256_extracti128_si256(__m256i(values), 1));
  four = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0x4e));
  return _mm_cvtsi128_si32(_mm_max_epi32(four, _mm_shuffle_epi32(four, 0xb1)));
}

}  // namespace
}  // namespace tensorswap

#include "floats-quantise.h"

const tensorswap::FloatKernels tensorswap::kAvx2Floats{"Avx2", Sum, Quantise};

#endif
