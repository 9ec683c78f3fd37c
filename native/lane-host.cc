#include "lane-host.h"

#ifdef TENSORSWAP_HAS_OPENSSL
#include <algorithm>
#include <utility>

namespace tensorswap {
namespace {

// A round's answers wait for the end of a turn, so its turns are short.
constexpr size_t kBlockTurnBytes = 2 << 20, kRoundTurnBytes = 512 * 1024;
constexpr size_t kMaxLaneThreads = 8;

std::shared_ptr<LaneThread> ThreadFor(LaneKind kind) {
  if (kind != LaneKind::kRoundsOnThread) return nullptr;
  // One core is left for the owner.
  return LaneThread::Share(std::clamp<size_t>(uv_available_parallelism() - 1, 1, kMaxLaneThreads));
}

std::unique_ptr<LaneReader> ReaderFor(LaneKind kind, BlockSink& blocks, RoundSink& rounds) {
  if (kind == LaneKind::kBlocks) return std::make_unique<BlockReader>(blocks);
  return std::make_unique<RoundReader>(rounds);
}

template <typename Handle>
LaneHost& HostOf(Handle* handle) {
  return *static_cast<LaneHost*>(handle->data);
}

}  // namespace

LaneHost::Parts::Parts(napi_env env, TlsOptions options, LaneKind kind, napi_value object)
    : handler(env, object),
      thread(ThreadFor(kind)),
      reader(ReaderFor(kind, blocks, thread ? static_cast<RoundSink&>(queue) : rounds)),
      lane(std::move(options), *reader, kind == LaneKind::kBlocks ? kBlockTurnBytes : kRoundTurnBytes) {}

std::shared_ptr<LaneHost> LaneHost::Start(napi_env env, TlsOptions options, LaneKind kind, napi_value handler) {
  const auto shared = std::make_shared<LaneHost>();
  LaneHost& host = *shared;
  host.self_ = shared;
  host.parts_ = std::make_unique<Parts>(env, std::move(options), kind, handler);
  uv_loop_t* loop = nullptr;
  napi_value name = nullptr;
  napi_get_uv_event_loop(env, &loop);
  napi_create_string_utf8(env, "Lane", NAPI_AUTO_LENGTH, &name);
  napi_async_init(env, handler, name, &host.context_);
  // A worker that is stopped waits for the lane to close, before it frees the memory that a LaneThread may be using.
  const auto stop = [](napi_async_cleanup_hook_handle, void* host) { static_cast<LaneHost*>(host)->Close({}); };
  napi_add_async_cleanup_hook(env, stop, &host, &host.cleanup_);

  host.signal_.data = host.poll_.data = &host;
  uv_async_init(loop, &host.signal_, [](uv_async_t* signal) { HostOf(signal).Turn(true); });
  host.openHandles_ = 1;
  if (const auto& thread = host.parts_->thread) {
    host.idOnThread_ = thread->Add(host.parts_->lane, [&host] { uv_async_send(&host.signal_); });
  } else if (const int error = uv_poll_init(loop, &host.poll_, host.parts_->lane.fd())) {
    host.Close({"", -error});
  } else {
    host.isPolling_ = true;
    host.openHandles_++;
    host.Watch();
  }
  return shared;
}

size_t LaneHost::Write(const std::vector<Span<const uint8_t>>& pieces) {
  if (end_) return 0;
  parts_->lane.Queue(pieces);
  Push();
  return isPolling_ ? parts_->lane.TakeSentPieces() : 0;
}

void LaneHost::Finish() {
  if (end_) return;
  parts_->lane.Finish();
  Push();
  if (parts_->lane.HasNews()) uv_async_send(&signal_);
}

void LaneHost::Push() {
  if (!isPolling_) return parts_->thread->Wake();
  parts_->lane.Send();
  if (!isInTurn_) Watch();
}

// The promises and ticks that the handler starts run as the scope closes.
template <typename Work>
void LaneHost::InScope(Work work) {
  const napi_env env = parts_->handler.env;
  napi_handle_scope handles = nullptr;
  napi_callback_scope callbacks = nullptr;
  napi_open_handle_scope(env, &handles);
  napi_open_callback_scope(env, parts_->handler.Value(), context_, &callbacks);
  try {
    work();
  } catch (const LaneError& error) {
    Close(error);
  }
  napi_close_callback_scope(env, callbacks);
  napi_close_handle_scope(env, handles);
}

void LaneHost::Turn(bool mayRead) {
  if (end_) return;
  isInTurn_ = true;
  InScope([&] {
    if (isPolling_ && mayRead) parts_->lane.Turn();
    else if (isPolling_) parts_->lane.Send();
    TellNews();
  });
  isInTurn_ = false;
  if (isPolling_ && !end_) Watch();
}

void LaneHost::TellNews() {
  LaneHandler& handler = parts_->handler;
  // The news is taken before the frames, so that no frame is left behind an end.
  const LaneNews news = parts_->lane.TakeNews();
  isOpen_ |= news.hasOpened;
  if (news.hasOpened) handler.Call("open");
  if (parts_->thread && isOpen_ && parts_->rounds.Drain(parts_->queue)) parts_->thread->Wake();
  if (news.heardBytes > 0 || (news.isIdle && isOpen_)) {
    handler.Call("heard", {handler.Number(news.heardBytes), handler.Boolean(news.isIdle)});
  }
  if (news.sentPieces > 0) handler.Call("sent", {handler.Number(news.sentPieces)});
  if (news.end) Close(*news.end);
}

void LaneHost::Watch() {
  Lane& lane = parts_->lane;
  if (lane.IsDue() || lane.HasEnded()) uv_async_send(&signal_);
  const int events = UV_READABLE | (lane.WantsToWrite() ? UV_WRITABLE : 0);
  // Each change costs two system calls.
  if (std::exchange(events_, events) == events) return;
  uv_poll_start(&poll_, events, [](uv_poll_t* poll, int status, int ready) {
    // libuv stops watching a socket that has an error. A read then gives the error's number.
    if (status < 0) HostOf(poll).events_ = 0;
    HostOf(poll).Turn(status < 0 || (ready & UV_READABLE) != 0);
  });
}

// The parts stay until the handles have closed, which is in a later phase of the loop, so a turn may still be running.
void LaneHost::Close(LaneError end) {
  if (end_) return;
  end_ = std::move(end);
  parts_->handler.isMuted = true;
  if (parts_->thread) parts_->thread->Remove(idOnThread_);
  parts_->lane.Stop();
  const auto closed = [](uv_handle_t* handle) { HostOf(handle).HandleClosed(); };
  uv_close(reinterpret_cast<uv_handle_t*>(&signal_), closed);
  if (isPolling_) uv_close(reinterpret_cast<uv_handle_t*>(&poll_), closed);
}

void LaneHost::HandleClosed() {
  if (--openHandles_ > 0) return;
  LaneHandler& handler = parts_->handler;
  const napi_env env = handler.env;
  handler.isMuted = false;
  InScope([&] {
    char name[64];
    const std::string problem = end_->number != 0 ? uv_err_name_r(-end_->number, name, sizeof name) : end_->problem;
    napi_value text = nullptr;
    napi_create_string_utf8(env, problem.data(), problem.size(), &text);
    parts_->rounds.DropAll();
    handler.Call("closed", {text, handler.Boolean(end_->isViolation)});
  });
  napi_handle_scope handles = nullptr;
  napi_open_handle_scope(env, &handles);
  napi_async_destroy(env, context_);
  parts_.reset();
  napi_close_handle_scope(env, handles);
  napi_remove_async_cleanup_hook(cleanup_);
  self_.reset();
}

}  // namespace tensorswap

#endif
