#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "addon.h"
#include "codec.h"

namespace tensorswap {
namespace {

// The codec reads its input more than once, and trusts it not to change in between.
void CheckApart(Napi::Env env, Span<uint8_t> coded, Span<uint8_t> other) {
  const auto [a, b] = std::pair(reinterpret_cast<uintptr_t>(coded.data), reinterpret_cast<uintptr_t>(other.data));
  if (std::max(a, b) < std::min(a + coded.length, b + other.length)) {
    throw Napi::RangeError::New(env, "coded must not overlap another argument");
  }
}

// encodeFloats(plain, format, coded): the coded length, or 0.
Napi::Value EncodeFloats(const Napi::CallbackInfo& info) {
  const auto plain = BytesArgument(info, 0, "plain");
  const int64_t format = CountArgument(info, 1, "format", 4);
  const auto coded = BytesArgument(info, 2, "coded");
  if (format == 0) throw Napi::RangeError::New(info.Env(), "format must be from 1 to 4, not 0");
  const auto floats = static_cast<codec::Floats>(format);
  CheckApart(info.Env(), coded, plain);
  return Napi::Number::New(info.Env(), codec::EncodeFloats(plain.data, plain.length, floats, coded.data, coded.length));
}

// decodeFloats(coded, plain): whether it was well formed.
Napi::Value DecodeFloats(const Napi::CallbackInfo& info) {
  const auto coded = BytesArgument(info, 0, "coded");
  const auto plain = BytesArgument(info, 1, "plain");
  CheckApart(info.Env(), coded, plain);
  return Napi::Boolean::New(info.Env(), codec::DecodeFloats(coded.data, coded.length, plain.data, plain.length));
}

// encodeDelta(plain, base, width, coded): the coded length, or 0.
Napi::Value EncodeDelta(const Napi::CallbackInfo& info) {
  const auto plain = BytesArgument(info, 0, "plain");
  const auto base = BytesArgument(info, 1, "base");
  const int64_t width = CountArgument(info, 2, "width", 4);
  const auto coded = BytesArgument(info, 3, "coded");
  if (base.length != plain.length) throw Napi::RangeError::New(info.Env(), "base must be as long as plain");
  CheckApart(info.Env(), coded, plain);
  CheckApart(info.Env(), coded, base);
  return Napi::Number::New(info.Env(), codec::EncodeDelta(plain.data, base.data, plain.length, width, coded.data, coded.length));
}

// applyDelta(coded, base): whether it was well formed.
Napi::Value ApplyDelta(const Napi::CallbackInfo& info) {
  const auto coded = BytesArgument(info, 0, "coded");
  const auto base = BytesArgument(info, 1, "base");
  CheckApart(info.Env(), coded, base);
  return Napi::Boolean::New(info.Env(), codec::ApplyDelta(coded.data, coded.length, base.data, base.length));
}

// discardPages(bytes): frees the pages of the cache of coded blocks. It is only advice, so a refusal is no error.
void DiscardPages(const Napi::CallbackInfo& info) {
  const auto bytes = BytesArgument(info, 0, "bytes");
  const uintptr_t page = sysconf(_SC_PAGESIZE), start = reinterpret_cast<uintptr_t>(bytes.data);
  const uintptr_t first = (start + page - 1) / page * page, end = (start + bytes.length) / page * page;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
}

}  // namespace

void RegisterCodec(Napi::Env env, Napi::Object exports) {
  exports.Set("encodeFloats", Napi::Function::New(env, EncodeFloats));
  exports.Set("decodeFloats", Napi::Function::New(env, DecodeFloats));
  exports.Set("encodeDelta", Napi::Function::New(env, EncodeDelta));
  exports.Set("applyDelta", Napi::Function::New(env, ApplyDelta));
  exports.Set("discardPages", Napi::Function::New(env, DiscardPages));
}

}  // namespace tensorswap
