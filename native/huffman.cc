// Canonical Huffman codes for bytes, in four streams that a decoder reads side by side.
#include <algorithm>
#include <array>

#include "codec.h"

namespace tensorswap::codec {
namespace {

constexpr int kSymbols = 256;
// Five codes then fit in the 57 bits that one unaligned load is sure to give.
constexpr int kMaxBits = 11;
constexpr int kCodesPerLoad = 5;
constexpr int kStreams = 4;
constexpr size_t kLengthsBytes = kSymbols / 2;
constexpr size_t kHeadingBytes = kLengthsBytes + 4 * kStreams;

using Counts = std::array<uint32_t, kSymbols>;
using Lengths = std::array<uint8_t, kSymbols>;

Counts Count(const uint8_t* symbols, size_t count) {
  // Separate tables, since a run of one symbol would make each increment wait for the last.
  std::array<Counts, 4> parts{};
  for (size_t at = 0; at < count; at += 4) {
    for (int part = 0; part < 4; part++) parts[part][symbols[at + part]]++;
  }
  for (int symbol = 0; symbol < kSymbols; symbol++) parts[0][symbol] += parts[1][symbol] + parts[2][symbol] + parts[3][symbol];
  return parts[0];
}

// Huffman's tree by two queues, with rare symbols counted as `least`. Returns the longest code's length.
int BuildLengths(const Counts& counts, const uint8_t* sorted, int used, uint32_t least, Lengths& lengths) {
  uint32_t weight[2 * kSymbols];
  int parent[2 * kSymbols];
  for (int leaf = 0; leaf < used; leaf++) weight[leaf] = std::max(counts[sorted[leaf]], least);
  const int root = 2 * used - 2;
  for (int made = used, leaf = 0, inner = used; made <= root; made++) {
    weight[made] = 0;
    for (int child = 0; child < 2; child++) {
      const int next = leaf < used && (inner == made || weight[leaf] <= weight[inner]) ? leaf++ : inner++;
      weight[made] += weight[next];
      parent[next] = made;
    }
  }
  uint8_t depth[2 * kSymbols];
  depth[root] = 0;
  for (int node = root - 1; node >= 0; node--) depth[node] = depth[parent[node]] + 1;
  for (int leaf = 0; leaf < used; leaf++) lengths[sorted[leaf]] = depth[leaf];
  return *std::max_element(depth, depth + used);
}

Lengths LengthsOf(const Counts& counts, size_t count) {
  uint8_t sorted[kSymbols] = {};
  int used = 0;
  for (int symbol = 0; symbol < kSymbols; symbol++) {
    if (counts[symbol] > 0) sorted[used++] = symbol;
  }
  if (used < 2) sorted[1] = sorted[0] ^ 1, used = 2;
  std::sort(sorted, sorted + used, [&](uint8_t a, uint8_t b) { return counts[a] < counts[b]; });
  Lengths lengths{};
  uint32_t least = (count >> (kMaxBits + 1)) + 1;
  while (BuildLengths(counts, sorted, used, least, lengths) > kMaxBits) least += least / 2 + 1;
  return lengths;
}

// Calls `take` with each symbol's code, first bit lowest. False unless the lengths make a complete code.
template <typename Take>
bool EachCode(const Lengths& lengths, Take take) {
  uint32_t ofLength[16] = {}, next[16] = {};
  for (const uint8_t length : lengths) ofLength[length]++;
  for (int length = 1; length <= kMaxBits; length++) next[length + 1] = (next[length] + ofLength[length]) << 1;
  if (next[kMaxBits + 1] != 2u << kMaxBits || *std::max_element(lengths.begin(), lengths.end()) > kMaxBits) return false;
  for (int symbol = 0; symbol < kSymbols; symbol++) {
    const int length = lengths[symbol];
    if (length == 0) continue;
    uint32_t reversed = 0;
    for (uint32_t code = next[length]++, bit = 0; bit < static_cast<uint32_t>(length); bit++) {
      reversed = reversed << 1 | (code >> bit & 1);
    }
    take(symbol, reversed, length);
  }
  return true;
}

// Returns the stream's end. It may write 8 bytes past that.
uint8_t* WriteStream(const uint8_t* symbols, size_t count, const uint32_t* codes, const Lengths& lengths, uint8_t* out) {
  uint64_t bits = 0;
  unsigned filled = 0;
  const auto put = [&](uint8_t symbol) {
    bits |= static_cast<uint64_t>(codes[symbol]) << filled;
    filled += lengths[symbol];
  };
  const auto flush = [&] {
    Store(out, bits);
    out += filled >> 3;
    bits >>= filled & ~7u;
    filled &= 7;
  };
  size_t at = 0;
  for (; at + kCodesPerLoad <= count; at += kCodesPerLoad) {
    for (int code = 0; code < kCodesPerLoad; code++) put(symbols[at + code]);
    flush();
  }
  while (at < count) put(symbols[at++]);
  flush();
  if (filled > 0) *out++ = bits;
  return out;
}

}  // namespace

size_t EncodeSymbols(const uint8_t* symbols, size_t count, uint8_t* coded, size_t room) {
  if (count == 0) return 0;
  const Counts counts = Count(symbols, count);
  const Lengths lengths = LengthsOf(counts, count);
  size_t bits = 0;
  for (int symbol = 0; symbol < kSymbols; symbol++) bits += static_cast<size_t>(counts[symbol]) * lengths[symbol];
  if (kHeadingBytes + bits / 8 + kStreams + sizeof(uint64_t) > room) return 0;
  uint32_t codes[kSymbols] = {};
  EachCode(lengths, [&](int symbol, uint32_t code, int) { codes[symbol] = code; });
  for (size_t at = 0; at < kLengthsBytes; at++) coded[at] = lengths[2 * at] | lengths[2 * at + 1] << 4;
  uint8_t* out = coded + kHeadingBytes;
  const size_t each = count / kStreams;
  for (int stream = 0; stream < kStreams; stream++) {
    uint8_t* end = WriteStream(symbols + stream * each, each, codes, lengths, out);
    Store<uint32_t>(coded + kLengthsBytes + 4 * stream, end - out);
    out = end;
  }
  return out - coded;
}

bool DecodeSymbols(const uint8_t* coded, size_t codedLength, uint8_t* symbols, size_t count) {
  if (codedLength < kHeadingBytes) return false;
  Lengths lengths;
  for (int symbol = 0; symbol < kSymbols; symbol++) lengths[symbol] = coded[symbol / 2] >> (symbol % 2 * 4) & 15;
  // Each entry is a length, with its symbol above it.
  uint16_t table[1 << kMaxBits];
  const bool isComplete = EachCode(lengths, [&](int symbol, uint32_t code, int length) {
    for (uint32_t at = code; at < 1u << kMaxBits; at += 1u << length) table[at] = symbol << 8 | length;
  });
  // Positions are in bits. A stream that runs over its end reads the next one's bits, which the final check catches.
  uint64_t position[kStreams], end[kStreams];
  for (int stream = 0; stream < kStreams; stream++) {
    position[stream] = stream == 0 ? 8 * kHeadingBytes : end[stream - 1];
    end[stream] = position[stream] + 8 * static_cast<uint64_t>(Load<uint32_t>(coded + kLengthsBytes + 4 * stream));
  }
  if (!isComplete || end[kStreams - 1] != 8 * static_cast<uint64_t>(codedLength)) return false;

  const size_t each = count / kStreams;
  const auto take = [&](int stream, size_t at, uint64_t& bits) {
    const unsigned entry = table[bits & ((1 << kMaxBits) - 1)];
    symbols[stream * each + at] = entry >> 8;
    bits >>= entry & 63;
    position[stream] += entry & 63;
  };
  size_t at = 0;
  for (; at + kCodesPerLoad <= each; at += kCodesPerLoad) {
    const uint64_t furthest = std::max(std::max(position[0], position[1]), std::max(position[2], position[3]));
    if (furthest / 8 + sizeof(uint64_t) > codedLength) break;
    uint64_t bits[kStreams];
#pragma GCC unroll 4
    for (int stream = 0; stream < kStreams; stream++) bits[stream] = Load<uint64_t>(coded + position[stream] / 8) >> position[stream] % 8;
#pragma GCC unroll 5
    for (int code = 0; code < kCodesPerLoad; code++) {
#pragma GCC unroll 4
      for (int stream = 0; stream < kStreams; stream++) take(stream, at + code, bits[stream]);
    }
  }
#pragma GCC unroll 4
  for (int stream = 0; stream < kStreams; stream++) {
    for (size_t rest = at; rest < each; rest++) {
      if (position[stream] >= end[stream]) return false;
      uint64_t bits = 0;
      std::memcpy(&bits, coded + position[stream] / 8, std::min<uint64_t>(3, codedLength - position[stream] / 8));
      bits >>= position[stream] % 8;
      take(stream, rest, bits);
    }
    if ((position[stream] + 7) / 8 * 8 != end[stream]) return false;
  }
  return true;
}

}  // namespace tensorswap::codec
