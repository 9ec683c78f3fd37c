// The float kernels on vectors of 4 values, which every arm64 CPU has.
#if defined(__aarch64__)

#include <arm_neon.h>

#include <cstdint>
#include <cstring>

#define FLOAT_TARGET

namespace tensorswap {
namespace {

using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));
using Bytes = uint8_t __attribute__((vector_size(16)));

inline Floats LoadF16(const uint8_t* from) { return Floats(vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)))); }

inline void StoreF16(uint8_t* to, Floats values) {
  vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(float32x4_t(values))));
}

inline Words LoadHighHalves(const uint8_t* from) { return Words(vshll_n_u16(vreinterpret_u16_u8(vld1_u8(from)), 16)); }

inline void StoreHighHalves(uint8_t* to, Words words) {
  vst1_u8(to, vreinterpret_u8_u16(vshrn_n_u32(uint32x4_t(words), 16)));
}

inline Ints LoadCodes(const uint8_t* from) {
  uint32_t four;
  std::memcpy(&four, from, sizeof four);
  return Ints(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(four))))));
}

inline void StoreCodes(uint8_t* to, const Ints (&codes)[4]) {
  // A code fits in its lowest byte, so taking the even elements twice narrows it.
  const uint16x8_t low = vuzp1q_u16(uint16x8_t(codes[0]), uint16x8_t(codes[1]));
  const uint16x8_t high = vuzp1q_u16(uint16x8_t(codes[2]), uint16x8_t(codes[3]));
  vst1q_u8(to, vuzp1q_u8(vreinterpretq_u8_u16(low), vreinterpretq_u8_u16(high)));
}

inline Ints RoundToEven(Floats values) { return Ints(vcvtnq_s32_f32(float32x4_t(values))); }
inline bool IsAnySet(Ints mask) { return vmaxvq_u32(uint32x4_t(mask)) != 0; }
inline Ints Higher(Ints a, Ints b) { return Ints(vmaxq_s32(int32x4_t(a), int32x4_t(b))); }
inline int Highest(Ints values) { return vmaxvq_s32(int32x4_t(values)); }

}  // namespace
}  // namespace tensorswap

#include "floats-quantise.h"

const tensorswap::FloatKernels tensorswap::kNeonFloats{"Neon", Sum, Quantise};

#endif
