// Converting and adding f32, f16, bf16 and int8 blocks. src/kernels/formats.ts describes the calls.
#include "addon.h"

#if defined(__x86_64__)

#include "floats.h"

namespace tensorswap {
namespace {

// The bits of the least f32 magnitude that is infinite once it is rounded to each format.
constexpr int kOverflowBits[] = {0x7f800000, 0x477ff000, 0x7f7f8000};

template <Format To>
FLOAT_TARGET inline void Store(uint8_t* block, size_t i, __m256 values) {
  if constexpr (To == kF32) {
    StoreF32(block, i, values);
  } else if constexpr (To == kF16) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(block + 2 * i), _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  } else {
    const __m256i bits = _mm256_castps_si256(values);
    const __m256i isOdd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    const __m256i bias = _mm256_add_epi32(isOdd, _mm256_set1_epi32(0x7fff));
    const __m256i halves = _mm256_srli_epi32(_mm256_add_epi32(bits, bias), 16);
    const __m128i packed = _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(block + 2 * i), packed);
  }
}

template <Format From, Format To>
FLOAT_TARGET bool ConvertBlocks(const uint8_t* source, size_t blocks, float divisor, uint8_t* target) {
  __m256i peak = _mm256_setzero_si256();
  for (; blocks > 0; blocks--, source += BytesOf(From, kBlockElements), target += BytesOf(To, kBlockElements)) {
    for (size_t i = 0; i < kBlockElements; i += 8) {
      __m256 values = Load<From>(source, i);
      if (divisor != 1) values = _mm256_div_ps(values, _mm256_set1_ps(divisor));
      peak = _mm256_max_epi32(peak, _mm256_castps_si256(Magnitude(values)));
      Store<To>(target, i, _mm256_blendv_ps(values, Nan(), IsNan(values)));
    }
  }
  return _mm256_movemask_epi8(_mm256_cmpgt_epi32(peak, _mm256_set1_epi32(kOverflowBits[To] - 1))) == 0;
}

constexpr decltype(&ConvertBlocks<kF32, kF32>) kConverters[4][3] = {
    {ConvertBlocks<kF32, kF32>, ConvertBlocks<kF32, kF16>, ConvertBlocks<kF32, kBf16>},
    {ConvertBlocks<kF16, kF32>, ConvertBlocks<kF16, kF16>, ConvertBlocks<kF16, kBf16>},
    {ConvertBlocks<kBf16, kF32>, ConvertBlocks<kBf16, kF16>, ConvertBlocks<kBf16, kBf16>},
    {ConvertBlocks<kInt8, kF32>, ConvertBlocks<kInt8, kF16>, ConvertBlocks<kInt8, kBf16>},
};

Napi::Value Convert(const Napi::CallbackInfo& info) {
  const Source source(info);
  const float divisor = FloatArgument(info, 4, "divisor");
  const size_t targetAt = CountArgument(info, 6, "targetAt", kMaxLength);
  const Format to = FormatArgument(info, 7, "targetFormat", kBf16);
  uint8_t* target = RangeArgument(info, 5, "target", targetAt, BytesOf(to, source.count));

  const auto run = kConverters[source.format][to];
  const size_t rest = source.count % kBlockElements;
  const size_t whole = source.count - rest;
  bool isAllFinite = run(source.data, whole / kBlockElements, divisor, target);
  if (rest > 0) {
    const ShortBlock last(source.data + BytesOf(source.format, whole), source.format, rest);
    uint8_t converted[BytesOf(kF32, kBlockElements)];
    isAllFinite &= run(last.bytes, 1, divisor, converted);
    std::memcpy(target + BytesOf(to, whole), converted, BytesOf(to, rest));
  }
  return Napi::Boolean::New(info.Env(), isAllFinite);
}

template <Format From>
FLOAT_TARGET void AccumulateBlocks(const uint8_t* source, size_t blocks, float weight, uint8_t* sum, bool isFirst) {
  for (; blocks > 0; blocks--, source += BytesOf(From, kBlockElements), sum += BytesOf(kF32, kBlockElements)) {
    for (size_t i = 0; i < kBlockElements; i += 8) {
      const __m256 terms = _mm256_mul_ps(Load<From>(source, i), _mm256_set1_ps(weight));
      StoreF32(sum, i, isFirst ? terms : _mm256_add_ps(Load<kF32>(sum, i), terms));
    }
  }
}

constexpr decltype(&AccumulateBlocks<kF32>) kAccumulators[] = {AccumulateBlocks<kF32>, AccumulateBlocks<kF16>,
                                                               AccumulateBlocks<kBf16>, AccumulateBlocks<kInt8>};

void Accumulate(const Napi::CallbackInfo& info) {
  const Source source(info);
  const float weight = FloatArgument(info, 4, "weight");
  const bool isFirst = info[6].ToBoolean();
  uint8_t* sum = RangeArgument(info, 5, "sum", 0, BytesOf(kF32, source.count));

  const auto run = kAccumulators[source.format];
  const size_t rest = source.count % kBlockElements;
  const size_t whole = source.count - rest;
  run(source.data, whole / kBlockElements, weight, sum, isFirst);
  if (rest > 0) {
    const ShortBlock last(source.data + BytesOf(source.format, whole), source.format, rest);
    ShortBlock lastSum(sum + BytesOf(kF32, whole), kF32, rest);
    run(last.bytes, 1, weight, lastSum.bytes, isFirst);
    std::memcpy(sum + BytesOf(kF32, whole), lastSum.bytes, BytesOf(kF32, rest));
  }
}

}  // namespace

void RegisterFloats(Napi::Env env, Napi::Object exports) {
  if (!HasAvx2AndF16c()) return;
  exports.Set("convert", Napi::Function::New(env, Convert));
  exports.Set("accumulate", Napi::Function::New(env, Accumulate));
}

}  // namespace tensorswap

#else

void tensorswap::RegisterFloats(Napi::Env, Napi::Object) {}

#endif
