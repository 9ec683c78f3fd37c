#include "addon.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace tensorswap {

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
  exports.Set("instructionSets", inUse);
}

}  // namespace tensorswap
