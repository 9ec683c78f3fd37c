#include "addon.h"

// Nothing here keeps state, so the addon loads in any number of worker threads.
static Napi::Object Init(Napi::Env env, Napi::Object exports) {
  tensorswap::RegisterCpu(env, exports);
  tensorswap::RegisterSha256(env, exports);
  tensorswap::RegisterSystem(env, exports);
  return exports;
}

NODE_API_MODULE(tensorswap, Init)
