// Sinks for a lane's readers that check all that they are given. Their buffers are of exactly the promised size.
#pragma once

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <random>

#include "../../../native/block-reader.h"
#include "../../../native/round-reader.h"
#include "../../../native/sha256.h"

#define CHECK(condition)                                                        \
  do {                                                                          \
    if (!(condition)) {                                                         \
      std::fprintf(stderr, "%s:%d: not %s\n", __FILE__, __LINE__, #condition);  \
      std::abort();                                                             \
    }                                                                           \
  } while (false)

namespace fuzz {

using namespace tensorswap;
using Bytes = std::vector<uint8_t>;

struct Model {
  std::vector<uint32_t> lengths{1, 55, 56, 63, 64, 65, 300, 4096, 16383, 16385, 70000, 1 << 20};
  std::vector<Bytes> blocks;
  Bytes digests;
  BlockTable table;

  Model() {
    std::mt19937 random(1);
    Blocks spans;
    for (const uint32_t length : lengths) {
      for (auto& byte : blocks.emplace_back(length)) byte = random();
      spans.push_back({blocks.back().data(), length});
    }
    digests.resize(lengths.size() * kDigestBytes);
    HashBlocks(spans, digests.data());
    table = {{lengths.data(), lengths.size()}, digests.data(), 1};
  }
};

inline const Model& TheModel() {
  static const Model model;
  return model;
}

inline void Append(Bytes& to, uint32_t word) {
  for (int shift = 0; shift < 32; shift += 8) to.push_back(word >> shift);
}

// Writes each frame out again, so that the result can be compared with what was sent.
struct CheckedBlocks : BlockSink {
  std::deque<std::unique_ptr<uint8_t[]>> buffers;
  Bytes delivered;
  BlockTable table = TheModel().table;

  const BlockTable* Table() override { return &table; }
  uint8_t* TakeBuffer() override { return buffers.emplace_back(new uint8_t[BlockReader::kMaxPayloadBytes]).get(); }

  void Deliver(const BlockFrame& frame) override {
    CHECK(frame.payload.data == buffers.front().get());
    Bytes plain;
    for (size_t at = 0; at < frame.words.size(); at += frame.isCoded ? 3 : 1) {
      const Bytes& block = TheModel().blocks.at(frame.words[at]);
      plain.insert(plain.end(), block.begin(), block.end());
    }
    CHECK(plain.size() <= BlockReader::kMaxPayloadBytes);
    const Bytes payload(frame.payload.data, frame.payload.data + frame.payload.length);
    CHECK(frame.isVerified == (!frame.isCoded && payload == plain));
    Append(delivered, frame.isCoded ? 2 | frame.words.size() / 3 << 16 : 1 | frame.words.size() << 16);
    Append(delivered, payload.size());
    for (const uint32_t word : frame.words) Append(delivered, word);
    delivered.insert(delivered.end(), payload.begin(), payload.end());
    buffers.pop_front();
  }
};

struct CheckedRounds : RoundSink {
  Bytes incoming, delivered;

  uint8_t* TakeBuffer(size_t length) override { return (incoming = Bytes(length)).data(); }
  void Deliver() override { Take(incoming); }

  void Take(const Bytes& frame) {
    CHECK(frame.size() >= RoundReader::kMinFrameBytes && frame.size() <= RoundReader::kMaxFrameBytes);
    CHECK(WordAt(frame.data()) == frame.size());
    delivered.insert(delivered.end(), frame.begin(), frame.end());
  }
};

// The frames of blocks as a sink sees them, which is with no flags and no pauses.
inline Bytes WithoutHints(const Bytes& sent) {
  Bytes seen;
  for (size_t at = 0, length; at + 8 <= sent.size(); at += length) {
    length = 8 + (WordAt(&sent[at]) >> 16) * (sent[at] == 2 ? 12 : 4) + size_t{WordAt(&sent[at + 4])};
    if (length > sent.size() - at) break;
    if (sent[at] == 3) continue;
    seen.insert(seen.end(), sent.begin() + at, sent.begin() + at + length);
    seen[seen.size() - length + 1] = 0;
  }
  return seen;
}

inline bool StartsWith(const Bytes& all, const Bytes& start) {
  return start.size() <= all.size() && std::equal(start.begin(), start.end(), all.begin());
}

}  // namespace fuzz
