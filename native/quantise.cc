// Rounding to int8 blocks with error feedback, in one pass over memory. src/kernels/formats.ts describes the call.
#include "addon.h"

#if defined(__x86_64__)

#include <algorithm>

#include "floats.h"

namespace tensorswap {
namespace {

// Below this, kMaxCode / peak nears overflow. Such a block is sent as zeros, and stays in the residual.
constexpr float kLeastPeak = 0x1p-118f;
// The largest scale whose product with kMaxCode is finite.
constexpr float kMaxScale = 0x820820p98f;
constexpr size_t kF32BlockBytes = BytesOf(kF32, kBlockElements);

// The largest magnitude, compared as bits, so that a NaN is the largest of all.
FLOAT_TARGET inline __m256i Higher(__m256i peaks, __m256 values) {
  return _mm256_max_epi32(peaks, _mm256_castps_si256(Magnitude(values)));
}

FLOAT_TARGET inline float Highest(__m256i peaks) {
  __m128i four = _mm_max_epi32(_mm256_castsi256_si128(peaks), _mm256_extracti128_si256(peaks, 1));
  four = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0x4e));
  return _mm_cvtss_f32(_mm_castsi128_ps(_mm_max_epi32(four, _mm_shuffle_epi32(four, 0xb1))));
}

// Codes a block of finite values.
FLOAT_TARGET inline void Encode(const float* values, float peak, float divisor, uint8_t* target, uint8_t* lost) {
  const float scale = peak < kLeastPeak ? 0 : std::min(peak / kMaxCode, kMaxScale);
  const __m256 inverse = _mm256_set1_ps(peak < kLeastPeak ? 0 : kMaxCode / peak);
  const float sentScale = std::min(scale / divisor, kMaxScale);
  std::memcpy(target, &sentScale, kScaleBytes);
  for (size_t i = 0; i < kBlockElements; i += 32) {
    __m256i codes[4];
    for (size_t part = 0; part < 4; part++) {
      const __m256 eight = _mm256_load_ps(values + i + 8 * part);
      codes[part] = _mm256_cvtps_epi32(_mm256_mul_ps(eight, inverse));
      const __m256 rounded = _mm256_mul_ps(_mm256_cvtepi32_ps(codes[part]), _mm256_set1_ps(scale));
      StoreF32(lost, i + 8 * part, _mm256_sub_ps(eight, rounded));
    }
    // Packing works within each half of a register, which leaves groups of four out of order.
    const __m256i packed =
        _mm256_packs_epi16(_mm256_packs_epi32(codes[0], codes[1]), _mm256_packs_epi32(codes[2], codes[3]));
    const __m256i ordered = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(target + kScaleBytes + i), ordered);
  }
}

// Codes NaNs and infinities as zeros, so that they touch neither the scale nor the residual, and then marks them.
FLOAT_TARGET void EncodeWithReserved(const float* values, float divisor, uint8_t* target, uint8_t* lost) {
  alignas(32) float finite[kBlockElements];
  __m256i peaks = _mm256_setzero_si256();
  for (size_t i = 0; i < kBlockElements; i += 8) {
    const __m256 eight = _mm256_load_ps(values + i);
    const __m256 kept = _mm256_and_ps(eight, _mm256_cmp_ps(Magnitude(eight), Infinity(), _CMP_LT_OQ));
    _mm256_store_ps(finite + i, kept);
    peaks = Higher(peaks, kept);
  }
  Encode(finite, Highest(peaks), divisor, target, lost);
  for (size_t i = 0; i < kBlockElements; i++) {
    if (std::isfinite(values[i])) continue;
    target[kScaleBytes + i] = std::isnan(values[i]) ? kNanCode : values[i] > 0 ? kInfinityCode : -kInfinityCode;
  }
}

template <Format From>
FLOAT_TARGET void QuantiseBlocks(const uint8_t* source, size_t blocks, float weight, float divisor, uint8_t* target,
                                 const uint8_t* owed, uint8_t* lost) {
  for (size_t block = 0; block < blocks; block++) {
    alignas(32) float values[kBlockElements];
    __m256i peaks = _mm256_setzero_si256();
    for (size_t i = 0; i < kBlockElements; i += 8) {
      __m256 eight = _mm256_mul_ps(Load<From>(source, i), _mm256_set1_ps(weight));
      if (owed != nullptr) eight = _mm256_add_ps(eight, Load<kF32>(owed + block * kF32BlockBytes, i));
      _mm256_store_ps(values + i, eight);
      peaks = Higher(peaks, eight);
    }
    const float peak = Highest(peaks);
    if (std::isfinite(peak)) {
      Encode(values, peak, divisor, target, lost);
    } else {
      EncodeWithReserved(values, divisor, target, lost);
    }
    source += BytesOf(From, kBlockElements);
    target += BytesOf(kInt8, kBlockElements);
    lost += kF32BlockBytes;
  }
}

constexpr decltype(&QuantiseBlocks<kF32>) kQuantisers[] = {QuantiseBlocks<kF32>, QuantiseBlocks<kF16>,
                                                           QuantiseBlocks<kBf16>, QuantiseBlocks<kInt8>};

void Quantise(const Napi::CallbackInfo& info) {
  const Source source(info);
  const float weight = FloatArgument(info, 4, "weight");
  const float divisor = FloatArgument(info, 5, "divisor");
  const size_t targetAt = CountArgument(info, 7, "targetAt", kMaxLength);
  const size_t residualAt = CountArgument(info, 10, "residualAt", kMaxLength);
  const size_t residualBytes = BytesOf(kF32, source.count);
  uint8_t* target = RangeArgument(info, 6, "target", targetAt, BytesOf(kInt8, source.count));
  const uint8_t* owed = info[8].IsUndefined() ? nullptr : RangeArgument(info, 8, "residual", residualAt, residualBytes);
  uint8_t* lost = RangeArgument(info, 9, "nextResidual", residualAt, residualBytes);

  const auto run = kQuantisers[source.format];
  const size_t rest = source.count % kBlockElements;
  const size_t whole = source.count - rest;
  run(source.data, whole / kBlockElements, weight, divisor, target, owed, lost);
  if (rest > 0) {
    const ShortBlock last(source.data + BytesOf(source.format, whole), source.format, rest);
    uint8_t lastLost[kF32BlockBytes];
    run(last.bytes, 1, weight, divisor, target + BytesOf(kInt8, whole),
        owed == nullptr ? nullptr : ShortBlock(owed + BytesOf(kF32, whole), kF32, rest).bytes, lastLost);
    // If an INT8 source has a NaN scale, even the zeros that pad its last block read as NaN.
    std::memset(target + BytesOf(kInt8, whole) + kScaleBytes + rest, 0, kBlockElements - rest);
    std::memcpy(lost + BytesOf(kF32, whole), lastLost, BytesOf(kF32, rest));
  }
}

}  // namespace

void RegisterQuantise(Napi::Env env, Napi::Object exports) {
  if (HasAvx2AndF16c()) exports.Set("quantise", Napi::Function::New(env, Quantise));
}

}  // namespace tensorswap

#else

void tensorswap::RegisterQuantise(Napi::Env, Napi::Object) {}

#endif
