// Lossless coding of one block of weights. docs/formats/coding.md has the formats. Nothing here knows of Node, so that the
// decoders can be fuzzed on their own.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace tensorswap::codec {

constexpr size_t kMaxBlockBytes = 1 << 20;

enum class Floats : uint8_t { kBf16 = 1, kF16 = 2, kF32 = 3, kF8 = 4 };

// The encoders return the coded length, or 0 if it would not fit in `room`. The decoders write exactly `length`
// bytes and no others, whatever they are given, and return false if that was malformed.

size_t EncodeFloats(const uint8_t* plain, size_t length, Floats format, uint8_t* coded, size_t room);
bool DecodeFloats(const uint8_t* coded, size_t codedLength, uint8_t* plain, size_t length);

// `width` is 1, 2 or 4. The decoder changes the base in place.
size_t EncodeDelta(const uint8_t* plain, const uint8_t* base, size_t length, size_t width, uint8_t* coded, size_t room);
bool ApplyDelta(const uint8_t* coded, size_t codedLength, uint8_t* base, size_t length);

// `count` is a multiple of 4.
size_t EncodeSymbols(const uint8_t* symbols, size_t count, uint8_t* coded, size_t room);
bool DecodeSymbols(const uint8_t* coded, size_t codedLength, uint8_t* symbols, size_t count);

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

template <typename T>
inline T Load(const uint8_t* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

template <typename T>
inline void Store(uint8_t* at, T value) {
  std::memcpy(at, &value, sizeof value);
}

}  // namespace tensorswap::codec

// Compiles a plain loop twice, and has the loader choose. The choice runs before a sanitizer has started.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && !defined(__SANITIZE_ADDRESS__)
#define TENSORSWAP_CLONED __attribute__((target_clones("avx2", "default")))
#else
#define TENSORSWAP_CLONED
#endif
