// The elements that differ from a base, each as the gap since the last and its new bits. New bits, unlike a
// difference, tell the receiver nothing of what the sender's base holds.
#include "codec.h"

namespace tensorswap::codec {
namespace {

// A gap is under 2^21, since a block has at most 2^20 elements.
constexpr size_t kMaxGapBytes = 3;

template <typename Element>
size_t Encode(const uint8_t* plain, const uint8_t* base, size_t length, uint8_t* coded, size_t room) {
  constexpr size_t kWidth = sizeof(Element);
  constexpr uint64_t kElementMask = ~uint64_t{0} >> (64 - 8 * kWidth);
  size_t used = 0, next = 0;
  coded[used++] = kWidth;
  for (size_t at = 0; at < length; at += 8) {
    uint64_t changes = 0;
    if (at + 8 <= length) changes = Load<uint64_t>(plain + at) ^ Load<uint64_t>(base + at);
    else for (size_t byte = at; byte < length; byte++) changes |= static_cast<uint64_t>(plain[byte] ^ base[byte]) << 8 * (byte - at);
    while (changes != 0) {
      const size_t inWord = __builtin_ctzll(changes) / (8 * kWidth), element = at / kWidth + inWord;
      changes &= ~(kElementMask << 8 * kWidth * inWord);
      if (used + kMaxGapBytes + kWidth > room) return 0;
      size_t gap = element - next;
      for (; gap >= 0x80; gap >>= 7) coded[used++] = gap | 0x80;
      coded[used++] = gap;
      Store(coded + used, Load<Element>(plain + element * kWidth));
      used += kWidth;
      next = element + 1;
    }
  }
  return used;
}

template <typename Element>
bool Apply(const uint8_t* coded, size_t codedLength, uint8_t* base, size_t count) {
  for (size_t at = 1, element = 0; at < codedLength; element++, at += sizeof(Element)) {
    for (size_t byte = 0;; byte++) {
      if (at == codedLength || byte == kMaxGapBytes) return false;
      element += static_cast<size_t>(coded[at] & 0x7f) << 7 * byte;
      if (coded[at++] < 0x80) break;
    }
    if (element >= count || at + sizeof(Element) > codedLength) return false;
    Store(base + element * sizeof(Element), Load<Element>(coded + at));
  }
  return true;
}

}  // namespace

size_t EncodeDelta(const uint8_t* plain, const uint8_t* base, size_t length, size_t width, uint8_t* coded, size_t room) {
  if (room == 0 || length > kMaxBlockBytes) return 0;
  if (width == 4 && length % 4 == 0) return Encode<uint32_t>(plain, base, length, coded, room);
  if (width == 2 && length % 2 == 0) return Encode<uint16_t>(plain, base, length, coded, room);
  return Encode<uint8_t>(plain, base, length, coded, room);
}

bool ApplyDelta(const uint8_t* coded, size_t codedLength, uint8_t* base, size_t length) {
  if (codedLength == 0) return false;
  if (coded[0] == 4) return Apply<uint32_t>(coded, codedLength, base, length / 4);
  if (coded[0] == 2) return Apply<uint16_t>(coded, codedLength, base, length / 2);
  return coded[0] == 1 && Apply<uint8_t>(coded, codedLength, base, length);
}

}  // namespace tensorswap::codec
