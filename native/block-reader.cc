#include "block-reader.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "sha256.h"

namespace tensorswap {
namespace {

constexpr unsigned kPlainBlocks = 1, kCodedBlocks = 2, kPause = 3;
constexpr uint8_t kIsFollowed = 1;
constexpr size_t kWordsOfCodedBlock = 3;
constexpr uint32_t kPlainMethod = 0;
constexpr size_t kWholeBlocksOfFrame = 2;

// What all of this thread's readers have gathered. It is bounded as one reader's is, however many lanes there are.
thread_local size_t threadBytes = 0;

[[noreturn]] void Malformed(const std::string& problem) { throw LaneError{"a frame " + problem, 0, true}; }

}  // namespace

BlockReader::~BlockReader() { threadBytes -= gatheredBytes_; }

void BlockReader::Filled(size_t count) {
  space_ = {space_.data + count, space_.length - count};
  while (space_.length == 0) {
    if (stage_ == Stage::kFixed) ReadFixed();
    else if (stage_ == Stage::kEntries) ReadEntries();
    else EndFrame();
  }
}

void BlockReader::ReadFixed() {
  const uint32_t kind = fixed_[0], count = WordAt(fixed_) >> 16, payloadBytes = WordAt(fixed_ + 4);
  isFollowed_ = fixed_[1] == kIsFollowed;
  if (fixed_[1] > kIsFollowed) Malformed("has the unknown flags " + std::to_string(fixed_[1]));
  if (kind == kPause && count == 0 && payloadBytes == 0) {
    space_ = {fixed_, kFixedBytes};
    return Settle();
  }
  if (kind != kPlainBlocks && kind != kCodedBlocks) Malformed("is of the unknown kind " + std::to_string(kind));
  if (count == 0 || count > kMaxBlocks) Malformed("has " + Grouped(count) + " blocks");
  if (payloadBytes > kMaxPayloadBytes) Malformed("has " + Grouped(payloadBytes) + " bytes");
  frame_ = {};
  frame_.isCoded = kind == kCodedBlocks;
  frame_.payload.length = payloadBytes;
  entries_.resize(sizeof(uint32_t) * count * (frame_.isCoded ? kWordsOfCodedBlock : 1));
  stage_ = Stage::kEntries;
  space_ = {entries_.data(), entries_.size()};
}

void BlockReader::ReadEntries() {
  if (table_ == nullptr) table_ = sink_.Table();
  if (table_ == nullptr) Malformed("came before anything was wanted");
  auto& words = frame_.words;
  for (size_t at = 0; at < entries_.size(); at += sizeof(uint32_t)) words.push_back(WordAt(&entries_[at]));
  uint64_t plainBytes = 0, sentBytes = 0;
  bool fits = true;
  for (size_t at = 0; at < words.size(); at += frame_.isCoded ? kWordsOfCodedBlock : 1) {
    if (words[at] >= table_->lengths.length) Malformed("names a block that the model lacks");
    const uint32_t plain = table_->lengths.data[words[at]], sent = frame_.isCoded ? words[at + 1] : plain;
    fits &= frame_.isCoded && words[at + 2] != kPlainMethod ? sent < plain : sent == plain;
    plainBytes += plain;
    sentBytes += sent;
  }
  if (sentBytes != frame_.payload.length || !fits) Malformed("is not as long as its blocks");
  if (plainBytes > kMaxPayloadBytes) Malformed("stands for " + Grouped(plainBytes) + " bytes");
  frame_.payload.data = sink_.TakeBuffer();
  stage_ = Stage::kPayload;
  space_ = frame_.payload;
}

void BlockReader::EndFrame() {
  stage_ = Stage::kFixed;
  space_ = {fixed_, kFixedBytes};
  isMoreDue_ = isFollowed_;
  if (frame_.isCoded || table_->digests == nullptr) {
    Settle();
    return sink_.Deliver(frame_);
  }
  for (const uint32_t block : frame_.words) longestBytes_ = std::max<size_t>(longestBytes_, table_->lengths.data[block]);
  gatheredBytes_ += frame_.payload.length;
  threadBytes += frame_.payload.length;
  gathered_.push_back(std::move(frame_));
  // With one frame more, a block too many would take a whole pass of its own.
  const size_t ways = table_->hashWays;
  const bool isEnough = gatheredBytes_ + kWholeBlocksOfFrame * longestBytes_ > ways * longestBytes_;
  const bool isTooMuch = gathered_.size() >= ways || threadBytes >= ways * kMaxPayloadBytes / kWholeBlocksOfFrame;
  if (isEnough || isTooMuch) Settle();
}

void BlockReader::Idle() {
  if (!isMoreDue_) Settle();
}

void BlockReader::Settle() {
  if (gathered_.empty()) return;
  Verify();
  threadBytes -= gatheredBytes_;
  gatheredBytes_ = longestBytes_ = 0;
  for (const BlockFrame& frame : std::exchange(gathered_, {})) sink_.Deliver(frame);
}

void BlockReader::Verify() {
  Blocks blocks;
  for (const BlockFrame& frame : gathered_) {
    const uint8_t* next = frame.payload.data;
    for (const uint32_t block : frame.words) {
      blocks.push_back({next, table_->lengths.data[block]});
      next += blocks.back().length;
    }
  }
  std::vector<uint8_t> digests(blocks.size() * kDigestBytes);
  HashBlocks(blocks, digests.data());
  const uint8_t* found = digests.data();
  for (BlockFrame& frame : gathered_) {
    frame.isVerified = true;
    for (const uint32_t block : frame.words) {
      frame.isVerified &= std::memcmp(found, table_->digests + block * kDigestBytes, kDigestBytes) == 0;
      found += kDigestBytes;
    }
  }
}

}  // namespace tensorswap
