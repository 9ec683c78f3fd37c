// TLS 1.3 under a pre-shared key, on a socket that does not block. OpenSSL does the handshake and the records. One
// system call moves many records, through buffers that are small enough to stay in the processor's cache.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "lane-reader.h"
#include "openssl.h"

#ifdef TENSORSWAP_HAS_OPENSSL

namespace tensorswap {

struct TlsOptions {
  // A connected socket, which the TlsSocket closes.
  int fd;
  bool isServer;
  std::string identity;
  std::vector<uint8_t> key;
  // What has already been read from the socket.
  std::vector<uint8_t> hello;
};

// One thread may use it at a time. Every failure is a LaneError, after which it must not be used.
class TlsSocket {
 public:
  // How much is received or sent at once. It holds a round's chunk of 256 KiB together with its heading.
  static constexpr size_t kPieceBytes = 272 * 1024;

  static bool IsAvailable();

  explicit TlsSocket(TlsOptions options);
  TlsSocket(const TlsSocket&) = delete;
  ~TlsSocket();

  int fd() const { return options_.fd; }
  bool IsOpen() const { return isOpen_; }
  // Whether the other end has closed the connection.
  bool IsAtEnd() const { return isAtEnd_; }

  // Reads up to a piece, and returns how much came. All earlier input must have been used.
  size_t Receive();
  // Whether Receive would give bytes now.
  bool HasMore() const;
  // Takes the handshake as far as the input allows.
  void Shake();
  // Returns 0 once the input holds no further whole record.
  size_t Decrypt(Span<uint8_t> into);

  // Returns how many of the bytes it took, which is 0 if a whole piece is waiting for Flush.
  size_t Encrypt(Span<const uint8_t> plain);
  // Returns whether the kernel has taken all of the output.
  bool Flush();
  bool HasOutput() const { return outputEnd_ > 0; }
  void ShutDown();

 private:
  TlsOptions options_;
  SSL* ssl_ = nullptr;
  bool isOpen_ = false, isAtEnd_ = false;
  // Neither is cleared, so that pages which are never used take no memory.
  std::unique_ptr<uint8_t[]> received_, output_;
  Span<const uint8_t> input_{};
  size_t outputStart_ = 0, outputEnd_ = 0;

  void Begin();
  void FailUnlessHungry(int result);
  [[noreturn]] static void Fail(std::string problem);

  static TlsSocket& Of(BIO* bio);
  static int ReadInput(BIO* bio, char* into, int wanted);
  static int WriteOutput(BIO* bio, const char* bytes, int length);
  static unsigned KeyForServer(SSL* ssl, const char* identity, unsigned char* key, unsigned maxKey);
  static unsigned KeyForClient(SSL* ssl, const char* hint, char* identity, unsigned maxIdentity, unsigned char* key,
                               unsigned maxKey);
  static SSL_CTX* MakeContext();
  static BIO_METHOD* MakeMethod();
};

}  // namespace tensorswap

#endif
