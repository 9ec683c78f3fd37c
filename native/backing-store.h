// Ordinary ArrayBuffers over memory of our own. Node-API's external ones will not do: they cannot be transferred, and
// they give their memory back only in a later turn of the event loop. Node-API does not promise V8, so its functions
// are looked up at run time. Their mangled names spell out their parameters, and the standard library's types too.
#pragma once

#include <dlfcn.h>
#include <napi.h>

#include <memory>

namespace tensorswap {

class BackingStores {
 public:
  // Called on any thread, once no ArrayBuffer has the memory.
  using Deleter = void (*)(void* data, size_t length, void* hint);

  // A mangled name leaves out the return type, so this trusts only the versions of Node that are known to have these.
  bool IsUsable(Napi::Env env) const {
    constexpr uint32_t kNewestKnownNode = 24;
    return isWhole && Napi::VersionManagement::GetNodeVersion(env)->major <= kNewestKnownNode;
  }

  Napi::Value NewArrayBuffer(Napi::Env env, void* data, size_t length, Deleter deleter, void* hint) const {
    const auto release = [destroy = destroyStore](Store* store) {
      destroy(store);
      ::operator delete(store);
    };
    std::shared_ptr<Store> store(newStore(data, length, deleter, hint).release(), release);
    return Napi::Value(env, newBuffer(currentIsolate(), std::move(store)));
  }

 private:
  struct Store {};

  template <typename Function>
  Function* Find(const char* name) {
    void* found = dlsym(RTLD_DEFAULT, name);
    isWhole &= found != nullptr;
    return reinterpret_cast<Function*>(found);
  }

  using CurrentIsolate = void*();
  using NewStore = std::unique_ptr<Store>(void*, size_t, Deleter, void*);
  using DestroyStore = void(Store*);
  // A napi_value is a v8::Local.
  using NewBuffer = napi_value(void*, std::shared_ptr<Store>);

  bool isWhole = true;
  CurrentIsolate* currentIsolate = Find<CurrentIsolate>("_ZN2v87Isolate10GetCurrentEv");
  NewStore* newStore = Find<NewStore>("_ZN2v811ArrayBuffer15NewBackingStoreEPvmPFvS1_mS1_ES1_");
  DestroyStore* destroyStore = Find<DestroyStore>("_ZN2v812BackingStoreD1Ev");
  NewBuffer* newBuffer = Find<NewBuffer>("_ZN2v811ArrayBuffer3NewEPNS_7IsolateESt10shared_ptrINS_12BackingStoreEE");
};

}  // namespace tensorswap
