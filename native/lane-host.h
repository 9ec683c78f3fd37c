// Runs a lane in a JavaScript thread's event loop, and tells its handler what happens.
#pragma once

#include <uv.h>

#include "lane-handler.h"
#include "lane-thread.h"

#ifdef TENSORSWAP_HAS_OPENSSL

namespace tensorswap {

enum class LaneKind { kBlocks, kRounds, kRoundsOnThread, kLast = kRoundsOnThread };

// It keeps itself alive until it has closed. The handler is never called from inside one of these methods.
class LaneHost {
 public:
  static std::shared_ptr<LaneHost> Start(napi_env env, TlsOptions options, LaneKind kind, napi_value handler);

  size_t Write(const std::vector<Span<const uint8_t>>& pieces);
  void Finish();
  void Close(LaneError end);

 private:
  // All that goes when the lane has closed, even if JavaScript still holds its object.
  struct Parts {
    Parts(napi_env env, TlsOptions options, LaneKind kind, napi_value handler);

    LaneHandler handler;
    BlockHandler blocks{handler};
    RoundHandler rounds{handler};
    FrameQueue queue;
    // Null if the event loop drives the lane.
    std::shared_ptr<LaneThread> thread;
    std::unique_ptr<LaneReader> reader;
    Lane lane;
  };

  std::shared_ptr<LaneHost> self_;
  std::unique_ptr<Parts> parts_;
  napi_async_context context_ = nullptr;
  napi_async_cleanup_hook_handle cleanup_ = nullptr;
  // The signal brings news from a LaneThread, or starts a turn that the socket would not.
  uv_async_t signal_;
  uv_poll_t poll_;
  int openHandles_ = 0, events_ = 0;
  bool isPolling_ = false, isOpen_ = false, isInTurn_ = false;
  uint64_t idOnThread_ = 0;
  std::optional<LaneError> end_;

  template <typename Work>
  void InScope(Work work);
  void Turn(bool mayRead);
  void TellNews();
  void Push();
  void Watch();
  void HandleClosed();
};

}  // namespace tensorswap

#endif
