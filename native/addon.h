#pragma once

#include <napi.h>

#include <cmath>
#include <cstdint>
#include <string>

#include "cpu.h"
#include "span.h"

namespace tensorswap {

void RegisterCodec(Napi::Env env, Napi::Object exports);
void RegisterCpu(Napi::Env env, Napi::Object exports);
void RegisterCrc32(Napi::Env env, Napi::Object exports);
void RegisterFileTurns(Napi::Env env, Napi::Object exports);
void RegisterFloats(Napi::Env env, Napi::Object exports);
void RegisterJobs(Napi::Env env, Napi::Object exports);
void RegisterLoans(Napi::Env env, Napi::Object exports);
void RegisterMapping(Napi::Env env, Napi::Object exports);
void RegisterObjectCrc(Napi::Env env, Napi::Object exports);
void RegisterSha256(Napi::Env env, Napi::Object exports);
void RegisterSystem(Napi::Env env, Napi::Object exports);
void RegisterLane(Napi::Env env, Napi::Object exports);

// The largest integer that JavaScript counts exactly.
constexpr int64_t kMaxLength = (int64_t{1} << 53) - 1;

// Reads through napi_get_typedarray_info, which also accepts views of a SharedArrayBuffer.
template <typename T>
Span<T> ArrayArgument(const Napi::CallbackInfo& info, size_t index, const char* name, napi_typedarray_type expected,
                      const char* expectedName) {
  napi_typedarray_type type;
  size_t length = 0;
  void* data = nullptr;
  if (!info[index].IsTypedArray() ||
      napi_get_typedarray_info(info.Env(), info[index], &type, &length, &data, nullptr, nullptr) != napi_ok ||
      type != expected) {
    throw Napi::TypeError::New(info.Env(), std::string(name) + " must be a " + expectedName);
  }
  return {static_cast<T*>(data), length};
}

inline Span<uint8_t> BytesArgument(const Napi::CallbackInfo& info, size_t index, const char* name) {
  return ArrayArgument<uint8_t>(info, index, name, napi_uint8_array, "Uint8Array");
}

inline Span<uint32_t> WordsArgument(const Napi::CallbackInfo& info, size_t index, const char* name) {
  return ArrayArgument<uint32_t>(info, index, name, napi_uint32_array, "Uint32Array");
}

// Where `length` bytes start at `at` in an array, which must hold them.
inline uint8_t* RangeArgument(const Napi::CallbackInfo& info, size_t index, const char* name, size_t at,
                              size_t length) {
  const auto bytes = BytesArgument(info, index, name);
  if (at > bytes.length || length > bytes.length - at) {
    throw Napi::RangeError::New(info.Env(), std::string(name) + " needs " + std::to_string(length) + " bytes from " +
                                                std::to_string(at) + ", but has " + std::to_string(bytes.length));
  }
  return bytes.data + at;
}

inline int64_t CountArgument(const Napi::CallbackInfo& info, size_t index, const char* name, int64_t most) {
  const double value = info[index].IsNumber() ? info[index].As<Napi::Number>().DoubleValue() : -1;
  if (!(value >= 0 && value <= static_cast<double>(most)) || std::floor(value) != value) {
    throw Napi::RangeError::New(info.Env(), std::string(name) + " must be an integer from 0 to " +
                                                std::to_string(most) + ", not " + info[index].ToString().Utf8Value());
  }
  return static_cast<int64_t>(value);
}

}  // namespace tensorswap
