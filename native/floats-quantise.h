// Rounding a sum to int8 blocks with error feedback, written once for every instruction set, like floats-sum.h.
#pragma once

#include <algorithm>

#include "floats-sum.h"

namespace tensorswap {
namespace {

// Below this, kMaxCode / peak nears overflow. Such a block is sent as zeros, and stays in the residual.
constexpr float kLeastPeak = 0x1p-118f;
// The largest scale whose product with kMaxCode is finite.
constexpr float kMaxScale = 0x820820p98f;
constexpr size_t kBlockVectors = kBlockElements / kLanes;

// Codes a block of finite values, whose largest magnitude has the bits `peakBits`.
FLOAT_INLINE void Encode(const Floats* values, int peakBits, float divisor, uint8_t* target, uint8_t* lost) {
  float peak;
  std::memcpy(&peak, &peakBits, sizeof peak);
  const float scale = peak < kLeastPeak ? 0 : std::min(peak / kMaxCode, kMaxScale);
  const float inverse = peak < kLeastPeak ? 0 : kMaxCode / peak;
  const float sentScale = std::min(scale / divisor, kMaxScale);
  std::memcpy(target, &sentScale, kScaleBytes);
  for (size_t v = 0; v < kBlockVectors; v += 4) {
    Ints codes[4];
    for (size_t part = 0; part < 4; part++) {
      const Floats exact = values[v + part];
      codes[part] = RoundToEven(exact * inverse);
      Write(lost + (v + part) * sizeof(Floats), exact - ToFloats(codes[part]) * scale);
    }
    StoreCodes(target + kScaleBytes + v * kLanes, codes);
  }
}

// Codes NaNs and infinities as zeros, so that they touch neither the scale nor the residual, and then marks them.
FLOAT_TARGET __attribute__((noinline)) void EncodeWithReserved(const Floats* values, float divisor, uint8_t* target,
                                                               uint8_t* lost) {
  Floats finite[kBlockVectors];
  Ints peaks{};
  for (size_t v = 0; v < kBlockVectors; v++) {
    finite[v] = Magnitude(values[v]) < kInfinityBits ? values[v] : Floats{};
    peaks = Higher(peaks, Magnitude(finite[v]));
  }
  Encode(finite, Highest(peaks), divisor, target, lost);
  for (size_t i = 0; i < kBlockElements; i++) {
    const float value = values[i / kLanes][i % kLanes];
    if (std::isfinite(value)) continue;
    target[kScaleBytes + i] = std::isnan(value) ? kNanCode : value > 0 ? kInfinityCode : -kInfinityCode;
  }
}

template <bool IsShort>
FLOAT_INLINE void QuantiseBlock(const Addends& of, float divisor, uint8_t* target, const uint8_t* owed,
                                Divisor owedDivisor, uint8_t* lost) {
  Floats values[kBlockVectors];
  Ints peaks{};
  for (size_t i = 0; i < kBlockElements; i += kTileElements) {
    Tile tile;
    SumTile<IsShort>(tile, of, i);
    PrefetchAhead<4 * kTileElements>(lost + 4 * i);
    if (owed != nullptr) {
      PrefetchAhead<4 * kTileElements>(owed + 4 * i);
      FOR_EACH_VECTOR(v) tile[v] += Divide(Read<Floats>(owed + 4 * (i + v * kLanes)), owedDivisor);
    }
    FOR_EACH_VECTOR(v) {
      values[i / kLanes + v] = tile[v];
      peaks = Higher(peaks, Magnitude(tile[v]));
    }
  }
  const int peakBits = Highest(peaks);
  if (peakBits < kInfinityBits) {
    Encode(values, peakBits, divisor, target, lost);
  } else {
    EncodeWithReserved(values, divisor, target, lost);
  }
}

FLOAT_TARGET void Quantise(const Term* terms, size_t termCount, size_t count, float divisor, uint8_t* target,
                           const uint8_t* owed, float owedDivisor, uint8_t* lost) {
  const Divisor shrinkBy(owedDivisor);
  const size_t blocks = count / kBlockElements;
  for (size_t block = 0; block < blocks; block++) {
    QuantiseBlock<false>({terms, termCount, block, kBlockElements}, divisor, target, owed, shrinkBy, lost);
    target += BytesOf(kInt8, kBlockElements);
    lost += kF32BlockBytes;
    if (owed != nullptr) owed += kF32BlockBytes;
  }
  if (const size_t rest = count % kBlockElements) {
    ShortBlock padded;
    if (owed != nullptr) owed = padded.Fill(owed, kF32, rest);
    uint8_t lastLost[kF32BlockBytes];
    QuantiseBlock<true>({terms, termCount, blocks, rest}, divisor, target, owed, shrinkBy, lastLost);
    // If an int8 term has a NaN scale, even the zeros that pad its last block read as NaN.
    std::memset(target + kScaleBytes + rest, 0, kBlockElements - rest);
    std::memcpy(lost, lastLost, BytesOf(kF32, rest));
  }
}

}  // namespace
}  // namespace tensorswap
