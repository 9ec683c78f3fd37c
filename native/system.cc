// The system calls that Node lacks. All but duplicateDescriptor are hints, which the kernel may refuse.
#include <fcntl.h>
#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#if defined(__linux__)
// The C library's own header has only the oldest fields of tcp_info.
#include <linux/tcp.h>
#endif

#include <cerrno>
#include <climits>
#include <csignal>
#include <cstddef>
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

// isOnlyDescriptor(fd): whether the file is open or mapped nowhere else, which is when Linux grants a write lease.
Napi::Value IsOnlyDescriptor(const Napi::CallbackInfo& info) {
  const int fd = DescriptorArgument(info);
  // An open during the lease signals its holder. The default signal would end the process, and this one is ignored.
  const bool is_leased = fcntl(fd, F_SETSIG, SIGURG) == 0 && fcntl(fd, F_SETLEASE, F_WRLCK) == 0;
  return Napi::Boolean::New(info.Env(), is_leased && fcntl(fd, F_SETLEASE, F_UNLCK) == 0);
}

// nameDescriptor(fd, path): gives a name to a file that was opened with O_TMPFILE. It never replaces one.
Napi::Value NameDescriptor(const Napi::CallbackInfo& info) {
  // AT_EMPTY_PATH would spare the way through /proc, but it needs a privilege before Linux 6.10.
  const std::string from = "/proc/self/fd/" + std::to_string(DescriptorArgument(info));
  if (!info[1].IsString()) throw Napi::TypeError::New(info.Env(), "path must be a string");
  const std::string path = info[1].As<Napi::String>();
  return Napi::Boolean::New(info.Env(), linkat(AT_FDCWD, from.c_str(), AT_FDCWD, path.c_str(), AT_SYMLINK_FOLLOW) == 0);
}

// limitUnsent(fd, bytes): bounds what a socket queues beyond what is in flight.
Napi::Value LimitUnsent(const Napi::CallbackInfo& info) {
  const int fd = DescriptorArgument(info);
  const int bytes = static_cast<int>(CountArgument(info, 1, "bytes", INT_MAX));
  return Napi::Boolean::New(info.Env(), setsockopt(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &bytes, sizeof bytes) == 0);
}

// False for anything but a TCP socket, and on a kernel before 4.6, which lacks fields that are read here.
bool ReadTcpInfo(int fd, tcp_info* tcp) {
  socklen_t length = sizeof *tcp;
  return getsockopt(fd, IPPROTO_TCP, TCP_INFO, tcp, &length) == 0 &&
         length >= offsetof(tcp_info, tcpi_min_rtt) + sizeof tcp->tcpi_min_rtt;
}

// preferBbr(fd): asks for BBR on a connected socket whose handshake has shown a long path. BBR does not take a stray loss
// for congestion. On a short path a loss costs little, and BBR's pacing and its pauses to measure the path cost more.
Napi::Value PreferBbr(const Napi::CallbackInfo& info) {
  constexpr uint32_t kLongPathMicroseconds = 5000;
  constexpr char kName[] = "bbr";
  const int fd = DescriptorArgument(info);
  tcp_info tcp{};
  const bool is_long = ReadTcpInfo(fd, &tcp) && tcp.tcpi_rtt > 0 && tcp.tcpi_min_rtt >= kLongPathMicroseconds;
  return Napi::Boolean::New(info.Env(), is_long && setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, kName, sizeof kName - 1) == 0);
}

// limitRate(fd, bytesPerSecond): caps the rate at which the kernel paces a socket's packets. 0 lifts the cap.
Napi::Value LimitRate(const Napi::CallbackInfo& info) {
  const int fd = DescriptorArgument(info);
  const auto given = static_cast<uint32_t>(CountArgument(info, 1, "bytesPerSecond", UINT32_MAX));
  const uint32_t rate = given == 0 ? UINT32_MAX : given;
  return Napi::Boolean::New(info.Env(), setsockopt(fd, SOL_SOCKET, SO_MAX_PACING_RATE, &rate, sizeof rate) == 0);
}

bool HasBbr(int fd) {
  char name[16] = {};
  socklen_t length = sizeof name - 1;
  return getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name, &length) == 0 && std::strncmp(name, "bbr", 3) == 0;
}

// restartBbr(fd): has a socket's BBR start afresh, as on a new connection, by way of Reno.
Napi::Value RestartBbr(const Napi::CallbackInfo& info) {
  const int fd = DescriptorArgument(info);
  const auto choose = [](int on, const char* name) {
    return setsockopt(on, IPPROTO_TCP, TCP_CONGESTION, name, std::strlen(name)) == 0;
  };
  // A route can give a socket BBR that this process may not ask for, and then there would be no way back from Reno.
  const int trial = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const bool is_allowed = trial >= 0 && choose(trial, "bbr");
  if (trial >= 0) close(trial);
  return Napi::Boolean::New(info.Env(), is_allowed && HasBbr(fd) && choose(fd, "reno") && choose(fd, "bbr"));
}

// tcpState(fd): what the kernel knows of a socket's sending side, or undefined.
Napi::Value TcpState(const Napi::CallbackInfo& info) {
  tcp_info tcp{};
  struct stat status {};
  const int fd = DescriptorArgument(info);
  if (!ReadTcpInfo(fd, &tcp) || tcp.tcpi_rtt == 0 || fstat(fd, &status) != 0) return info.Env().Undefined();
  const double segment_bytes = tcp.tcpi_snd_mss;
  auto state = Napi::Object::New(info.Env());
  state.Set("inode", static_cast<double>(status.st_ino));
  state.Set("hasBbr", HasBbr(fd));
  state.Set("ackedBytes", static_cast<double>(tcp.tcpi_bytes_acked));
  state.Set("unsentBytes", static_cast<double>(tcp.tcpi_notsent_bytes));
  state.Set("inFlightBytes", segment_bytes * tcp.tcpi_unacked);
  state.Set("windowBytes", segment_bytes * tcp.tcpi_snd_cwnd);
  state.Set("isInSlowStart", tcp.tcpi_snd_cwnd < tcp.tcpi_snd_ssthresh && tcp.tcpi_total_retrans == 0);
  state.Set("roundTripMs", tcp.tcpi_rtt / 1000.0);
  state.Set("leastRoundTripMs", tcp.tcpi_min_rtt / 1000.0);
  return state;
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
  exports.Set("isOnlyDescriptor", Napi::Function::New(env, IsOnlyDescriptor));
  exports.Set("nameDescriptor", Napi::Function::New(env, NameDescriptor));
  exports.Set("limitUnsent", Napi::Function::New(env, LimitUnsent));
  exports.Set("limitRate", Napi::Function::New(env, LimitRate));
  exports.Set("preferBbr", Napi::Function::New(env, PreferBbr));
  exports.Set("restartBbr", Napi::Function::New(env, RestartBbr));
  exports.Set("tcpState", Napi::Function::New(env, TcpState));
  exports.Set("adviseHugePages", Napi::Function::New(env, AdviseHugePages));
#endif
}

}  // namespace tensorswap
