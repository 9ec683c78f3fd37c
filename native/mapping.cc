// Maps memory that another process shares by a descriptor. Node alone can only read and write it, which copies.
#include <sys/mman.h>
#include <sys/stat.h>

#include <cerrno>
#include <climits>
#include <cstring>

#include "uncounted.h"

namespace tensorswap {
namespace {

// Marks the buffers that mapDescriptor has made, so that no other memory is ever unmapped.
constexpr napi_type_tag kMapping = {0x9c1d6f0b7a3e4d52, 0xb8e4217f5c90a6d3};

Napi::Error SystemError(Napi::Env env) {
  return Napi::Error::New(env, std::string("cannot map a descriptor: ") + std::strerror(errno));
}

// mapDescriptor(fd, length): the first `length` bytes. The mapping outlives the descriptor.
Napi::Value MapDescriptor(const Napi::CallbackInfo& info) {
  const int fd = static_cast<int>(CountArgument(info, 0, "fd", INT_MAX));
  const int64_t length = CountArgument(info, 1, "length", kMaxLength);
  struct stat status;
  if (fstat(fd, &status) != 0) throw SystemError(info.Env());
  // Touching a page past the end would kill the process with SIGBUS.
  if (length == 0 || length > status.st_size) {
    throw Napi::RangeError::New(info.Env(), "length must be from 1 to the file's " + std::to_string(status.st_size) +
                                                " bytes, not " + std::to_string(length));
  }
  void* data = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (data == MAP_FAILED) throw SystemError(info.Env());
  const auto buffer = Napi::ArrayBuffer::New(info.Env(), data, length);
  buffer.TypeTag(&kMapping);
  Uncount(info.Env(), length);
  return Napi::Uint8Array::New(info.Env(), length, buffer, 0);
}

// unmap(view): empties every view of the mapping first, so that none is left to dangle.
void Unmap(const Napi::CallbackInfo& info) {
  BytesArgument(info, 0, "view");
  auto buffer = info[0].As<Napi::Uint8Array>().ArrayBuffer();
  if (!buffer.CheckTypeTag(&kMapping)) throw Napi::TypeError::New(info.Env(), "view must come from mapDescriptor");
  if (buffer.IsDetached()) return;
  void* data = buffer.Data();
  const size_t length = buffer.ByteLength();
  Uncount(info.Env(), -static_cast<int64_t>(length));
  buffer.Detach();
  munmap(data, length);
}

}  // namespace

void RegisterMapping(Napi::Env env, Napi::Object exports) {
  exports.Set("mapDescriptor", Napi::Function::New(env, MapDescriptor));
  exports.Set("unmap", Napi::Function::New(env, Unmap));
}

}  // namespace tensorswap
