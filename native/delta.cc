// The elements that differ from a base, each as the gap since the last and its new bits. New bits, unlike a
// difference, tell the receiver nothing of what the sender's base holds.
#include <algorithm>

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "codec.h"

namespace tensorswap::codec {
namespace {

// A gap is under 2^21, since a block has at most 2^20 elements.
constexpr size_t kMaxGapBytes = 3;

constexpr size_t kElementsPerMask = 64;

// A bit for each of `count` elements, set if it differs.
template <typename Element>
uint64_t ChangesIn(const uint8_t* plain, const uint8_t* base, size_t count) {
  uint64_t mask = 0;
  for (size_t at = 0; at < count; at++) {
    mask |= uint64_t{Load<Element>(plain + at * sizeof(Element)) != Load<Element>(base + at * sizeof(Element))} << at;
  }
  return mask;
}

// The same for a whole mask.
template <typename Element>
uint64_t ChangesIn(const uint8_t* plain, const uint8_t* base) {
  uint64_t mask = 0;
#if defined(__SSE2__)
  const auto same = [&](size_t vector) {
    const __m128i a = Load<__m128i>(plain + 16 * vector), b = Load<__m128i>(base + 16 * vector);
    return sizeof(Element) == 1 ? _mm_cmpeq_epi8(a, b) : sizeof(Element) == 2 ? _mm_cmpeq_epi16(a, b) : _mm_cmpeq_epi32(a, b);
  };
  for (size_t quarter = 0; quarter < 4; quarter++) {
    const size_t first = quarter * sizeof(Element);
    __m128i flags = same(first);
    if (sizeof(Element) > 1) flags = _mm_packs_epi16(flags, same(first + 1));
    if (sizeof(Element) > 2) flags = _mm_packs_epi16(flags, _mm_packs_epi16(same(first + 2), same(first + 3)));
    mask |= static_cast<uint64_t>(_mm_movemask_epi8(flags) ^ 0xffff) << 16 * quarter;
  }
#else
  // The compiler turns the first loop into vector instructions, and the product gathers eight flags into one byte.
  uint8_t flags[kElementsPerMask];
  for (size_t at = 0; at < kElementsPerMask; at++) {
    flags[at] = Load<Element>(plain + at * sizeof(Element)) != Load<Element>(base + at * sizeof(Element));
  }
  for (size_t at = 0; at < kElementsPerMask; at += 8) mask |= Load<uint64_t>(flags + at) * 0x0102040810204080 >> 56 << at;
#endif
  return mask;
}

// The changes of a stretch are listed first and written afterwards. Scattered changes would otherwise have the
// processor mispredict a branch or two for each, which costs more than the comparison.
template <typename Element>
size_t Encode(const uint8_t* plain, const uint8_t* base, size_t length, uint8_t* coded, size_t room) {
  constexpr size_t kWidth = sizeof(Element), kStretchElements = 64 * kElementsPerMask, kBlindChanges = 2;
  const size_t count = length / kWidth;
  size_t used = 0, next = 0;
  coded[used++] = kWidth;
  for (size_t start = 0; start < count; start += kStretchElements) {
    uint32_t changed[kStretchElements + kBlindChanges];
    size_t found = 0;
    for (size_t at = start; at < std::min(count, start + kStretchElements); at += kElementsPerMask) {
      const uint8_t *a = plain + at * kWidth, *b = base + at * kWidth;
      uint64_t mask = at + kElementsPerMask <= count ? ChangesIn<Element>(a, b) : ChangesIn<Element>(a, b, count - at);
      do {
        for (size_t blind = 0; blind < kBlindChanges; blind++, mask &= mask - 1) {
          changed[found] = at + __builtin_ctzll(mask | uint64_t{1} << 63);
          found += mask != 0;
        }
      } while (mask != 0);
    }
    for (size_t index = 0; index < found; index++) {
      if (used + kMaxGapBytes + kWidth > room) return 0;
      const size_t element = changed[index], gap = element - next, hasTwo = gap >= 1 << 7, hasThree = gap >= 1 << 14;
      coded[used] = (gap & 0x7f) | hasTwo << 7;
      coded[used + 1] = (gap >> 7 & 0x7f) | hasThree << 7;
      coded[used + 2] = gap >> 14;
      used += 1 + hasTwo + hasThree;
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
