#include "lane-handler.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "sha256.h"

namespace tensorswap {
namespace {

// A smaller frame costs less to copy than to keep spares for.
constexpr size_t kMinSpareBytes = 16 * 1024;
constexpr size_t kSpareBytes = 3 << 19;
constexpr size_t kMaxSpares = 16;

}  // namespace

napi_value Kept::Value() const {
  napi_value value = nullptr;
  napi_get_reference_value(env_, reference_, &value);
  return value;
}

napi_value LaneHandler::Call(const char* method, std::initializer_list<napi_value> arguments) {
  if (isMuted) throw LaneError{};
  napi_value result = nullptr, error = nullptr;
  const napi_value handler = Value();
  const auto status = napi_call_function(env, handler, Property(handler, method), arguments.size(), arguments.begin(), &result);
  bool hasThrown = false;
  napi_is_exception_pending(env, &hasThrown);
  if (hasThrown && napi_get_and_clear_last_exception(env, &error) == napi_ok) napi_fatal_exception(env, error);
  if (status != napi_ok) throw LaneError{std::string("its handler failed in ") + method};
  return result;
}

napi_value LaneHandler::Number(double value) const {
  napi_value number = nullptr;
  napi_create_double(env, value, &number);
  return number;
}

napi_value LaneHandler::Boolean(bool value) const {
  napi_value boolean = nullptr;
  napi_get_boolean(env, value, &boolean);
  return boolean;
}

// It is null if the object is none, or has no such property.
napi_value LaneHandler::Property(napi_value object, const char* name) const {
  napi_value value = nullptr;
  napi_valuetype type = napi_undefined;
  if (napi_typeof(env, object, &type) != napi_ok || type != napi_object) return nullptr;
  if (napi_get_named_property(env, object, name, &value) != napi_ok) return nullptr;
  return napi_typeof(env, value, &type) == napi_ok && type != napi_undefined ? value : nullptr;
}

Span<uint8_t> LaneHandler::Elements(napi_value array, napi_typedarray_type type, size_t least) const {
  napi_typedarray_type found;
  size_t length = 0;
  void* data = nullptr;
  if (napi_get_typedarray_info(env, array, &found, &length, &data, nullptr, nullptr) != napi_ok || found != type ||
      length < least) {
    throw LaneError{"its handler gave no array of " + Grouped(least) + " elements"};
  }
  return {static_cast<uint8_t*>(data), length};
}

const BlockTable* BlockHandler::Table() {
  const napi_value table = handler_.Call("table");
  const napi_value lengths = handler_.Property(table, "lengths"), digests = handler_.Property(table, "digests");
  if (lengths == nullptr) return nullptr;
  const auto [words, count] = handler_.Elements(lengths, napi_uint32_array, 0);
  table_.lengths = {reinterpret_cast<const uint32_t*>(words), count};
  uint32_t ways = 1;
  napi_get_value_uint32(handler_.env, handler_.Property(table, "hashWays"), &ways);
  table_.hashWays = std::min<size_t>(ways, kMaxHashWays);
  lengths_.emplace(handler_.env, lengths);
  if (digests != nullptr) {
    table_.digests = handler_.Elements(digests, napi_uint8_array, count * kDigestBytes).data;
    digests_.emplace(handler_.env, digests);
  }
  return &table_;
}

uint8_t* BlockHandler::TakeBuffer() {
  const napi_value buffer = handler_.Call("buffer");
  uint8_t* const data = handler_.Elements(buffer, napi_uint8_array, BlockReader::kMaxPayloadBytes).data;
  buffers_.emplace_back(handler_.env, buffer);
  return data;
}

void BlockHandler::Deliver(const BlockFrame& frame) {
  napi_value words = nullptr;
  napi_create_array_with_length(handler_.env, frame.words.size(), &words);
  for (size_t index = 0; index < frame.words.size(); index++) {
    napi_value word = nullptr;
    napi_create_uint32(handler_.env, frame.words[index], &word);
    napi_set_element(handler_.env, words, index, word);
  }
  const napi_value buffer = buffers_.front().Value();
  buffers_.pop_front();
  handler_.Call("frame", {words, buffer, handler_.Number(frame.payload.length), handler_.Boolean(frame.isCoded),
                          handler_.Boolean(frame.isVerified)});
}

uint8_t* RoundHandler::TakeBuffer(size_t length) {
  const napi_value frame = handler_.Call("take", {handler_.Number(length)});
  incoming_ = handler_.Elements(handler_.Property(frame, "bytes"), napi_uint8_array, length).data;
  if (!frames_.try_emplace(incoming_, handler_.env, frame).second) throw LaneError{"its handler gave a buffer twice"};
  return incoming_;
}

void RoundHandler::HandOver(uint8_t* buffer, const char* method) {
  // After a close, the frame stays for DropAll.
  if (handler_.isMuted) throw LaneError{};
  const napi_value frame = frames_.at(buffer).Value();
  frames_.erase(buffer);
  handler_.Call(method, {frame});
}

bool RoundHandler::Drain(FrameQueue& queue) {
  size_t length = 0, bytes = 0;
  for (const auto& [spare, copy] : queue.TakeFrames()) {
    if (spare.data == nullptr) std::memcpy(TakeBuffer(copy.size()), copy.data(), copy.size());
    if (spare.length + copy.size() >= kMinSpareBytes) length = spare.length + copy.size();
    bytes += spare.length + copy.size();
    HandOver(spare.data == nullptr ? incoming_ : spare.data, "frame");
  }
  if (length > 0) Restock(queue, length);
  return bytes >= FrameQueue::kFullBytes;
}

void RoundHandler::Restock(FrameQueue& queue, size_t length) {
  // One frame of another length, such as the last of a round, does not change what is expected.
  if (std::exchange(lastLength_, length) != length) return;
  for (const auto spare : queue.RecallAllBut(length)) HandOver(spare.data, "drop");
  while (frames_.size() < std::min(kMaxSpares, kSpareBytes / length + 1)) queue.Offer({TakeBuffer(length), length});
}

void RoundHandler::DropAll() {
  while (!frames_.empty()) HandOver(frames_.begin()->first, "drop");
}

}  // namespace tensorswap
