// Exports crc32By… and copyWithCrc32By… for each kernel that this CPU can run.
#include "addon.h"
#include "crc32.h"

namespace tensorswap {
namespace {

const Crc32Kernel& KernelOf(const Napi::CallbackInfo& info) { return *static_cast<const Crc32Kernel*>(info.Data()); }

// crc32(data, start, end, before)
Napi::Value Checksum(const Napi::CallbackInfo& info) {
  const auto data = BytesArgument(info, 0, "data");
  const int64_t end = CountArgument(info, 2, "end", data.length);
  const int64_t start = CountArgument(info, 1, "start", end);
  const uint32_t before = CountArgument(info, 3, "before", UINT32_MAX);
  return Napi::Number::New(info.Env(), KernelOf(info).run(data.data + start, end - start, before, nullptr));
}

// copyWithCrc32(data, target, targetAt, before)
Napi::Value Copy(const Napi::CallbackInfo& info) {
  const auto data = BytesArgument(info, 0, "data");
  uint8_t* target = RangeArgument(info, 1, "target", CountArgument(info, 2, "targetAt", kMaxLength), data.length);
  const uint32_t before = CountArgument(info, 3, "before", UINT32_MAX);
  return Napi::Number::New(info.Env(), KernelOf(info).run(data.data, data.length, before, target));
}

}  // namespace

void RegisterCrc32(Napi::Env env, Napi::Object exports) {
  for (const Crc32Kernel* kernel : RunnableCrc32Kernels()) {
    void* data = const_cast<Crc32Kernel*>(kernel);
    exports.Set(std::string("crc32By") + kernel->name, Napi::Function::New(env, Checksum, "crc32", data));
    exports.Set(std::string("copyWithCrc32By") + kernel->name, Napi::Function::New(env, Copy, "copyWithCrc32", data));
  }
}

}  // namespace tensorswap
