#include "round-reader.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace tensorswap {

void RoundReader::Filled(size_t count) {
  space_ = {space_.data + count, space_.length - count};
  if (space_.length > 0) return;
  if (isInFrame_) {
    isInFrame_ = false;
    space_ = {length_, sizeof length_};
    return sink_.Deliver();
  }
  const size_t length = WordAt(length_);
  if (length < kMinFrameBytes || length > kMaxFrameBytes) {
    throw LaneError{"a frame has " + Grouped(length) + " bytes, and the limits are " + Grouped(kMinFrameBytes) + " and " +
                        Grouped(kMaxFrameBytes),
                    0, true};
  }
  uint8_t* const frame = sink_.TakeBuffer(length);
  std::memcpy(frame, length_, sizeof length_);
  isInFrame_ = true;
  space_ = {frame + sizeof length_, length - sizeof length_};
}

void FrameQueue::Offer(Span<uint8_t> spare) {
  const std::lock_guard lock(mutex_);
  spares_.push_back(spare);
}

std::vector<Span<uint8_t>> FrameQueue::RecallAllBut(size_t length) {
  const std::lock_guard lock(mutex_);
  const auto first = std::partition(spares_.begin(), spares_.end(), [&](auto spare) { return spare.length == length; });
  std::vector<Span<uint8_t>> recalled(first, spares_.end());
  spares_.erase(first, spares_.end());
  return recalled;
}

std::deque<FrameQueue::Frame> FrameQueue::TakeFrames() {
  const std::lock_guard lock(mutex_);
  waitingBytes_ = 0;
  return std::exchange(frames_, {});
}

uint8_t* FrameQueue::TakeBuffer(size_t length) {
  incoming_ = {};
  {
    const std::lock_guard lock(mutex_);
    const auto found = std::find_if(spares_.begin(), spares_.end(), [&](auto spare) { return spare.length == length; });
    if (found != spares_.end()) {
      incoming_.spare = *found;
      spares_.erase(found);
      return incoming_.spare.data;
    }
  }
  incoming_.copy.resize(length);
  return incoming_.copy.data();
}

void FrameQueue::Deliver() {
  const std::lock_guard lock(mutex_);
  waitingBytes_ += incoming_.spare.length + incoming_.copy.size();
  frames_.push_back(std::move(incoming_));
}

bool FrameQueue::IsFull() {
  const std::lock_guard lock(mutex_);
  return waitingBytes_ >= kFullBytes;
}

}  // namespace tensorswap
