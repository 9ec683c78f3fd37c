#include "lane.h"

#ifdef TENSORSWAP_HAS_OPENSSL
#include <utility>

namespace tensorswap {

Lane::Lane(TlsOptions options, LaneReader& reader, size_t turnBytes)
    : socket_(std::move(options)), reader_(reader), turnBytes_(turnBytes) {}

void Lane::Queue(const std::vector<Span<const uint8_t>>& pieces) {
  const std::lock_guard lock(mutex_);
  queued_.insert(queued_.end(), pieces.begin(), pieces.end());
}

void Lane::Finish() {
  const std::lock_guard lock(mutex_);
  isFinishing_ = true;
}

LaneNews Lane::TakeNews() {
  const std::lock_guard lock(mutex_);
  return std::exchange(news_, {});
}

size_t Lane::TakeSentPieces() {
  const std::lock_guard lock(mutex_);
  return std::exchange(news_.sentPieces, 0);
}

bool Lane::HasNews() {
  const std::lock_guard lock(mutex_);
  return news_.hasOpened || news_.heardBytes > 0 || news_.sentPieces > 0 || news_.end;
}

void Lane::Turn() {
  if (hasEnded_) return;
  try {
    Receive();
  } catch (const LaneError& error) {
    End(error);
  }
  Send();
}

void Lane::Receive() {
  if (hasInput_ && !UseInput()) return;
  bool isIdle = false;
  for (size_t bytes = 0; !isIdle && !hasEnded_ && bytes < turnBytes_ && !reader_.IsFull();) {
    const size_t count = socket_.Receive();
    bytes += count;
    if (count > 0 && !UseInput()) return;
    if (socket_.IsAtEnd()) throw LaneError{};
    // A turn that ends with the socket empty is followed by no other, so it has to know.
    isIdle = count < TlsSocket::kPieceBytes || (bytes >= turnBytes_ && !socket_.HasMore());
  }
  if (isIdle) reader_.Idle();
  const std::lock_guard lock(mutex_);
  news_.isIdle = isIdle;
}

// Returns false if it has ended the handshake. What input is left is then for the next turn.
bool Lane::UseInput() {
  hasInput_ = false;
  if (!socket_.IsOpen()) {
    socket_.Shake();
    hasInput_ = socket_.IsOpen();
    const std::lock_guard lock(mutex_);
    news_.hasOpened = hasInput_;
    return !hasInput_;
  }
  for (;;) {
    const auto space = reader_.Space();
    const size_t count = socket_.Decrypt(space);
    if (count == 0) break;
    {
      const std::lock_guard lock(mutex_);
      news_.heardBytes += count;
    }
    reader_.Filled(count);
    if (hasEnded_ || count < space.length) break;
  }
  if (socket_.IsAtEnd()) throw LaneError{};
  return true;
}

void Lane::Send() {
  if (hasEnded_) return;
  try {
    // Each pass sends what the one before has encrypted.
    while (socket_.Flush()) {
      std::unique_lock lock(mutex_);
      news_.sentPieces += std::exchange(encryptedPieces_, 0);
      sending_.insert(sending_.end(), queued_.begin(), queued_.end());
      queued_.clear();
      const bool isFinishing = isFinishing_;
      lock.unlock();
      if (!socket_.IsOpen() || isShutDown_) return;
      if (sending_.empty()) {
        isShutDown_ = isFinishing;
        if (isFinishing) socket_.ShutDown();
        return;
      }
      Encrypt();
    }
  } catch (const LaneError& error) {
    // The reader may be the caller, so it is not asked to settle.
    hasEnded_ = true;
    const std::lock_guard lock(mutex_);
    news_.end = error;
  }
}

void Lane::Encrypt() {
  while (!sending_.empty()) {
    auto& piece = sending_.front();
    const size_t count = piece.length == 0 ? 0 : socket_.Encrypt(piece);
    piece = {piece.data + count, piece.length - count};
    if (piece.length > 0) return;
    sending_.pop_front();
    encryptedPieces_++;
  }
}

// Frames that came whole before the end are still delivered, and a fault in one of them is the earlier cause.
void Lane::End(LaneError error) {
  try {
    reader_.Settle();
  } catch (const LaneError& earlier) {
    error = earlier;
  }
  hasEnded_ = true;
  const std::lock_guard lock(mutex_);
  if (!news_.end) news_.end = std::move(error);
}

}  // namespace tensorswap

#endif
