// Cuts a lane's bytes into frames of blocks, and hashes the blocks. Its twin is FrameReader in src/lane/frames.ts, and
// docs/formats/protocol.md has the format.
#pragma once

#include <deque>
#include <vector>

#include "lane-reader.h"

namespace tensorswap {

struct BlockTable {
  Span<const uint32_t> lengths;
  // A SHA-256 for each block. It is null if the sink is to check the blocks itself.
  const uint8_t* digests;
  // Frames are gathered until they have this many blocks to hash side by side.
  size_t hashWays;
};

struct BlockFrame {
  bool isCoded = false;
  // Each block's number. In a coded frame, each is followed by the block's coded length and its method.
  std::vector<uint32_t> words;
  Span<uint8_t> payload{};
  // Whether every block has been hashed, and has matched.
  bool isVerified = false;
};

class BlockSink {
 public:
  virtual ~BlockSink() = default;
  // Null while no frame is expected. Once there is a table, it stays the same.
  virtual const BlockTable* Table() = 0;
  // Room for one payload, of kMaxPayloadBytes.
  virtual uint8_t* TakeBuffer() = 0;
  // Frames come in the order in which their buffers were taken.
  virtual void Deliver(const BlockFrame& frame) = 0;
};

class BlockReader : public LaneReader {
 public:
  static constexpr size_t kMaxPayloadBytes = 2 << 20;
  static constexpr size_t kMaxBlocks = 4096;

  // It stays on the thread that makes it.
  explicit BlockReader(BlockSink& sink) : sink_(sink) {}
  ~BlockReader() override;

  Span<uint8_t> Space() override { return space_; }
  void Filled(size_t count) override;
  // Gathered frames wait for more only if their sender has promised another at once.
  void Idle() override;
  void Settle() override;

 private:
  static constexpr size_t kFixedBytes = 8;

  BlockSink& sink_;
  const BlockTable* table_ = nullptr;
  enum class Stage { kFixed, kEntries, kPayload } stage_ = Stage::kFixed;
  uint8_t fixed_[kFixedBytes];
  std::vector<uint8_t> entries_;
  Span<uint8_t> space_{fixed_, kFixedBytes};
  BlockFrame frame_;
  // Whether the latest whole frame, and the one being read, have said that another follows at once.
  bool isMoreDue_ = false, isFollowed_ = false;
  std::deque<BlockFrame> gathered_;
  size_t gatheredBytes_ = 0, longestBytes_ = 0;

  void ReadFixed();
  void ReadEntries();
  void EndFrame();
  void Verify();
};

}  // namespace tensorswap
