#include "cpu.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace tensorswap {

#if defined(__x86_64__)

bool HasAvx2AndF16c() {
  unsigned a, b, c, d;
  // The built-in also asks whether the system saves the wide registers.
  return __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

bool HasAvx512() {
  return HasAvx2AndF16c() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
}

bool HasPclmul() { return __builtin_cpu_supports("pclmul"); }

bool HasVpclmul() {
  unsigned a, b, c, d;
  return HasPclmul() && __builtin_cpu_supports("avx2") && __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
         (c & bit_VPCLMULQDQ);
}

bool HasShaExtensions() {
  unsigned a, b, c, d;
  return __builtin_cpu_supports("sse4.1") && __builtin_cpu_supports("ssse3") &&
         __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_SHA);
}

#else

bool HasAvx2AndF16c() { return false; }
bool HasAvx512() { return false; }
bool HasPclmul() { return false; }
bool HasVpclmul() { return false; }
bool HasShaExtensions() { return false; }

#endif

#if defined(__aarch64__) && defined(__linux__)

bool HasArmCrc32() { return getauxval(AT_HWCAP) & HWCAP_CRC32; }
bool HasArmSha2() { return getauxval(AT_HWCAP) & HWCAP_SHA2; }

#elif defined(__aarch64__) && defined(__APPLE__)

// Every arm64 Mac has both.
bool HasArmCrc32() { return true; }
bool HasArmSha2() { return true; }

#else

bool HasArmCrc32() { return false; }
bool HasArmSha2() { return false; }

#endif

}  // namespace tensorswap
