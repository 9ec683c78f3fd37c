// A lane's TLS 1.3, from memory to memory. OpenSSL does the handshake and the records. node:tls calls JavaScript for
// every record of 16 KiB and copies it twice more; here one call takes as many as have come.
#include "addon.h"

#if __has_include(<openssl/ssl.h>)
#include <openssl/opensslv.h>
#endif

#if OPENSSL_VERSION_MAJOR >= 3
#include <algorithm>
#include <cstring>
#include <vector>

#include "openssl.h"

namespace tensorswap {
namespace {

constexpr size_t kRecordBytes = 16 * 1024;
// A record's heading, type and tag take 22.
constexpr size_t kRecordOverheadBytes = 32;
// Handshake messages that wait for the next encrypt. They come to about 700 bytes.
constexpr size_t kMaxPendingBytes = 4096;

const OpenSsl& Library() {
  static const OpenSsl library;
  return library;
}

class TlsEngine : public Napi::ObjectWrap<TlsEngine> {
 public:
  // new TlsEngine(isServer, identity, key)
  explicit TlsEngine(const Napi::CallbackInfo& info) : ObjectWrap(info) {
    const auto identity = BytesArgument(info, 1, "identity");
    const auto key = BytesArgument(info, 2, "key");
    identity_.assign(identity.data, identity.data + identity.length);
    key_.assign(key.data, key.data + key.length);
    static SSL_CTX* const context = MakeContext();
    static BIO_METHOD* const method = MakeMethod();
    ssl_ = context && method ? api_.SSL_new(context) : nullptr;
    BIO* bio = ssl_ ? api_.BIO_new(method) : nullptr;
    if (bio == nullptr) Fail(info.Env(), "OpenSSL cannot make a connection");
    api_.BIO_set_data(bio, this);
    api_.BIO_set_init(bio, 1);
    api_.SSL_set_bio(ssl_, bio, bio);
    if (info[0].ToBoolean()) {
      api_.SSL_set_accept_state(ssl_);
    } else {
      api_.SSL_set_connect_state(ssl_);
      api_.SSL_set_verify(ssl_, SSL_VERIFY_PEER, nullptr);
    }
  }

  ~TlsEngine() override { Free(); }

  // handshake(received): how much of it the handshake took, or -1 if it took all and needs more.
  Napi::Value Handshake(const Napi::CallbackInfo& info) {
    const auto received = BytesArgument(info, 0, "received");
    Begin(info.Env(), received, {});
    const int result = api_.SSL_do_handshake(ssl_);
    if (result != 1) {
      FailUnlessHungry(info.Env(), result);
      return Napi::Number::New(info.Env(), -1);
    }
    // OpenSSL reports a pre-shared key as a reused session.
    if (api_.SSL_session_reused(ssl_) != 1) Fail(info.Env(), "the other end did not use the key");
    isOpen_ = true;
    return Napi::Number::New(info.Env(), received.length - input_.length);
  }

  // decrypt(received, plain): [bytes taken, bytes written]. It stops when `plain` is full or nothing is left.
  Napi::Value Decrypt(const Napi::CallbackInfo& info) {
    const auto received = BytesArgument(info, 0, "received");
    const auto plain = BytesArgument(info, 1, "plain");
    Begin(info.Env(), received, {});
    CheckOpen(info.Env());
    size_t written = 0;
    for (size_t count = 0; written < plain.length; written += count) {
      if (api_.SSL_read_ex(ssl_, plain.data + written, plain.length - written, &count) == 1) continue;
      // The other end's goodbye is followed by the end of its connection, which is what the caller waits for.
      if (api_.SSL_get_error(ssl_, 0) != SSL_ERROR_ZERO_RETURN) FailUnlessHungry(info.Env(), 0);
      break;
    }
    auto counts = Napi::Array::New(info.Env(), 2);
    counts[0u] = received.length - input_.length;
    counts[1u] = written;
    return counts;
  }

  // encrypt(plain, toSend): the bytes written, which begin with whatever the handshake has to send.
  Napi::Value Encrypt(const Napi::CallbackInfo& info) {
    const auto plain = BytesArgument(info, 0, "plain");
    const size_t most = 2 * kMaxPendingBytes + plain.length + (plain.length / kRecordBytes + 1) * kRecordOverheadBytes;
    uint8_t* const toSend = RangeArgument(info, 1, "toSend", 0, most);
    Begin(info.Env(), {}, {std::copy(pending_.begin(), pending_.end(), toSend), most - pending_.size()});
    pending_.clear();
    if (plain.length > 0) {
      CheckOpen(info.Env());
      size_t count = 0;
      if (api_.SSL_write_ex(ssl_, plain.data, plain.length, &count) != 1) Fail(info.Env(), "TLS cannot encrypt");
    }
    return Napi::Number::New(info.Env(), most - output_.length);
  }

  void Close(const Napi::CallbackInfo&) { Free(); }

 private:
  const OpenSsl& api_ = Library();
  SSL* ssl_ = nullptr;
  bool isOpen_ = false;
  std::string identity_;
  std::vector<uint8_t> key_, pending_;
  // What is left of the current call's arrays.
  Span<uint8_t> input_{}, output_{};

  void Begin(Napi::Env env, Span<uint8_t> input, Span<uint8_t> output) {
    if (ssl_ == nullptr) throw Napi::Error::New(env, "the TLS connection is closed");
    api_.ERR_clear_error();
    input_ = input;
    output_ = output;
  }

  void CheckOpen(Napi::Env env) {
    if (!isOpen_) Fail(env, "the handshake has not ended");
  }

  void FailUnlessHungry(Napi::Env env, int result) {
    if (api_.SSL_get_error(ssl_, result) != SSL_ERROR_WANT_READ) Fail(env, "TLS failed");
  }

  // The thread's error queue is Node's too, so it is left empty.
  [[noreturn]] void Fail(Napi::Env env, std::string problem) {
    if (const char* reason = api_.ERR_reason_error_string(api_.ERR_peek_error())) problem.append(": ").append(reason);
    Free();
    api_.ERR_clear_error();
    throw Napi::Error::New(env, problem);
  }

  void Free() {
    api_.SSL_free(ssl_);
    ssl_ = nullptr;
    if (!key_.empty()) api_.OPENSSL_cleanse(key_.data(), key_.size());
  }

  static TlsEngine& Of(BIO* bio) { return *static_cast<TlsEngine*>(Library().BIO_get_data(bio)); }

  static int Read(BIO* bio, char* into, int wanted) {
    auto& input = Of(bio).input_;
    const size_t count = std::min<size_t>(wanted, input.length);
    Library().BIO_clear_flags(bio, BIO_FLAGS_RWS | BIO_FLAGS_SHOULD_RETRY);
    if (count == 0) {
      Library().BIO_set_flags(bio, BIO_FLAGS_READ | BIO_FLAGS_SHOULD_RETRY);
      return -1;
    }
    std::memcpy(into, input.data, count);
    input = {input.data + count, input.length - count};
    return count;
  }

  static int Write(BIO* bio, const char* bytes, int length) {
    auto& engine = Of(bio);
    const size_t count = length;
    Library().BIO_clear_flags(bio, BIO_FLAGS_RWS | BIO_FLAGS_SHOULD_RETRY);
    if (engine.output_.data == nullptr) {
      if (engine.pending_.size() + count > kMaxPendingBytes) return -1;
      engine.pending_.insert(engine.pending_.end(), bytes, bytes + count);
      return length;
    }
    if (count > engine.output_.length) return -1;
    std::memcpy(engine.output_.data, bytes, count);
    engine.output_ = {engine.output_.data + count, engine.output_.length - count};
    return length;
  }

  static unsigned KeyForServer(SSL* ssl, const char* identity, unsigned char* key, unsigned maxKey) {
    const auto& engine = Of(Library().SSL_get_rbio(ssl));
    if (identity == nullptr || engine.identity_ != identity || engine.key_.size() > maxKey) return 0;
    return std::copy(engine.key_.begin(), engine.key_.end(), key) - key;
  }

  static unsigned KeyForClient(SSL* ssl, const char*, char* identity, unsigned maxIdentity, unsigned char* key,
                               unsigned maxKey) {
    const auto& own = Of(Library().SSL_get_rbio(ssl)).identity_;
    if (own.size() >= maxIdentity) return 0;
    std::memcpy(identity, own.c_str(), own.size() + 1);
    return KeyForServer(ssl, identity, key, maxKey);
  }

  // With no certificate to show and no authority to trust, only a pre-shared key can end a handshake.
  static SSL_CTX* MakeContext() {
    const auto& api = Library();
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

  static BIO_METHOD* MakeMethod() {
    const auto& api = Library();
    BIO_METHOD* method = api.BIO_meth_new(BIO_TYPE_SOURCE_SINK, "lane");
    if (method == nullptr) return nullptr;
    api.BIO_meth_set_read(method, Read);
    api.BIO_meth_set_write(method, Write);
    api.BIO_meth_set_ctrl(method, [](BIO*, int command, long, void*) -> long { return command == BIO_CTRL_FLUSH; });
    return method;
  }
};

}  // namespace

void RegisterTls(Napi::Env env, Napi::Object exports) {
  if (!Library().IsUsable()) return;
  exports.Set("TlsEngine", TlsEngine::DefineClass(env, "TlsEngine",
                                                  {TlsEngine::InstanceMethod<&TlsEngine::Handshake>("handshake"),
                                                   TlsEngine::InstanceMethod<&TlsEngine::Decrypt>("decrypt"),
                                                   TlsEngine::InstanceMethod<&TlsEngine::Encrypt>("encrypt"),
                                                   TlsEngine::InstanceMethod<&TlsEngine::Close>("close")}));
}

}  // namespace tensorswap

#else

void tensorswap::RegisterTls(Napi::Env, Napi::Object) {}

#endif
