// SHA-256 by the SHA-2 instructions of arm64. Each waits for the one before, so several hashes are interleaved.
#include "cpu.h"
#include "sha256-kernel.h"

#if defined(__aarch64__)
#include <arm_neon.h>

// Clang before 16 offers these instructions' intrinsics only to a file that is built to require them throughout.
#define ARM_SHA2(instruction) ".arch_extension sha2\n\t" instruction

namespace tensorswap {
namespace {

// Four more words of the schedule, from the sixteen before them.
inline uint32x4_t ExtendSchedule(uint32x4_t first, uint32x4_t second, uint32x4_t third, uint32x4_t fourth) {
  asm(ARM_SHA2("sha256su0 %0.4s, %1.4s") : "+w"(first) : "w"(second));
  asm(ARM_SHA2("sha256su1 %0.4s, %1.4s, %2.4s") : "+w"(first) : "w"(third), "w"(fourth));
  return first;
}

inline void FourRounds(uint32x4_t& abcd, uint32x4_t& efgh, uint32x4_t sums) {
  // The copy is made here, so that the register that is updated is the original, and no move lies on the chain.
  uint32x4_t before;
  asm(ARM_SHA2("mov %2.16b, %0.16b\n\tsha256h %q0, %q1, %3.4s\n\tsha256h2 %q1, %q2, %3.4s")
      : "+&w"(abcd), "+&w"(efgh), "=&w"(before)
      : "w"(sums));
}

template <int Ways>
void InterleaveOnArm(Hash* const* hashes, size_t chunks) {
  uint32x4_t abcd[Ways], efgh[Ways], before[Ways][2];
  const uint8_t* input[Ways];
  for (int way = 0; way < Ways; way++) {
    before[way][0] = abcd[way] = vld1q_u32(hashes[way]->state);
    before[way][1] = efgh[way] = vld1q_u32(hashes[way]->state + 4);
    input[way] = hashes[way]->next;
  }
  for (size_t at = 0; at < chunks * kChunkBytes; at += kChunkBytes) {
    uint32x4_t schedule[Ways][4];
#pragma GCC unroll 16
    for (int step = 0; step < 16; step++) {
      const uint32x4_t constants = vld1q_u32(kRoundConstants + 4 * step);
#pragma GCC unroll 4
      for (int way = 0; way < Ways; way++) {
        uint32x4_t* words = schedule[way];
        uint32x4_t& current = words[step % 4];
        if (step < 4) current = vreinterpretq_u32_u8(vrev32q_u8(vld1q_u8(input[way] + at + 16 * step)));
        else current = ExtendSchedule(current, words[(step + 1) % 4], words[(step + 2) % 4], words[(step + 3) % 4]);
        FourRounds(abcd[way], efgh[way], vaddq_u32(current, constants));
      }
    }
    for (int way = 0; way < Ways; way++) {
      before[way][0] = abcd[way] = vaddq_u32(abcd[way], before[way][0]);
      before[way][1] = efgh[way] = vaddq_u32(efgh[way], before[way][1]);
    }
  }
  for (int way = 0; way < Ways; way++) {
    vst1q_u32(hashes[way]->state, abcd[way]);
    vst1q_u32(hashes[way]->state + 4, efgh[way]);
  }
}

}  // namespace

std::vector<HashKernel> ArmHashKernels() {
  if (!HasArmSha2()) return {};
  return {{"sha2", 1, InterleaveOnArm<1>}, {"sha2", 2, InterleaveOnArm<2>}, {"sha2", 4, InterleaveOnArm<4>}};
}

}  // namespace tensorswap

#else

std::vector<tensorswap::HashKernel> tensorswap::ArmHashKernels() { return {}; }

#endif
