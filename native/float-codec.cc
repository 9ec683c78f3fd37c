// Only a weight's exponent is predictable. It is cut down to a nibble, two nibbles make a symbol, and the symbols are
// Huffman coded; the other bits travel as they are. Pairing halves the work, which is what reaches 1 GB/s.
// An 8-bit float is a symbol as it is, whichever way its bits are divided.
#include <algorithm>
#include <vector>

#include "codec.h"

namespace tensorswap::codec {
namespace {

constexpr size_t kHeadingBytes = 6;
// A nibble names one of 15 neighbouring exponents, or says that the exponent is in the list of escapes.
constexpr uint8_t kEscape = 15;
constexpr size_t kSamples = 2048;

struct Layout {
  size_t width;
  // The elements that are coded: a multiple of 8, for two nibbles a symbol and four streams.
  size_t count;
  size_t planesBytes;
  size_t tailBytes;
};

Layout LayoutOf(Floats format, size_t length) {
  const size_t width = format == Floats::kF32 ? 4 : format == Floats::kF8 ? 1 : 2;
  const size_t count = length / width / 8 * 8;
  const size_t planesBytes = format == Floats::kF16 ? count * 3 / 2 : count * (width - 1);
  return {width, count, planesBytes, length - count * width};
}

// A byte for each element, and then one for each pair.
uint8_t* Scratch() {
  thread_local std::vector<uint8_t> bytes(kMaxBlockBytes / 2 + kMaxBlockBytes / 4);
  return bytes.data();
}

// The first of the 15 exponents that cover most of a sample.
uint8_t WindowOf(const uint8_t* plain, const Layout& layout) {
  uint32_t seen[256] = {};
  const size_t step = (layout.count / kSamples) | 1;
  for (size_t at = 0; at < layout.count; at += step) seen[Load<uint16_t>(plain + (at + 1) * layout.width - 2) >> 7 & 255]++;
  uint32_t covered = 0, most = 0;
  int lowest = 0, highest = 0;
  for (int first = 255; first >= 0; first--) {
    covered += seen[first] - (first + kEscape < 256 ? seen[first + kEscape] : 0);
    if (covered > most) most = covered, highest = first;
    if (covered == most) lowest = first;
  }
  // Among windows that cover as much, take the second lowest: small values thin out slowly, and large ones at once.
  return std::min(lowest + 1, highest);
}

TENSORSWAP_CLONED void SplitBf16(const uint8_t* __restrict plain, size_t count, uint8_t* __restrict exponents, uint8_t* __restrict rest) {
  for (size_t at = 0; at < count; at++) {
    const uint16_t bits = Load<uint16_t>(plain + 2 * at);
    exponents[at] = bits >> 7;
    rest[at] = (bits >> 8 & 0x80) | (bits & 0x7f);
  }
}

TENSORSWAP_CLONED void JoinBf16(const uint8_t* __restrict exponents, const uint8_t* __restrict rest, size_t count, uint8_t* __restrict plain) {
  for (size_t at = 0; at < count; at++) {
    Store<uint16_t>(plain + 2 * at, (rest[at] & 0x80) << 8 | exponents[at] << 7 | (rest[at] & 0x7f));
  }
}

TENSORSWAP_CLONED void SplitF32(const uint8_t* __restrict plain, size_t count, uint8_t* __restrict exponents, uint8_t* __restrict rest, uint8_t* __restrict low) {
  for (size_t at = 0; at < count; at++) {
    const uint32_t bits = Load<uint32_t>(plain + 4 * at);
    exponents[at] = bits >> 23;
    rest[at] = (bits >> 24 & 0x80) | (bits >> 16 & 0x7f);
    Store<uint16_t>(low + 2 * at, bits);
  }
}

TENSORSWAP_CLONED void JoinF32(const uint8_t* __restrict exponents, const uint8_t* __restrict rest, const uint8_t* __restrict low, size_t count, uint8_t* __restrict plain) {
  for (size_t at = 0; at < count; at++) {
    const uint32_t high = (rest[at] & 0x80) << 8 | exponents[at] << 7 | (rest[at] & 0x7f);
    Store<uint32_t>(plain + 4 * at, high << 16 | Load<uint16_t>(low + 2 * at));
  }
}

// f16's nibble is the top four of its five exponent bits, so it needs no window.
TENSORSWAP_CLONED void SplitF16(const uint8_t* __restrict plain, size_t half, uint8_t* __restrict symbols, uint8_t* __restrict low, uint8_t* __restrict middle) {
  for (size_t at = 0; at < 2 * half; at++) low[at] = Load<uint16_t>(plain + 2 * at);
  for (size_t at = 0; at < half; at++) {
    const uint8_t a = Load<uint16_t>(plain + 2 * at) >> 8, b = Load<uint16_t>(plain + 2 * (half + at)) >> 8;
    symbols[at] = (a >> 3 & 15) | (b << 1 & 0xf0);
    middle[at] = (a >> 4 & 8) | (a & 7) | (b & 0x80) | (b << 4 & 0x70);
  }
}

TENSORSWAP_CLONED void JoinF16(const uint8_t* __restrict symbols, const uint8_t* __restrict low, const uint8_t* __restrict middle, size_t half, uint8_t* __restrict plain) {
  for (int side = 0; side < 2; side++) {
    for (size_t at = 0; at < half; at++) {
      const uint8_t nibble = symbols[at] >> 4 * side & 15, rest = middle[at] >> 4 * side & 15;
      Store<uint16_t>(plain + 2 * (side * half + at), (rest & 8) << 12 | nibble << 11 | (rest & 7) << 8 | low[side * half + at]);
    }
  }
}

TENSORSWAP_CLONED void Pair(const uint8_t* __restrict exponents, size_t half, uint8_t window, uint8_t* __restrict symbols) {
  for (size_t at = 0; at < half; at++) {
    const uint8_t a = exponents[at] - window, b = exponents[half + at] - window;
    symbols[at] = std::min(a, kEscape) | std::min(b, kEscape) << 4;
  }
}

TENSORSWAP_CLONED void Unpair(const uint8_t* __restrict symbols, size_t half, uint8_t window, uint8_t* __restrict exponents) {
  for (size_t at = 0; at < half; at++) exponents[at] = (symbols[at] & 15) + window;
  for (size_t at = 0; at < half; at++) exponents[half + at] = (symbols[at] >> 4) + window;
}

// Calls `take` for each symbol's nibble that is an escape, in the elements' order, until it returns false.
template <typename Take>
bool EachEscape(const uint8_t* symbols, size_t half, Take take) {
  for (int side = 0; side < 2; side++) {
    for (size_t at = 0; at < half; at += 8) {
      const uint64_t word = at + 8 <= half ? Load<uint64_t>(symbols + at) : Load<uint32_t>(symbols + at);
      // Only a nibble of 15 carries when 1 is added.
      uint64_t found = ((word >> 4 * side & 0x0f0f0f0f0f0f0f0f) + 0x0101010101010101) & 0x1010101010101010;
      for (; found != 0; found &= found - 1) {
        if (!take(side * half + at + __builtin_ctzll(found) / 8)) return false;
      }
    }
  }
  return true;
}

}  // namespace

size_t EncodeFloats(const uint8_t* plain, size_t length, Floats format, uint8_t* coded, size_t room) {
  const Layout layout = LayoutOf(format, length);
  const size_t count = layout.count, half = count / 2;
  size_t used = kHeadingBytes + layout.planesBytes + layout.tailBytes;
  if (length > kMaxBlockBytes || count == 0 || used > room) return 0;
  uint8_t* planes = coded + kHeadingBytes;
  std::memcpy(planes + layout.planesBytes, plain + count * layout.width, layout.tailBytes);
  const size_t escapesAt = used;
  uint8_t window = 0;
  const auto finish = [&](const uint8_t* symbols, size_t symbolCount) {
    coded[0] = static_cast<uint8_t>(format);
    coded[1] = window;
    Store<uint32_t>(coded + 2, used - escapesAt);
    const size_t symbolsBytes = EncodeSymbols(symbols, symbolCount, coded + used, room - used);
    return symbolsBytes == 0 ? 0 : used + symbolsBytes;
  };
  if (format == Floats::kF8) return finish(plain, count);
  uint8_t *exponents = Scratch(), *symbols = exponents + count;
  if (format == Floats::kF16) {
    SplitF16(plain, half, symbols, planes, planes + count);
  } else {
    if (format == Floats::kBf16) SplitBf16(plain, count, exponents, planes);
    else SplitF32(plain, count, exponents, planes, planes + count);
    window = WindowOf(plain, layout);
    Pair(exponents, half, window, symbols);
    const bool fits = EachEscape(symbols, half, [&](size_t element) {
      if (used == room) return false;
      coded[used++] = exponents[element];
      return true;
    });
    if (!fits) return 0;
  }
  return finish(symbols, half);
}

bool DecodeFloats(const uint8_t* coded, size_t codedLength, uint8_t* plain, size_t length) {
  if (codedLength < kHeadingBytes || coded[0] < 1 || coded[0] > 4 || length > kMaxBlockBytes) return false;
  const auto format = static_cast<Floats>(coded[0]);
  const Layout layout = LayoutOf(format, length);
  const size_t count = layout.count, half = count / 2;
  size_t escape = kHeadingBytes + layout.planesBytes + layout.tailBytes;
  const uint64_t symbolsAt = static_cast<uint64_t>(escape) + Load<uint32_t>(coded + 2);
  if (count == 0 || symbolsAt > codedLength) return false;
  const uint8_t* planes = coded + kHeadingBytes;
  std::memcpy(plain + count * layout.width, planes + layout.planesBytes, layout.tailBytes);
  if (format == Floats::kF8) return escape == symbolsAt && DecodeSymbols(coded + symbolsAt, codedLength - symbolsAt, plain, count);
  uint8_t *exponents = Scratch(), *symbols = exponents + count;
  if (!DecodeSymbols(coded + symbolsAt, codedLength - symbolsAt, symbols, half)) return false;
  if (format == Floats::kF16) {
    JoinF16(symbols, planes, planes + count, half, plain);
  } else {
    Unpair(symbols, half, coded[1], exponents);
    const bool isListed = EachEscape(symbols, half, [&](size_t element) {
      if (escape == symbolsAt) return false;
      exponents[element] = coded[escape++];
      return true;
    });
    if (!isListed) return false;
    if (format == Floats::kBf16) JoinBf16(exponents, planes, count, plain);
    else JoinF32(exponents, planes, planes + count, count, plain);
  }
  return escape == symbolsAt;
}

}  // namespace tensorswap::codec
