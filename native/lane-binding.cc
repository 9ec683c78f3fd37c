// Gives lanes to JavaScript. src/kernels/lane.ts describes the class and its handler.
#include "addon.h"
#include "openssl.h"

#ifdef TENSORSWAP_HAS_OPENSSL
#include <climits>

#include "lane-host.h"

namespace tensorswap {
namespace {

std::vector<uint8_t> CopyOfArgument(const Napi::CallbackInfo& info, size_t index, const char* name) {
  const auto bytes = BytesArgument(info, index, name);
  return {bytes.data, bytes.data + bytes.length};
}

class LaneObject : public Napi::ObjectWrap<LaneObject> {
 public:
  // new Lane(fd, isServer, identity, key, hello, kind, handler)
  explicit LaneObject(const Napi::CallbackInfo& info) : ObjectWrap(info) {
    const auto identity = CopyOfArgument(info, 2, "identity");
    TlsOptions options{static_cast<int>(CountArgument(info, 0, "fd", INT_MAX)), info[1].ToBoolean(),
                       {identity.begin(), identity.end()}, CopyOfArgument(info, 3, "key"),
                       CopyOfArgument(info, 4, "hello")};
    const auto kind = static_cast<LaneKind>(CountArgument(info, 5, "kind", static_cast<int>(LaneKind::kLast)));
    if (!info[6].IsObject()) throw Napi::TypeError::New(info.Env(), "handler must be an object");
    host_ = LaneHost::Start(info.Env(), std::move(options), kind, info[6]);
  }

  // write(pieces): how many pieces, of these and earlier ones, the kernel has taken meanwhile.
  Napi::Value Write(const Napi::CallbackInfo& info) {
    if (!info[0].IsArray()) throw Napi::TypeError::New(info.Env(), "pieces must be an array");
    const auto given = info[0].As<Napi::Array>();
    std::vector<Span<const uint8_t>> pieces(given.Length());
    for (uint32_t index = 0; index < pieces.size(); index++) {
      napi_typedarray_type type;
      void* data = nullptr;
      if (napi_get_typedarray_info(info.Env(), given.Get(index), &type, &pieces[index].length, &data, nullptr, nullptr) !=
              napi_ok ||
          type != napi_uint8_array) {
        throw Napi::TypeError::New(info.Env(), "a piece must be a Uint8Array");
      }
      pieces[index].data = static_cast<const uint8_t*>(data);
    }
    return Napi::Number::New(info.Env(), host_->Write(pieces));
  }

  void End(const Napi::CallbackInfo&) { host_->Finish(); }
  void Destroy(const Napi::CallbackInfo&) { host_->Close({}); }

 private:
  std::shared_ptr<LaneHost> host_;
};

}  // namespace

void RegisterLane(Napi::Env env, Napi::Object exports) {
  if (!TlsSocket::IsAvailable()) return;
  exports.Set("Lane", LaneObject::DefineClass(env, "Lane",
                                              {LaneObject::InstanceMethod<&LaneObject::Write>("write"),
                                               LaneObject::InstanceMethod<&LaneObject::End>("end"),
                                               LaneObject::InstanceMethod<&LaneObject::Destroy>("destroy")}));
}

}  // namespace tensorswap

#else

void tensorswap::RegisterLane(Napi::Env, Napi::Object) {}

#endif
