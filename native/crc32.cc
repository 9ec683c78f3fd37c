// CRC-32/IEEE by carry-less multiplication. Sixteen bytes are folded onto later ones by multiplying them with a power
// of x, which keeps the remainder; a table finishes the last sixteen.
#include "addon.h"

#if defined(__x86_64__)

#include <immintrin.h>

#include <algorithm>
#include <array>

#define CRC_TARGET __attribute__((target("pclmul")))

namespace tensorswap {
namespace {

// Polynomials are reflected: the top bit is the coefficient of 1.
constexpr uint32_t TimesXToThe(int power, uint32_t polynomial) {
  for (; power > 0; power--) polynomial = (polynomial >> 1) ^ (polynomial & 1 ? 0xedb88320 : 0);
  return polynomial;
}

constexpr auto kTable = [] {
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < 256; byte++) table[byte] = TimesXToThe(8, byte);
  return table;
}();

uint32_t ByTable(uint32_t crc, const uint8_t* data, size_t length) {
  for (size_t i = 0; i < length; i++) crc = (crc >> 8) ^ kTable[(crc ^ data[i]) & 0xff];
  return crc;
}

// Adds `earlier` to the sixteen bytes that are `Distance` bytes later.
template <int Distance>
CRC_TARGET inline __m128i Fold(__m128i earlier, __m128i later) {
  constexpr int64_t low = int64_t{TimesXToThe(8 * Distance + 32, 0x80000000)} << 1;
  constexpr int64_t high = int64_t{TimesXToThe(8 * Distance - 32, 0x80000000)} << 1;
  const __m128i factors = _mm_set_epi64x(high, low);
  return _mm_xor_si128(_mm_xor_si128(_mm_clmulepi64_si128(earlier, factors, 0x00), later),
                       _mm_clmulepi64_si128(earlier, factors, 0x11));
}

// Enough independent folds to hide the multiplier's latency.
constexpr int kWays = 8;
constexpr int kStrideBytes = 16 * kWays;
constexpr int kPrefetchBytes = 2048;

// A copy waits for memory and the checksum for the multiplier, so together they take as long as either.
template <bool Copies>
CRC_TARGET uint32_t Checksum(const uint8_t* data, size_t length, uint32_t before, uint8_t* copy) {
  const auto take = [&](size_t at) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(data + at));
    if constexpr (Copies) _mm_storeu_si128(reinterpret_cast<__m128i*>(copy + at), bytes);
    return bytes;
  };
  uint32_t crc = ~before;
  size_t at = 0;
  if (length >= kStrideBytes) {
    __m128i ways[kWays];
    for (int way = 0; way < kWays; way++) ways[way] = take(16 * way);
    ways[0] = _mm_xor_si128(ways[0], _mm_cvtsi32_si128(crc));
    for (at = kStrideBytes; length - at >= kStrideBytes; at += kStrideBytes) {
      __builtin_prefetch(data + at + kPrefetchBytes);
      __builtin_prefetch(data + at + kPrefetchBytes + 64);
      for (int way = 0; way < kWays; way++) ways[way] = Fold<kStrideBytes>(ways[way], take(at + 16 * way));
    }
    __m128i folded = ways[0];
    for (int way = 1; way < kWays; way++) folded = Fold<16>(folded, ways[way]);
    for (; length - at >= 16; at += 16) folded = Fold<16>(folded, take(at));
    crc = ByTable(0, reinterpret_cast<const uint8_t*>(&folded), 16);
  }
  if constexpr (Copies) std::copy(data + at, data + length, copy + at);
  return ~ByTable(crc, data + at, length - at);
}

// crc32(data, start, end, before)
Napi::Value Crc32(const Napi::CallbackInfo& info) {
  const auto data = BytesArgument(info, 0, "data");
  const int64_t end = CountArgument(info, 2, "end", data.length);
  const int64_t start = CountArgument(info, 1, "start", end);
  const uint32_t before = CountArgument(info, 3, "before", UINT32_MAX);
  return Napi::Number::New(info.Env(), Checksum<false>(data.data + start, end - start, before, nullptr));
}

// copyWithCrc32(data, target, targetAt, before)
Napi::Value CopyWithCrc32(const Napi::CallbackInfo& info) {
  const auto data = BytesArgument(info, 0, "data");
  uint8_t* target = RangeArgument(info, 1, "target", CountArgument(info, 2, "targetAt", kMaxLength), data.length);
  const uint32_t before = CountArgument(info, 3, "before", UINT32_MAX);
  return Napi::Number::New(info.Env(), Checksum<true>(data.data, data.length, before, target));
}

}  // namespace

void RegisterCrc32(Napi::Env env, Napi::Object exports) {
  if (!HasPclmul()) return;
  exports.Set("crc32", Napi::Function::New(env, Crc32));
  exports.Set("copyWithCrc32", Napi::Function::New(env, CopyWithCrc32));
}

}  // namespace tensorswap

#else

void tensorswap::RegisterCrc32(Napi::Env, Napi::Object) {}

#endif
