// What this processor can run. Each answer is false on another architecture. In a virtual machine a question can take
// many microseconds, so ask once and keep the answer.
#pragma once

namespace tensorswap {

bool HasAvx2AndF16c();
// The F, VL, BW and DQ parts, which every server processor with AVX-512 has.
bool HasAvx512();
bool HasPclmul();
// Carry-less multiplication of 256-bit vectors, and of 512-bit ones if HasAvx512() too.
bool HasVpclmul();
bool HasShaExtensions();

// NEON needs no question, since every arm64 processor has it.
bool HasArmCrc32();
bool HasArmSha2();

}  // namespace tensorswap
