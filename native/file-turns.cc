// Linux lets one thread at a time write to a file, and the others spin while they wait. Here they sleep instead, which
// leaves their cores to other work.
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <condition_variable>
#include <mutex>
#include <set>

#include "addon.h"

namespace tensorswap {
namespace {

class FileTurn {
 public:
  explicit FileTurn(const struct stat& status) : file_(status.st_dev, status.st_ino) {
    std::unique_lock lock(shared_.mutex);
    shared_.freed.wait(lock, [&] { return shared_.busy.insert(file_).second; });
  }

  ~FileTurn() {
    {
      const std::lock_guard lock(shared_.mutex);
      shared_.busy.erase(file_);
    }
    shared_.freed.notify_all();
  }

 private:
  using File = std::pair<dev_t, ino_t>;
  struct Shared {
    std::mutex mutex;
    std::condition_variable freed;
    std::set<File> busy;
  };

  // Never destroyed, since workers may still run while the process exits.
  static inline Shared& shared_ = *new Shared;
  const File file_;
};

// writeInTurn(fd, bytes, offset): the count, or 0 after any failure. The caller then makes a plain write, which reports
// any real error.
Napi::Value WriteInTurn(const Napi::CallbackInfo& info) {
  const int fd = static_cast<int>(CountArgument(info, 0, "fd", INT_MAX));
  const auto bytes = BytesArgument(info, 1, "bytes");
  const int64_t offset = CountArgument(info, 2, "offset", kMaxLength);
  struct stat status;
  if (fstat(fd, &status) != 0) return Napi::Number::New(info.Env(), 0);
  const FileTurn turn(status);
  return Napi::Number::New(info.Env(), std::max<ssize_t>(pwrite(fd, bytes.data, bytes.length, offset), 0));
}

}  // namespace

void RegisterFileTurns(Napi::Env env, Napi::Object exports) {
  exports.Set("writeInTurn", Napi::Function::New(env, WriteInTurn));
}

}  // namespace tensorswap
