#include "addon.h"

namespace tensorswap {

void RegisterCpu(Napi::Env env, Napi::Object exports) {
  Napi::Array found = Napi::Array::New(env);
  const auto add = [&](bool has, const char* name) {
    if (has) found.Set(found.Length(), name);
  };
  add(HasShaExtensions(), "sha-ni");
  add(HasAvx512(), "avx512");
  add(HasAvx2AndF16c(), "avx2");
  add(HasAvx2AndF16c(), "f16c");
  add(HasPclmul(), "pclmul");
  add(HasArmSha2(), "sha2");
  add(HasArmCrc32(), "crc32");
#if defined(__aarch64__)
  add(true, "neon");
#endif
  exports.Set("instructionSets", found);
}

}  // namespace tensorswap
