#include "tls-socket.h"

#ifdef TENSORSWAP_HAS_OPENSSL
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

namespace tensorswap {
namespace {

constexpr size_t kRecordBytes = 16 * 1024;
// A piece may be overrun by one record. The rest is for the records' headings and tags, and for handshake messages.
constexpr size_t kOutputBytes = TlsSocket::kPieceBytes + 2 * kRecordBytes;

#ifdef MSG_NOSIGNAL
constexpr int kSendFlags = MSG_DONTWAIT | MSG_NOSIGNAL;
#else
constexpr int kSendFlags = MSG_DONTWAIT;
#endif

const OpenSsl& Api() {
  static const OpenSsl library;
  return library;
}

// Makes a system call, and returns -1 if it would have had to wait.
template <typename Call>
ssize_t WithoutWaiting(Call call) {
  for (;;) {
    const ssize_t count = call();
    if (count >= 0 || errno == EAGAIN) return count;
    if (errno != EINTR) throw LaneError{"", errno};
  }
}

}  // namespace

bool TlsSocket::IsAvailable() { return Api().IsUsable(); }

TlsSocket::TlsSocket(TlsOptions options)
    : options_(std::move(options)), received_(new uint8_t[kPieceBytes]), output_(new uint8_t[kOutputBytes]) {
  input_ = {options_.hello.data(), options_.hello.size()};
  // Pieces are gathered here, so the kernel need not wait for more.
  const int isOn = 1;
  setsockopt(fd(), IPPROTO_TCP, TCP_NODELAY, &isOn, sizeof isOn);
}

TlsSocket::~TlsSocket() {
  Api().SSL_free(ssl_);
  if (!options_.key.empty()) Api().OPENSSL_cleanse(options_.key.data(), options_.key.size());
  close(options_.fd);
}

size_t TlsSocket::Receive() {
  const ssize_t count = WithoutWaiting([&] { return recv(fd(), received_.get(), kPieceBytes, MSG_DONTWAIT); });
  isAtEnd_ = count == 0;
  input_ = {received_.get(), static_cast<size_t>(std::max<ssize_t>(count, 0))};
  // OpenSSL tells a lack of input from a failure by its thread's queue of errors, which Node uses too.
  Api().ERR_clear_error();
  return input_.length;
}

bool TlsSocket::HasMore() const {
  uint8_t byte;
  return WithoutWaiting([&] { return recv(fd(), &byte, 1, MSG_DONTWAIT | MSG_PEEK); }) > 0;
}

void TlsSocket::Begin() {
  static SSL_CTX* const context = MakeContext();
  static BIO_METHOD* const method = MakeMethod();
  ssl_ = context && method ? Api().SSL_new(context) : nullptr;
  BIO* bio = ssl_ ? Api().BIO_new(method) : nullptr;
  if (bio == nullptr) Fail("OpenSSL cannot make a connection");
  Api().BIO_set_data(bio, this);
  Api().BIO_set_init(bio, 1);
  Api().SSL_set_bio(ssl_, bio, bio);
  if (options_.isServer) {
    Api().SSL_set_accept_state(ssl_);
  } else {
    Api().SSL_set_connect_state(ssl_);
    Api().SSL_set_verify(ssl_, SSL_VERIFY_PEER, nullptr);
  }
}

void TlsSocket::Shake() {
  if (ssl_ == nullptr) Begin();
  Api().ERR_clear_error();
  const int result = Api().SSL_do_handshake(ssl_);
  if (result != 1) return FailUnlessHungry(result);
  // OpenSSL reports a pre-shared key as a reused session.
  if (Api().SSL_session_reused(ssl_) != 1) Fail("the other end did not use the key");
  isOpen_ = true;
}

size_t TlsSocket::Decrypt(Span<uint8_t> into) {
  size_t written = 0;
  for (size_t count = 0; written < into.length; written += count) {
    if (Api().SSL_read_ex(ssl_, into.data + written, into.length - written, &count) == 1) continue;
    if (Api().SSL_get_error(ssl_, 0) == SSL_ERROR_ZERO_RETURN) isAtEnd_ = true;
    else FailUnlessHungry(0);
    break;
  }
  return written;
}

size_t TlsSocket::Encrypt(Span<const uint8_t> plain) {
  if (outputEnd_ >= kPieceBytes) return 0;
  const size_t records = (kPieceBytes - outputEnd_ + kRecordBytes - 1) / kRecordBytes;
  size_t count = 0;
  if (Api().SSL_write_ex(ssl_, plain.data, std::min(plain.length, records * kRecordBytes), &count) != 1) {
    Fail("TLS cannot encrypt");
  }
  return count;
}

bool TlsSocket::Flush() {
  if (outputStart_ < outputEnd_) {
    const ssize_t count =
        WithoutWaiting([&] { return send(fd(), output_.get() + outputStart_, outputEnd_ - outputStart_, kSendFlags); });
    outputStart_ += std::max<ssize_t>(count, 0);
  }
  if (outputStart_ < outputEnd_) return false;
  outputStart_ = outputEnd_ = 0;
  return true;
}

void TlsSocket::ShutDown() {
  if (shutdown(fd(), SHUT_WR) != 0) throw LaneError{"", errno};
}

void TlsSocket::FailUnlessHungry(int result) {
  if (Api().SSL_get_error(ssl_, result) != SSL_ERROR_WANT_READ) Fail("TLS failed");
}

// The thread's queue of errors is left empty, for Node's sake.
void TlsSocket::Fail(std::string problem) {
  if (const char* reason = Api().ERR_reason_error_string(Api().ERR_peek_error())) problem.append(": ").append(reason);
  Api().ERR_clear_error();
  throw LaneError{problem};
}

TlsSocket& TlsSocket::Of(BIO* bio) { return *static_cast<TlsSocket*>(Api().BIO_get_data(bio)); }

int TlsSocket::ReadInput(BIO* bio, char* into, int wanted) {
  auto& input = Of(bio).input_;
  const size_t count = std::min<size_t>(wanted, input.length);
  Api().BIO_clear_flags(bio, BIO_FLAGS_RWS | BIO_FLAGS_SHOULD_RETRY);
  if (count == 0) {
    Api().BIO_set_flags(bio, BIO_FLAGS_READ | BIO_FLAGS_SHOULD_RETRY);
    return -1;
  }
  std::memcpy(into, input.data, count);
  input = {input.data + count, input.length - count};
  return count;
}

int TlsSocket::WriteOutput(BIO* bio, const char* bytes, int length) {
  auto& socket = Of(bio);
  Api().BIO_clear_flags(bio, BIO_FLAGS_RWS | BIO_FLAGS_SHOULD_RETRY);
  if (static_cast<size_t>(length) > kOutputBytes - socket.outputEnd_) return -1;
  std::memcpy(socket.output_.get() + socket.outputEnd_, bytes, length);
  socket.outputEnd_ += length;
  return length;
}

unsigned TlsSocket::KeyForServer(SSL* ssl, const char* identity, unsigned char* key, unsigned maxKey) {
  const auto& own = Of(Api().SSL_get_rbio(ssl)).options_;
  if (identity == nullptr || own.identity != identity || own.key.size() > maxKey) return 0;
  return std::copy(own.key.begin(), own.key.end(), key) - key;
}

unsigned TlsSocket::KeyForClient(SSL* ssl, const char*, char* identity, unsigned maxIdentity, unsigned char* key,
                                 unsigned maxKey) {
  const auto& own = Of(Api().SSL_get_rbio(ssl)).options_.identity;
  if (own.size() >= maxIdentity) return 0;
  std::memcpy(identity, own.c_str(), own.size() + 1);
  return KeyForServer(ssl, identity, key, maxKey);
}

// With no certificate to show and no authority to trust, only a pre-shared key can end a handshake.
SSL_CTX* TlsSocket::MakeContext() {
  const auto& api = Api();
  SSL_CTX* context = api.SSL_CTX_new(api.TLS_method());
  if (context == nullptr || api.SSL_CTX_ctrl(context, SSL_CTRL_SET_MIN_PROTO_VERSION, TLS1_3_VERSION, nullptr) != 1 ||
      api.SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") != 1 ||
      api.SSL_CTX_set_num_tickets(context, 0) != 1) {
    return nullptr;
  }
  api.SSL_CTX_ctrl(context, SSL_CTRL_SET_SESS_CACHE_MODE, SSL_SESS_CACHE_OFF, nullptr);
  api.SSL_CTX_set_psk_client_callback(context, KeyForClient);
  api.SSL_CTX_set_psk_server_callback(context, KeyForServer);
  return context;
}

BIO_METHOD* TlsSocket::MakeMethod() {
  const auto& api = Api();
  BIO_METHOD* method = api.BIO_meth_new(BIO_TYPE_SOURCE_SINK, "lane");
  if (method == nullptr) return nullptr;
  api.BIO_meth_set_read(method, ReadInput);
  api.BIO_meth_set_write(method, WriteOutput);
  api.BIO_meth_set_ctrl(method, [](BIO*, int command, long, void*) -> long { return command == BIO_CTRL_FLUSH; });
  return method;
}

}  // namespace tensorswap

#endif
