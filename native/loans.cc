// Lets one thread read another's array in place. Node alone can only copy it, or take it away from its owner.
#include <mutex>
#include <unordered_map>

#include "uncounted.h"

namespace tensorswap {
namespace {

struct Loans {
  std::mutex mutex;
  std::unordered_map<int64_t, Span<uint8_t>> byToken;
  int64_t lastToken = 0;
};

// Never destroyed, since workers may still run while the process exits.
Loans& loans = *new Loans;

// The caller holds the mutex.
auto Find(Napi::Env env, int64_t token) {
  const auto loan = loans.byToken.find(token);
  if (loan == loans.byToken.end()) {
    throw Napi::RangeError::New(env, "nothing is lent under token " + std::to_string(token));
  }
  return loan;
}

// lend(view): a token. Asking for a view's address also moves a small array out of the heap, where it could move.
Napi::Value Lend(const Napi::CallbackInfo& info) {
  const auto view = BytesArgument(info, 0, "view");
  const std::lock_guard lock(loans.mutex);
  loans.byToken.emplace(++loans.lastToken, view);
  return Napi::Number::New(info.Env(), loans.lastToken);
}

// borrow(token): a view that owns nothing.
Napi::Value Borrow(const Napi::CallbackInfo& info) {
  const int64_t token = CountArgument(info, 0, "token", kMaxLength);
  std::unique_lock lock(loans.mutex);
  const Span<uint8_t> view = Find(info.Env(), token)->second;
  lock.unlock();
  if (view.length == 0) return Napi::Uint8Array::New(info.Env(), 0);
  const auto buffer = Napi::ArrayBuffer::New(info.Env(), view.data, view.length);
  Uncount(info.Env(), static_cast<int64_t>(view.length));
  return Napi::Uint8Array::New(info.Env(), view.length, buffer, 0);
}

// giveBack(view): empties a view that borrow has made.
void GiveBack(const Napi::CallbackInfo& info) {
  const auto view = BytesArgument(info, 0, "view");
  if (view.length == 0) return;
  Uncount(info.Env(), -static_cast<int64_t>(view.length));
  info[0].As<Napi::Uint8Array>().ArrayBuffer().Detach();
}

// takeBack(token)
void TakeBack(const Napi::CallbackInfo& info) {
  const int64_t token = CountArgument(info, 0, "token", kMaxLength);
  const std::lock_guard lock(loans.mutex);
  loans.byToken.erase(Find(info.Env(), token));
}

}  // namespace

void RegisterLoans(Napi::Env env, Napi::Object exports) {
  exports.Set("lend", Napi::Function::New(env, Lend));
  exports.Set("borrow", Napi::Function::New(env, Borrow));
  exports.Set("giveBack", Napi::Function::New(env, GiveBack));
  exports.Set("takeBack", Napi::Function::New(env, TakeBack));
}

}  // namespace tensorswap
