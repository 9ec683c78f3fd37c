// On x86, bytes are folded onto later ones by a carry-less multiplication with a power of x, which keeps the remainder,
// and a table finishes the last sixteen. Arm has an instruction for this very polynomial.
//
// A copy waits for memory and the checksum for the multiplier, so together they take as long as either.
#include "crc32.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "cpu.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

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

uint32_t ByTable(const uint8_t* data, size_t length, uint32_t before, uint8_t* copy) {
  uint32_t crc = ~before;
  for (size_t i = 0; i < length; i++) crc = (crc >> 8) ^ kTable[(crc ^ data[i]) & 0xff];
  if (copy != nullptr) std::copy_n(data, length, copy);
  return ~crc;
}

uint8_t* Skip(uint8_t* copy, size_t bytes) { return copy == nullptr ? nullptr : copy + bytes; }

#if defined(__x86_64__)

#define NARROW_TARGET __attribute__((target("pclmul")))
#define WIDE_TARGET __attribute__((target("pclmul,vpclmulqdq,avx512f,avx512vl")))

// Enough independent folds to hide the multiplier's latency.
constexpr int kWays = 8;
constexpr int kPrefetchBytes = 2048;

template <int Bits>
constexpr int64_t kFactor = int64_t{TimesXToThe(Bits, 0x80000000)} << 1;

// Adds `earlier` to the bytes that are `Distance` bytes later.
template <int Distance>
NARROW_TARGET inline __m128i Fold(__m128i earlier, __m128i later) {
  const __m128i factors{kFactor<8 * Distance + 32>, kFactor<8 * Distance - 32>};
  return _mm_clmulepi64_si128(earlier, factors, 0x00) ^ later ^ _mm_clmulepi64_si128(earlier, factors, 0x11);
}

template <int Distance>
WIDE_TARGET inline __m512i Fold(__m512i earlier, __m512i later) {
  constexpr int64_t low = kFactor<8 * Distance + 32>, high = kFactor<8 * Distance - 32>;
  const __m512i factors{low, high, low, high, low, high, low, high};
  return _mm512_clmulepi64_epi128(earlier, factors, 0x00) ^ later ^ _mm512_clmulepi64_epi128(earlier, factors, 0x11);
}

inline __m128i TakeNarrow(const uint8_t* data, size_t at, uint8_t* copy) {
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(data + at));
  if (copy != nullptr) _mm_storeu_si128(reinterpret_cast<__m128i*>(copy + at), bytes);
  return bytes;
}

WIDE_TARGET inline __m512i TakeWide(const uint8_t* data, size_t at, uint8_t* copy) {
  __builtin_prefetch(data + at + kPrefetchBytes);
  const __m512i bytes = _mm512_loadu_si512(data + at);
  if (copy != nullptr) _mm512_storeu_si512(copy + at, bytes);
  return bytes;
}

// `folded` stands for the bytes before `at`.
NARROW_TARGET inline uint32_t Finish(__m128i folded, const uint8_t* data, size_t at, size_t length, uint8_t* copy) {
  for (; length - at >= 16; at += 16) folded = Fold<16>(folded, TakeNarrow(data, at, copy));
  const uint32_t before = ByTable(reinterpret_cast<const uint8_t*>(&folded), 16, UINT32_MAX, nullptr);
  return ByTable(data + at, length - at, before, Skip(copy, at));
}

NARROW_TARGET uint32_t ByPclmul(const uint8_t* data, size_t length, uint32_t before, uint8_t* copy) {
  constexpr int kStride = 16 * kWays;
  if (length < kStride) return ByTable(data, length, before, copy);
  __m128i ways[kWays];
  for (int way = 0; way < kWays; way++) ways[way] = TakeNarrow(data, 16 * way, copy);
  ways[0] ^= __m128i{~before};
  size_t at = kStride;
  for (; length - at >= kStride; at += kStride) {
    __builtin_prefetch(data + at + kPrefetchBytes);
    __builtin_prefetch(data + at + kPrefetchBytes + 64);
    for (int way = 0; way < kWays; way++) ways[way] = Fold<kStride>(ways[way], TakeNarrow(data, at + 16 * way, copy));
  }
  for (int way = 1; way < kWays; way++) ways[0] = Fold<16>(ways[0], ways[way]);
  return Finish(ways[0], data, at, length, copy);
}

WIDE_TARGET uint32_t ByVpclmul(const uint8_t* data, size_t length, uint32_t before, uint8_t* copy) {
  constexpr int kStride = 64 * kWays;
  if (length < kStride) return ByPclmul(data, length, before, copy);
  __m512i ways[kWays];
  for (int way = 0; way < kWays; way++) ways[way] = TakeWide(data, 64 * way, copy);
  ways[0] ^= __m512i{~before};
  size_t at = kStride;
  for (; length - at >= kStride; at += kStride) {
    for (int way = 0; way < kWays; way++) ways[way] = Fold<kStride>(ways[way], TakeWide(data, at + 64 * way, copy));
  }
  for (int way = 1; way < kWays; way++) ways[0] = Fold<64>(ways[0], ways[way]);
  __m128i quarters[4];
  _mm512_storeu_si512(quarters, ways[0]);
  for (int quarter = 1; quarter < 4; quarter++) quarters[0] = Fold<16>(quarters[0], quarters[quarter]);
  return Finish(quarters[0], data, at, length, copy);
}

constexpr Crc32Kernel kVpclmul{"Vpclmul", ByVpclmul};
constexpr Crc32Kernel kPclmul{"Pclmul", ByPclmul};

#elif defined(__aarch64__)

// Older versions of Clang hide the intrinsic unless the whole file is built for the extension.
#if defined(__clang__)
#define CRC_TARGET __attribute__((target("crc")))
#define CRC_OF_WORD __builtin_arm_crc32d
#else
#define CRC_TARGET __attribute__((target("+crc")))
#define CRC_OF_WORD __builtin_aarch64_crc32x
#endif

CRC_TARGET uint32_t ByArm(const uint8_t* data, size_t length, uint32_t before, uint8_t* copy) {
  uint32_t crc = ~before;
  size_t at = 0;
  for (; length - at >= 32; at += 32) {
    for (size_t i = at; i < at + 32; i += 8) {
      uint64_t word;
      std::memcpy(&word, data + i, sizeof word);
      if (copy != nullptr) std::memcpy(copy + i, &word, sizeof word);
      crc = CRC_OF_WORD(crc, word);
    }
  }
  return ByTable(data + at, length - at, ~crc, Skip(copy, at));
}

constexpr Crc32Kernel kArm{"Arm", ByArm};

#endif

}  // namespace

std::vector<const Crc32Kernel*> RunnableCrc32Kernels() {
  std::vector<const Crc32Kernel*> runnable;
#if defined(__x86_64__)
  if (HasPclmul() && HasVpclmul() && HasAvx512()) runnable.push_back(&kVpclmul);
  if (HasPclmul()) runnable.push_back(&kPclmul);
#elif defined(__aarch64__)
  if (HasArmCrc32()) runnable.push_back(&kArm);
#endif
  return runnable;
}

uint32_t CopyWithCrc32(const uint8_t* data, size_t length, uint32_t before, uint8_t* target) {
  static const auto best = [] {
    const auto runnable = RunnableCrc32Kernels();
    return runnable.empty() ? ByTable : runnable.front()->run;
  }();
  return best(data, length, before, target);
}

}  // namespace tensorswap
