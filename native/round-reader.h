// Cuts a lane's bytes into a group's frames, each of which starts with its whole length. Its twin is
// FrameConnection.push in src/group/frame-connection.ts.
#pragma once

#include <deque>
#include <mutex>
#include <vector>

#include "lane-reader.h"

namespace tensorswap {

class RoundSink {
 public:
  virtual ~RoundSink() = default;
  // Room for the next frame, of exactly this length.
  virtual uint8_t* TakeBuffer(size_t length) = 0;
  // The last buffer now holds its frame.
  virtual void Deliver() = 0;
  virtual bool IsFull() { return false; }
};

class RoundReader : public LaneReader {
 public:
  static constexpr size_t kMinFrameBytes = 24;
  static constexpr size_t kMaxFrameBytes = 1 << 20;

  explicit RoundReader(RoundSink& sink) : sink_(sink) {}

  Span<uint8_t> Space() override { return space_; }
  void Filled(size_t count) override;
  bool IsFull() override { return sink_.IsFull(); }

 private:
  RoundSink& sink_;
  uint8_t length_[sizeof(uint32_t)];
  Span<uint8_t> space_{length_, sizeof length_};
  bool isInFrame_ = false;
};

// Takes frames from a LaneThread to their owner. That thread cannot ask the owner for a buffer, so the owner offers
// spare ones ahead of need. A frame that finds no spare of its length is kept in a copy, and the lane does not wait.
class FrameQueue : public RoundSink {
 public:
  // The lane stops reading while its owner is this far behind.
  static constexpr size_t kFullBytes = 1 << 20;

  struct Frame {
    // The spare that holds the frame. If its data is null, `copy` does.
    Span<uint8_t> spare{};
    std::vector<uint8_t> copy;
  };

  // The owner's calls. A spare must stay alive until it comes back from one of the other two.
  void Offer(Span<uint8_t> spare);
  // Takes back the unused spares of every length but this one.
  std::vector<Span<uint8_t>> RecallAllBut(size_t length);
  std::deque<Frame> TakeFrames();

  uint8_t* TakeBuffer(size_t length) override;
  void Deliver() override;
  bool IsFull() override;

 private:
  Frame incoming_;
  // The mutex guards the rest.
  std::mutex mutex_;
  std::vector<Span<uint8_t>> spares_;
  std::deque<Frame> frames_;
  size_t waitingBytes_ = 0;
};

}  // namespace tensorswap
