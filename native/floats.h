// What the float kernels share. Their twins are in src/kernels/floats.ts, and must give the same bits: so there is no
// fused multiply-add here, and the build forbids the compiler to make one.
#pragma once

#include <immintrin.h>

#include <cstring>

#include "addon.h"

#define FLOAT_TARGET __attribute__((target("avx2,f16c")))

namespace tensorswap {

enum Format { kF32, kF16, kBf16, kInt8 };

constexpr size_t kBlockElements = 256;
constexpr size_t kScaleBytes = 4;
constexpr int kMaxCode = 126;
constexpr int kInfinityCode = 127;
constexpr int kNanCode = -128;

constexpr size_t BytesOf(Format format, size_t count) {
  if (format == kInt8) return (count + kBlockElements - 1) / kBlockElements * (kScaleBytes + kBlockElements);
  return count * (format == kF32 ? 4 : 2);
}

inline Format FormatArgument(const Napi::CallbackInfo& info, size_t index, const char* name, Format last) {
  return static_cast<Format>(CountArgument(info, index, name, last));
}

inline float FloatArgument(const Napi::CallbackInfo& info, size_t index, const char* name) {
  double value;
  if (napi_get_value_double(info.Env(), info[index], &value) != napi_ok) {
    throw Napi::TypeError::New(info.Env(), std::string(name) + " must be a number");
  }
  return static_cast<float>(value);
}

// The first four arguments of every float kernel: source, sourceAt, sourceFormat, count.
struct Source {
  explicit Source(const Napi::CallbackInfo& info)
      : format(FormatArgument(info, 2, "sourceFormat", kInt8)),
        count(CountArgument(info, 3, "count", kMaxLength)),
        data(RangeArgument(info, 0, "source", CountArgument(info, 1, "sourceAt", kMaxLength),
                           BytesOf(format, count))) {}

  const Format format;
  const size_t count;
  const uint8_t* const data;
};

// Kernels work on whole blocks, so a short last block goes through one of these, filled up with zeros.
struct ShortBlock {
  ShortBlock(const uint8_t* from, Format format, size_t count) {
    std::memcpy(bytes, from, format == kInt8 ? kScaleBytes + count : BytesOf(format, count));
  }

  uint8_t bytes[BytesOf(kF32, kBlockElements)] = {};
};

FLOAT_TARGET inline __m256 Splat(uint32_t bits) { return _mm256_castsi256_ps(_mm256_set1_epi32(bits)); }
FLOAT_TARGET inline __m256 Magnitude(__m256 values) { return _mm256_and_ps(values, Splat(0x7fffffff)); }
FLOAT_TARGET inline __m256 Infinity() { return Splat(0x7f800000); }
FLOAT_TARGET inline __m256 Nan() { return Splat(0x7fc00000); }
FLOAT_TARGET inline __m256 IsNan(__m256 values) { return _mm256_cmp_ps(values, values, _CMP_UNORD_Q); }

// Elements i to i + 7 of a block.
template <Format From>
FLOAT_TARGET inline __m256 Load(const uint8_t* block, size_t i) {
  if constexpr (From == kF32) {
    return _mm256_loadu_ps(reinterpret_cast<const float*>(block + 4 * i));
  } else if constexpr (From == kInt8) {
    float scale;
    std::memcpy(&scale, block, kScaleBytes);
    const __m128i codes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(block + kScaleBytes + i));
    const __m256 steps = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(codes));
    const __m256 isReserved = _mm256_cmp_ps(Magnitude(steps), _mm256_set1_ps(kMaxCode), _CMP_GT_OQ);
    if (__builtin_expect(_mm256_movemask_ps(isReserved) == 0, 1)) return _mm256_mul_ps(steps, _mm256_set1_ps(scale));
    const __m256 values = _mm256_mul_ps(steps, _mm256_blendv_ps(_mm256_set1_ps(scale), Infinity(), isReserved));
    return _mm256_blendv_ps(values, Nan(), _mm256_cmp_ps(steps, _mm256_set1_ps(kNanCode), _CMP_EQ_OQ));
  } else {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(block + 2 * i));
    if constexpr (From == kF16) return _mm256_cvtph_ps(halves);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
  }
}

FLOAT_TARGET inline void StoreF32(uint8_t* block, size_t i, __m256 values) {
  _mm256_storeu_ps(reinterpret_cast<float*>(block + 4 * i), values);
}

}  // namespace tensorswap
