// A lane's loop: receive, decrypt and cut into frames; encrypt and send. It knows nothing of Node.
//
// A lane has an owner, which queues writes and takes the news, and a driver, which waits on the socket and does the
// work. They are one JavaScript thread, or that thread and a LaneThread.
#pragma once

#include <deque>
#include <mutex>
#include <optional>

#include "tls-socket.h"

#ifdef TENSORSWAP_HAS_OPENSSL

namespace tensorswap {

// What has happened since the owner last asked.
struct LaneNews {
  bool hasOpened = false;
  // Plain bytes, which may be part of a frame.
  size_t heardBytes = 0;
  // Whether the socket had no more after them.
  bool isIdle = false;
  // Pieces that the kernel has taken.
  size_t sentPieces = 0;
  // It has no problem and no number if the other end closed the lane.
  std::optional<LaneError> end;
};

class Lane {
 public:
  // After `turnBytes`, the driver gets to do other work.
  Lane(TlsOptions options, LaneReader& reader, size_t turnBytes);

  // The owner's calls. A piece must stay as it is until the news counts it, or the lane has no driver any more.
  void Queue(const std::vector<Span<const uint8_t>>& pieces);
  // Closes the sending half once all that is queued has gone.
  void Finish();
  LaneNews TakeNews();
  size_t TakeSentPieces();
  bool HasNews();

  // The driver's calls. They do nothing after the end. The reader may call Send, and the owner's calls.
  // A turn that ends the handshake stops there, so that the owner hears of it before any frame.
  void Turn();
  void Send();
  // Ends the lane with no news, also from inside the reader.
  void Stop() { hasEnded_ = true; }
  int fd() const { return socket_.fd(); }
  bool HasEnded() const { return hasEnded_; }
  // Whether a turn has work to do even though the socket has no new bytes.
  bool IsDue() const { return !hasEnded_ && hasInput_; }
  bool WantsToRead() { return !hasEnded_ && !reader_.IsFull(); }
  bool WantsToWrite() const { return !hasEnded_ && socket_.HasOutput(); }

 private:
  TlsSocket socket_;
  LaneReader& reader_;
  const size_t turnBytes_;
  std::deque<Span<const uint8_t>> sending_;
  size_t encryptedPieces_ = 0;
  bool hasInput_ = true, isShutDown_ = false, hasEnded_ = false;

  // The mutex guards these three.
  std::mutex mutex_;
  std::vector<Span<const uint8_t>> queued_;
  bool isFinishing_ = false;
  LaneNews news_;

  void Receive();
  bool UseInput();
  void Encrypt();
  void End(LaneError error);
};

}  // namespace tensorswap

#endif
