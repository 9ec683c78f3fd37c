#include "addon.h"

// Threads share only the loans, under a mutex, and OpenSSL's context, so the addon loads in any number of worker threads.
static Napi::Object Init(Napi::Env env, Napi::Object exports) {
  tensorswap::RegisterCodec(env, exports);
  tensorswap::RegisterCpu(env, exports);
  tensorswap::RegisterCrc32(env, exports);
  tensorswap::RegisterFileTurns(env, exports);
  tensorswap::RegisterFloats(env, exports);
  tensorswap::RegisterJobs(env, exports);
  tensorswap::RegisterLoans(env, exports);
  tensorswap::RegisterMapping(env, exports);
  tensorswap::RegisterObjectCrc(env, exports);
  tensorswap::RegisterSha256(env, exports);
  tensorswap::RegisterSystem(env, exports);
  tensorswap::RegisterLane(env, exports);
  return exports;
}

NODE_API_MODULE(tensorswap, Init)
