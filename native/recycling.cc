// Large arrays whose memory is used again once they are collected. malloc gives such memory back to the kernel, and
// having it mapped and zeroed again costs more than filling it.
#include "addon.h"

#if defined(__linux__)

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <list>
#include <mutex>
#include <system_error>
#include <thread>

#include "backing-store.h"

namespace tensorswap {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kHugePageBytes = 2 << 20;

// The mappings that no array has. Every thread shares them, since V8 frees arrays on threads of its own.
class Spares {
 public:
  // Keeps up to `most` bytes of the mappings that come back, and frees them all at `time` or the latest time given.
  void KeepUntil(Clock::time_point time, size_t most) {
    const std::lock_guard lock(mutex);
    deadline = std::max(deadline, time);
    if (!isWaiting) std::thread(&Spares::FreeAtDeadline, this).detach();
    isWaiting = true;
    mostBytes = most;
  }

  // A mapping of `length` bytes or a little more, or an empty span.
  Span<uint8_t> Take(size_t length) {
    const std::lock_guard lock(mutex);
    for (auto spare = newestFirst.begin(); spare != newestFirst.end(); ++spare) {
      if (spare->length < length || spare->length > length + length / 8) continue;
      const auto taken = *spare;
      newestFirst.erase(spare);
      bytes -= taken.length;
      return taken;
    }
    return {};
  }

  void Put(Span<uint8_t> mapping) {
    const std::lock_guard lock(mutex);
    newestFirst.push_front(mapping);
    bytes += mapping.length;
    ShrinkTo(isWaiting ? mostBytes : 0);
  }

 private:
  void FreeAtDeadline() {
    std::unique_lock lock(mutex);
    for (auto until = deadline; Clock::now() < until; until = deadline) {
      lock.unlock();
      std::this_thread::sleep_until(until);
      lock.lock();
    }
    isWaiting = false;
    ShrinkTo(0);
  }

  void ShrinkTo(size_t most) {
    for (; bytes > most; newestFirst.pop_back()) {
      munmap(newestFirst.back().data, newestFirst.back().length);
      bytes -= newestFirst.back().length;
    }
  }

  std::mutex mutex;
  std::list<Span<uint8_t>> newestFirst;
  size_t bytes = 0;
  size_t mostBytes = 0;
  Clock::time_point deadline;
  bool isWaiting = false;
};

// Never destroyed, since V8 may still free arrays while the process exits.
Spares& spares = *new Spares;
const BackingStores backingStores;

// It starts on a huge page, so that one fault maps 2 MiB. `length` is in whole pages.
Span<uint8_t> MapAligned(size_t length) {
  void* mapped = mmap(nullptr, length + kHugePageBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return {};
  const size_t lead = -reinterpret_cast<uintptr_t>(mapped) % kHugePageBytes;
  uint8_t* data = static_cast<uint8_t*>(mapped) + lead;
  if (lead > 0) munmap(mapped, lead);
  munmap(data + length, kHugePageBytes - lead);
  madvise(data, length, MADV_HUGEPAGE);
  return {data, length};
}

void Recycle(void* data, size_t, void* mappedBytes) {
  spares.Put({static_cast<uint8_t*>(data), reinterpret_cast<size_t>(mappedBytes)});
}

// allocateRecycled(length, maxSpareBytes, keepMs): an ArrayBuffer with any contents, or undefined if it is too large to
// keep or the system refuses.
Napi::Value AllocateRecycled(const Napi::CallbackInfo& info) {
  const size_t length = CountArgument(info, 0, "length", kMaxLength);
  const size_t maxSpareBytes = CountArgument(info, 1, "maxSpareBytes", INT_MAX);
  const std::chrono::milliseconds keep(CountArgument(info, 2, "keepMs", INT_MAX));
  if (length == 0 || length > maxSpareBytes) return info.Env().Undefined();
  try {
    spares.KeepUntil(Clock::now() + keep, maxSpareBytes);
  } catch (const std::system_error&) {
    return info.Env().Undefined();
  }
  const size_t pageBytes = sysconf(_SC_PAGESIZE);
  const size_t rounded = (length + pageBytes - 1) / pageBytes * pageBytes;
  Span<uint8_t> mapping = spares.Take(rounded);
  if (mapping.data == nullptr) mapping = MapAligned(rounded);
  if (mapping.data == nullptr) return info.Env().Undefined();
  return backingStores.NewArrayBuffer(info.Env(), mapping.data, length, Recycle, reinterpret_cast<void*>(mapping.length));
}

// Node unloads an addon with the last worker that uses it, but V8 calls Recycle for as long as any array lives.
bool StayLoaded() {
  Dl_info self;
  return dladdr(reinterpret_cast<void*>(Recycle), &self) != 0 &&
         dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE) != nullptr;
}

}  // namespace

void RegisterRecycling(Napi::Env env, Napi::Object exports) {
  if (!backingStores.IsUsable(env) || !StayLoaded()) return;
  exports.Set("allocateRecycled", Napi::Function::New(env, AllocateRecycled));
}

}  // namespace tensorswap

#else

void tensorswap::RegisterRecycling(Napi::Env, Napi::Object) {}

#endif
