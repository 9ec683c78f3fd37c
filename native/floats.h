// Arithmetic on f32, f16, bf16 and int8 blocks. It keeps no state, so any thread may call it, and no pointer needs
// alignment. The twins in src/kernels/floats.ts must give the same bits: so there is no fused multiply-add here, and
// the build forbids the compiler to make one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tensorswap {

enum Format { kF32, kF16, kBf16, kInt8 };

// An int8 block is an f32 scale and then this many codes. A short one is filled with zeros.
constexpr size_t kBlockElements = 256;
constexpr size_t kScaleBytes = 4;

constexpr size_t BytesOf(Format format, size_t count) {
  if (format == kInt8) return (count + kBlockElements - 1) / kBlockElements * (kScaleBytes + kBlockElements);
  return count * (format == kF32 ? 4 : 2);
}

// One addend of a sum: `weight` times each value of `data`.
struct Term {
  const uint8_t* data;
  Format format;
  float weight;
};

// The kernels for one instruction set. Each makes one pass over `count` elements, adds the terms in their order, and
// rounds to f32 after every step. An output may be the very bytes of an input of its format, but no other overlap.
struct FloatKernels {
  const char* name;

  // Writes the sum of the terms over `divisor`, with every NaN the same. `to` is not kInt8. Returns whether all that
  // it wrote is finite.
  bool (*sum)(const Term* terms, size_t termCount, size_t count, float divisor, uint8_t* target, Format to);

  // Writes (the sum of the terms + owed / owedDivisor) / divisor as int8, and to `lost` what the rounding lost, before
  // the division. `owed` may be null. It and `lost` hold f32.
  void (*quantise)(const Term* terms, size_t termCount, size_t count, float divisor, uint8_t* target,
                   const uint8_t* owed, float owedDivisor, uint8_t* lost);

  bool convert(const uint8_t* source, Format from, size_t count, float divisor, uint8_t* target, Format to) const {
    const Term term{source, from, 1};
    return sum(&term, 1, count, divisor, target, to);
  }
};

// Each is defined only on its own architecture.
extern const FloatKernels kAvx512Floats, kAvx2Floats, kNeonFloats;

// All that this CPU can run, with the fastest first.
std::vector<const FloatKernels*> RunnableFloatKernels();

// Null if this CPU can run none.
const FloatKernels* BestFloatKernels();

}  // namespace tensorswap
