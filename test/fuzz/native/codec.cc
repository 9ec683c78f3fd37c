// Feeds the decoders damaged and random input, in buffers of the exact size, for the sanitizers to watch.
// Usage: codec SEED ROUNDS SECONDS, of which the first to run out ends it.
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <random>
#include <vector>

#include "../../../native/codec.h"

using namespace tensorswap::codec;
using Bytes = std::vector<uint8_t>;

static std::mt19937 generator;

static size_t Below(size_t count) { return count == 0 ? 0 : generator() % count; }

static Bytes Weights(size_t length) {
  Bytes bytes(length);
  const size_t spread = 1 << Below(8);
  for (size_t at = 0; at < length; at++) bytes[at] = at % 2 ? 0x3c - Below(1 + Below(spread)) : generator();
  return bytes;
}

// Half of the damage goes to the start and the end, where the counts and the table of codes are.
static Bytes Damaged(Bytes bytes) {
  if (Below(4) == 0) bytes.resize(Below(bytes.size() + 20));
  for (size_t count = Below(4); count > 0 && !bytes.empty(); count--) {
    const size_t near = Below(std::min<size_t>(bytes.size(), Below(2) ? 6 : 400));
    const size_t places[] = {near, bytes.size() - 1 - near, Below(bytes.size()), Below(bytes.size())};
    uint8_t& byte = bytes[places[Below(4)]];
    byte = Below(2) ? byte ^ 1 << Below(8) : generator();
  }
  return Bytes(bytes.begin(), bytes.end());
}

int main(int, char** argv) {
  generator.seed(std::atol(argv[1]));
  const std::time_t end = std::time(nullptr) + std::atol(argv[3]);
  constexpr decltype(&ApplyDelta) kDecoders[] = {ApplyDelta, DecodeSymbols, DecodeFloats, DecodeFloats, DecodeFloats, DecodeFloats};
  size_t outcomes[2] = {};
  for (long round = std::atol(argv[2]); round > 0 && std::time(nullptr) < end; round--) {
    // From 2 on, it is also one more than the format of the floats.
    const size_t kind = Below(6);
    const size_t length = 1 + Below(Below(500) ? 3000 : kMaxBlockBytes - 4);
    const Bytes plain = Weights(kind == 1 ? (length + 3) / 4 * 4 : length);
    Bytes base = plain, coded(Below(2) ? Below(plain.size()) : 2 * plain.size() + 256);
    for (size_t count = Below(40); count > 0; count--) base[Below(base.size())]++;
    coded.resize(kind == 0   ? EncodeDelta(plain.data(), base.data(), length, 1 << Below(3), coded.data(), coded.size())
                 : kind == 1 ? EncodeSymbols(plain.data(), plain.size(), coded.data(), coded.size())
                             : EncodeFloats(plain.data(), length, Floats(kind - 1), coded.data(), coded.size()));
    const auto decode = kDecoders[kind];
    if (!coded.empty() && !(decode(coded.data(), coded.size(), base.data(), base.size()) && base == plain)) std::abort();
    for (int attempt = 0; attempt < 8; attempt++) {
      const Bytes input = Damaged(coded);
      Bytes output(Below(4) ? plain.size() : (1 + Below(plain.size() / 2)) * 4 - (kind == 1 ? 0 : Below(4)));
      outcomes[decode(input.data(), input.size(), output.data(), output.size())]++;
    }
  }
  std::printf("{\"tried\":%zu,\"accepted\":%zu}\n", outcomes[0] + outcomes[1], outcomes[1]);
}
