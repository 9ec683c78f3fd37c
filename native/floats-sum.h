// The sum of terms, written once for every instruction set. The file that includes this first defines FLOAT_TARGET,
// the vector types Floats, Ints, Words and Bytes, and the few operations that C++ has no operator for.
#pragma once

#include <cmath>
#include <cstring>

#include "floats.h"

// A tile stays in registers only if everything that touches it is inlined and unrolled.
#define FLOAT_INLINE FLOAT_TARGET inline __attribute__((always_inline))
#define FOR_EACH_VECTOR(v) _Pragma("GCC unroll 8") for (size_t v = 0; v < kTileVectors; v++)

namespace tensorswap {
namespace {

constexpr size_t kLanes = sizeof(Floats) / sizeof(float);
constexpr size_t kTileVectors = 8;
constexpr size_t kTileElements = kTileVectors * kLanes;
constexpr size_t kF32BlockBytes = BytesOf(kF32, kBlockElements);
using Tile = Floats[kTileVectors];

constexpr int kMaxCode = 126;
constexpr int kInfinityCode = 127;
constexpr int kNanCode = -128;
constexpr int kInfinityBits = 0x7f800000;
constexpr int kNanBits = 0x7fc00000;
// The bits of the least f32 magnitude that is infinite once it is rounded to each format.
constexpr int kOverflowBits[] = {kInfinityBits, 0x477ff000, 0x7f7f8000};

template <typename T>
FLOAT_INLINE T Read(const uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

FLOAT_INLINE void Write(uint8_t* to, Floats values) { std::memcpy(to, &values, sizeof values); }
FLOAT_INLINE Floats ToFloats(Ints values) { return __builtin_convertvector(values, Floats); }
FLOAT_INLINE Floats WithBits(int bits) { return Floats(Ints{} + bits); }

// Magnitudes are compared as bits, so that a NaN is the largest of all.
FLOAT_INLINE Ints Magnitude(Floats values) { return Ints(values) & 0x7fffffff; }

// The CPU's own prefetcher falls behind when several arrays are read at once, and stops at the end of each page.
template <size_t Length>
FLOAT_INLINE void PrefetchAhead(const uint8_t* now) {
  constexpr size_t kAheadBytes = 2048;
  for (size_t at = 0; at < Length; at += 64) __builtin_prefetch(now + kAheadBytes + at);
}

// Division is slow, and by a power of two it gives the same bits as multiplying by the inverse.
struct Divisor {
  explicit Divisor(float value) : value(value), inverse(1 / value) {
    int exponent;
    isPowerOfTwo = std::isnormal(inverse) && std::frexp(value, &exponent) == 0.5f;
  }

  float value;
  float inverse;
  bool isPowerOfTwo;
};

FLOAT_INLINE Floats Divide(Floats values, Divisor by) {
  if (by.value == 1) return values;
  return by.isPowerOfTwo ? values * by.inverse : values / by.value;
}

// Kernels work on whole blocks, so a short last block is read from one of these, filled up with zeros.
struct ShortBlock {
  const uint8_t* Fill(const uint8_t* from, Format format, size_t count) {
    std::memset(bytes, 0, sizeof bytes);
    std::memcpy(bytes, from, format == kInt8 ? kScaleBytes + count : BytesOf(format, count));
    return bytes;
  }

  uint8_t bytes[kF32BlockBytes];
};

FLOAT_INLINE bool HasReservedCode(const uint8_t* codes) {
  // The reserved codes are the bytes 127, 128 and 129.
  Ints found{};
  for (size_t i = 0; i < kTileElements; i += sizeof(Bytes)) found |= Ints(Read<Bytes>(codes + i) - kInfinityCode < 3);
  return IsAnySet(found);
}

// The vector at element `i` of a block. Only int8 has a scale.
template <Format From, bool HasReserved>
FLOAT_INLINE Floats Load(const uint8_t* block, size_t i, float scale) {
  if constexpr (From == kF32) return Read<Floats>(block + 4 * i);
  if constexpr (From == kF16) return LoadF16(block + 2 * i);
  if constexpr (From == kBf16) return Floats(LoadHighHalves(block + 2 * i));
  const Ints codes = LoadCodes(block + kScaleBytes + i);
  Floats values = ToFloats(codes) * scale;
  if constexpr (HasReserved) {
    values = codes == kInfinityCode ? WithBits(kInfinityBits) : values;
    values = codes == -kInfinityCode ? -WithBits(kInfinityBits) : values;
    values = codes == kNanCode ? WithBits(kNanBits) : values;
  }
  return values;
}

template <Format From, bool HasReserved = false>
FLOAT_INLINE void Add(Tile& tile, const uint8_t* block, size_t i, float weight, float scale = 0) {
  if constexpr (From != kInt8) PrefetchAhead<BytesOf(From, kTileElements)>(block + BytesOf(From, i));
  if (weight == 1) {
    FOR_EACH_VECTOR(v) tile[v] += Load<From, HasReserved>(block, i + v * kLanes, scale);
  } else {
    FOR_EACH_VECTOR(v) tile[v] += Load<From, HasReserved>(block, i + v * kLanes, scale) * weight;
  }
}

// Which block of which terms. Only the last block has a `length` below kBlockElements.
struct Addends {
  const Term* terms;
  size_t termCount;
  size_t block;
  size_t length;
};

// Sums the tile at element `i` of a block.
template <bool IsShort>
FLOAT_INLINE void SumTile(Tile& tile, const Addends& of, size_t i) {
  // Adding to -0 changes no value, but adding to +0 would lose the sign of a zero.
  const Floats zero = of.termCount == 0 ? Floats{} : -Floats{};
  FOR_EACH_VECTOR(v) tile[v] = zero;
  for (const Term* term = of.terms; term != of.terms + of.termCount; term++) {
    const uint8_t* block = term->data + of.block * BytesOf(term->format, kBlockElements);
    [[maybe_unused]] ShortBlock padded;
    if constexpr (IsShort) block = padded.Fill(block, term->format, of.length);
    if (term->format == kF32) {
      Add<kF32>(tile, block, i, term->weight);
    } else if (term->format == kBf16) {
      Add<kBf16>(tile, block, i, term->weight);
    } else if (term->format == kF16) {
      Add<kF16>(tile, block, i, term->weight);
    } else if (__builtin_expect(HasReservedCode(block + kScaleBytes + i), 0)) {
      Add<kInt8, true>(tile, block, i, term->weight, Read<float>(block));
    } else {
      Add<kInt8>(tile, block, i, term->weight, Read<float>(block));
    }
  }
}

template <Format To>
FLOAT_INLINE void Store(uint8_t* block, size_t i, Floats values) {
  if constexpr (To == kF32) {
    Write(block + 4 * i, values);
  } else if constexpr (To == kF16) {
    StoreF16(block + 2 * i, values);
  } else {
    const Words bits = Words(values);
    StoreHighHalves(block + 2 * i, bits + 0x7fff + (bits >> 16 & 1));
  }
}

template <Format To, bool IsShort>
FLOAT_INLINE void SumBlock(const Addends& of, Divisor divisor, uint8_t* target, Ints& peaks) {
  for (size_t i = 0; i < (IsShort ? of.length : kBlockElements); i += kTileElements) {
    Tile tile;
    SumTile<IsShort>(tile, of, i);
    PrefetchAhead<BytesOf(To, kTileElements)>(target + BytesOf(To, i));
    FOR_EACH_VECTOR(v) tile[v] = Divide(tile[v], divisor);
    FOR_EACH_VECTOR(v) {
      const Ints magnitude = Magnitude(tile[v]);
      peaks = Higher(peaks, magnitude);
      Store<To>(target, i + v * kLanes, magnitude > kInfinityBits ? WithBits(kNanBits) : tile[v]);
    }
  }
}

template <Format To>
FLOAT_TARGET bool SumTo(const Term* terms, size_t termCount, size_t count, Divisor divisor, uint8_t* target) {
  const size_t blocks = count / kBlockElements;
  Ints peaks{};
  for (size_t block = 0; block < blocks; block++, target += BytesOf(To, kBlockElements)) {
    SumBlock<To, false>({terms, termCount, block, kBlockElements}, divisor, target, peaks);
  }
  if (const size_t rest = count % kBlockElements) {
    uint8_t last[kF32BlockBytes];
    SumBlock<To, true>({terms, termCount, blocks, rest}, divisor, last, peaks);
    std::memcpy(target, last, BytesOf(To, rest));
  }
  return Highest(peaks) < kOverflowBits[To];
}

bool Sum(const Term* terms, size_t termCount, size_t count, float divisor, uint8_t* target, Format to) {
  const auto run = to == kF32 ? SumTo<kF32> : to == kF16 ? SumTo<kF16> : SumTo<kBf16>;
  return run(terms, termCount, count, Divisor(divisor), target);
}

}  // namespace
}  // namespace tensorswap
