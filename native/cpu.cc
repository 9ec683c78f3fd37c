#include "addon.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace tensorswap {

bool HasAvx2AndF16c() {
#if defined(__x86_64__)
  unsigned a, b, c, d;
  // The built-in also asks whether the system saves the wide registers.
  return __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
#else
  return false;
#endif
}

bool HasAvx512() {
#if defined(__x86_64__)
  return HasAvx2AndF16c() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl");
#else
  return false;
#endif
}

bool HasPclmul() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("pclmul");
#else
  return false;
#endif
}

bool HasShaExtensions() {
#if defined(__x86_64__)
  unsigned a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_SSE4_1) || !(c & bit_SSSE3)) return false;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_SHA);
#else
  return false;
#endif
}

void RegisterCpu(Napi::Env env, Napi::Object exports) {
  Napi::Array inUse = Napi::Array::New(env);
  if (HasShaExtensions()) inUse.Set(inUse.Length(), "sha-ni");
  else if (HasAvx512()) inUse.Set(inUse.Length(), "avx512");
  if (HasAvx2AndF16c()) {
    inUse.Set(inUse.Length(), "avx2");
    inUse.Set(inUse.Length(), "f16c");
  }
  if (HasPclmul()) inUse.Set(inUse.Length(), "pclmul");
  exports.Set("instructionSets", inUse);
}

}  // namespace tensorswap
