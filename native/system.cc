// The system calls that Node lacks. All but duplicateDescriptor are hints, which the kernel may refuse.
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstring>

#include "addon.h"

namespace tensorswap {
namespace {

int DescriptorArgument(const Napi::CallbackInfo& info) { return static_cast<int>(CountArgument(info, 0, "fd", INT_MAX)); }

// duplicateDescriptor(fd): a second descriptor of the same socket, for another thread to own.
Napi::Value DuplicateDescriptor(const Napi::CallbackInfo& info) {
  const int copy = fcntl(DescriptorArgument(info), F_DUPFD_CLOEXEC, 3);
  if (copy < 0) throw Napi::Error::New(info.Env(), std::string("cannot duplicate a descriptor: ") + std::strerror(errno));
  return Napi::Number::New(info.Env(), copy);
}

#if defined(__linux__)
// startWriteback(fd, offset, length): begins writing dirty pages to the disk, without waiting for them.
Napi::Value StartWriteback(const Napi::CallbackInfo& info) {
  const int fd = DescriptorArgument(info);
  const int64_t offset = CountArgument(info, 1, "offset", kMaxLength);
  const int64_t length = CountArgument(info, 2, "length", kMaxLength);
  return Napi::Boolean::New(info.Env(), sync_file_range(fd, offset, length, SYNC_FILE_RANGE_WRITE) == 0);
}

// readUncached(fd, into, offset): reads, and drops from the page cache what the read brought into it. What was there
// stays. It gives the count, or 0 after any failure, and the caller then makes a plain read, which reports any real error.
Napi::Value ReadUncached(const Napi::CallbackInfo& info) {
  // RWF_DONTCACHE, of Linux 6.14, which older headers lack.
  constexpr int kDontCache = 0x80;
  const int fd = DescriptorArgument(info);
  const auto into = BytesArgument(info, 1, "into");
  const int64_t offset = CountArgument(info, 2, "offset", kMaxLength);
  const iovec vector{into.data, into.length};
  // It is called by its number, because musl had no preadv2 until 1.2.5. The offset's high half is for a 32-bit long.
  const long count = syscall(SYS_preadv2, fd, &vector, 1L, offset, 0L, kDontCache);
  return Napi::Number::New(info.Env(), count < 0 ? 0 : count);
}

// limitUnsent(fd, bytes): bounds what a socket queues beyond what is in flight.
Napi::Value LimitUnsent(const Napi::CallbackInfo& info) {
  const int fd = DescriptorArgument(info);
  const int bytes = static_cast<int>(CountArgument(info, 1, "bytes", INT_MAX));
  return Napi::Boolean::New(info.Env(), setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &bytes, sizeof bytes) == 0);
}

// adviseHugePages(view): one fault then maps 2 MiB, not 4 KiB. The advice covers every page that the view touches, so
// that neighbours in malloc's heap can share the huge page between them.
void AdviseHugePages(const Napi::CallbackInfo& info) {
  const auto view = BytesArgument(info, 0, "view");
  const size_t lead = reinterpret_cast<uintptr_t>(view.data) % sysconf(_SC_PAGESIZE);
  if (view.length > 0) madvise(view.data - lead, lead + view.length, MADV_HUGEPAGE);
}
#endif

}  // namespace

void RegisterSystem(Napi::Env env, Napi::Object exports) {
  exports.Set("duplicateDescriptor", Napi::Function::New(env, DuplicateDescriptor));
#if defined(__linux__)
  exports.Set("startWriteback", Napi::Function::New(env, StartWriteback));
  if (sizeof(long) == sizeof(int64_t)) exports.Set("readUncached", Napi::Function::New(env, ReadUncached));
  exports.Set("limitUnsent", Napi::Function::New(env, LimitUnsent));
  exports.Set("adviseHugePages", Napi::Function::New(env, AdviseHugePages));
#endif
}

}  // namespace tensorswap
