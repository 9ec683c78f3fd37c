// A lane's JavaScript handler, and the sinks that pass frames to it. This uses Node-API's C calls, which fail quietly
// when their worker is being stopped. The caller opens the scopes.
#pragma once

#include <node_api.h>

#include <initializer_list>
#include <map>
#include <optional>

#include "block-reader.h"
#include "round-reader.h"

namespace tensorswap {

// Keeps a JavaScript object alive.
class Kept {
 public:
  Kept(napi_env env, napi_value object) : env_(env) { napi_create_reference(env, object, 1, &reference_); }
  Kept(const Kept&) = delete;
  ~Kept() { napi_delete_reference(env_, reference_); }
  napi_value Value() const;

 private:
  napi_env env_;
  napi_ref reference_ = nullptr;
};

class LaneHandler {
 public:
  LaneHandler(napi_env env, napi_value handler) : env(env), handler_(env, handler) {}

  const napi_env env;
  // Once it is set, Call throws instead, which unwinds the lane's loop.
  bool isMuted = false;

  napi_value Value() const { return handler_.Value(); }
  // What the method throws is an uncaught exception of its thread, and the call then throws a LaneError.
  napi_value Call(const char* method, std::initializer_list<napi_value> arguments = {});
  napi_value Number(double value) const;
  napi_value Boolean(bool value) const;
  napi_value Property(napi_value object, const char* name) const;
  // The memory of a typed array. It throws a LaneError unless that is of this type and has at least this length.
  Span<uint8_t> Elements(napi_value array, napi_typedarray_type type, size_t least) const;

 private:
  Kept handler_;
};

class BlockHandler : public BlockSink {
 public:
  explicit BlockHandler(LaneHandler& handler) : handler_(handler) {}

  const BlockTable* Table() override;
  uint8_t* TakeBuffer() override;
  void Deliver(const BlockFrame& frame) override;

 private:
  LaneHandler& handler_;
  BlockTable table_{};
  std::optional<Kept> lengths_, digests_;
  std::deque<Kept> buffers_;
};

class RoundHandler : public RoundSink {
 public:
  explicit RoundHandler(LaneHandler& handler) : handler_(handler) {}

  // For a lane that the handler's own thread drives.
  uint8_t* TakeBuffer(size_t length) override;
  void Deliver() override { HandOver(incoming_, "frame"); }
  // For a lane on a LaneThread: delivers the queue's frames, and offers it spares for more of the same length.
  // Returns whether the queue was full, in which case that thread has to be woken.
  bool Drain(FrameQueue& queue);
  // Hands back the buffers that got no frame. The lane must have no driver.
  void DropAll();

 private:
  LaneHandler& handler_;
  // The frames that the handler has given, by their memory.
  std::map<uint8_t*, Kept> frames_;
  uint8_t* incoming_ = nullptr;
  size_t lastLength_ = 0;

  void Restock(FrameQueue& queue, size_t length);
  void HandOver(uint8_t* buffer, const char* method);
};

}  // namespace tensorswap
