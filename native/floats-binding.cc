// Exports sumBy… and quantiseBy… for each instruction set that this CPU has. src/kernels/addon.ts describes the calls.
#include "addon.h"
#include "floats.h"

namespace tensorswap {
namespace {

const FloatKernels& KernelsOf(const Napi::CallbackInfo& info) { return *static_cast<const FloatKernels*>(info.Data()); }

float FloatArgument(const Napi::CallbackInfo& info, size_t index, const char* name) {
  double value;
  if (napi_get_value_double(info.Env(), info[index], &value) != napi_ok) {
    throw Napi::TypeError::New(info.Env(), std::string(name) + " must be a number");
  }
  return static_cast<float>(value);
}

// An array, and in the next argument the offset of `length` bytes in it.
uint8_t* PlaceArguments(const Napi::CallbackInfo& info, size_t index, const char* name, size_t length) {
  return RangeArgument(info, index, name, CountArgument(info, index + 1, "an offset", kMaxLength), length);
}

// The arguments from `index` on, four for each term.
std::vector<Term> TermArguments(const Napi::CallbackInfo& info, size_t index, size_t count) {
  std::vector<Term> terms;
  for (; index < info.Length(); index += 4) {
    const auto format = static_cast<Format>(CountArgument(info, index + 2, "sourceFormat", kInt8));
    const uint8_t* data = PlaceArguments(info, index, "source", BytesOf(format, count));
    terms.push_back({data, format, FloatArgument(info, index + 3, "weight")});
  }
  return terms;
}

// sum(count, divisor, target, targetAt, targetFormat, ...terms)
Napi::Value Sum(const Napi::CallbackInfo& info) {
  const size_t count = CountArgument(info, 0, "count", kMaxLength);
  const float divisor = FloatArgument(info, 1, "divisor");
  const auto to = static_cast<Format>(CountArgument(info, 4, "targetFormat", kBf16));
  const auto terms = TermArguments(info, 5, count);
  uint8_t* target = PlaceArguments(info, 2, "target", BytesOf(to, count));
  return Napi::Boolean::New(info.Env(), KernelsOf(info).sum(terms.data(), terms.size(), count, divisor, target, to));
}

// quantise(count, divisor, target, targetAt, residual, residualDivisor, nextResidual, residualAt, ...terms)
void Quantise(const Napi::CallbackInfo& info) {
  const size_t count = CountArgument(info, 0, "count", kMaxLength);
  const float divisor = FloatArgument(info, 1, "divisor");
  const float owedDivisor = FloatArgument(info, 5, "residualDivisor");
  const size_t residualAt = CountArgument(info, 7, "residualAt", kMaxLength);
  const size_t residualBytes = BytesOf(kF32, count);
  const auto terms = TermArguments(info, 8, count);
  uint8_t* target = PlaceArguments(info, 2, "target", BytesOf(kInt8, count));
  const uint8_t* owed = info[4].IsUndefined() ? nullptr : RangeArgument(info, 4, "residual", residualAt, residualBytes);
  uint8_t* lost = RangeArgument(info, 6, "nextResidual", residualAt, residualBytes);
  KernelsOf(info).quantise(terms.data(), terms.size(), count, divisor, target, owed, owedDivisor, lost);
}

}  // namespace

void RegisterFloats(Napi::Env env, Napi::Object exports) {
  for (const FloatKernels* kernels : RunnableFloatKernels()) {
    void* data = const_cast<FloatKernels*>(kernels);
    exports.Set(std::string("sumBy") + kernels->name, Napi::Function::New(env, Sum, "sum", data));
    exports.Set(std::string("quantiseBy") + kernels->name, Napi::Function::New(env, Quantise, "quantise", data));
  }
}

}  // namespace tensorswap
