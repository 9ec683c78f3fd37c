#pragma once

#include "addon.h"

namespace tensorswap {

// V8 counts a view of foreign memory as something that a collection might free, and runs a full one for every large
// view. This takes bytes off that count, or puts them back. After Node 22 it is left alone: V8 then aborts if the count
// goes below zero, as it would when a thread ends with a view in hand, and no hook runs early enough to prevent that.
inline void Uncount(Napi::Env env, int64_t bytes) {
  if (Napi::VersionManagement::GetNodeVersion(env)->major > 22) return;
  Napi::MemoryManagement::AdjustExternalMemory(env, -bytes);
}

}  // namespace tensorswap
