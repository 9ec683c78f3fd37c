// SHA-256 (FIPS 180-4) of many blocks at once. One hash is a chain of dependent instructions that leaves the SHA unit
// idle about half the time, so two independent blocks are interleaved to fill it.
#include <algorithm>
#include <cstring>
#include <vector>

#include "addon.h"

#if defined(__x86_64__)
#include <immintrin.h>
#define SHA_TARGET __attribute__((target("sha,sse4.1,ssse3")))

namespace tensorswap {
namespace {

constexpr size_t kChunkBytes = 64;
constexpr size_t kDigestBytes = 32;

alignas(16) constexpr uint32_t kRoundConstants[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

// One hash in progress. It reads the block's whole chunks in place, then the padded tail.
struct Hash {
  __m128i abef, cdgh;
  const uint8_t* next;
  size_t chunks;
  size_t tailChunks;
  uint8_t* digest;
  uint8_t tail[2 * kChunkBytes];
};

SHA_TARGET inline __m128i SwapWordBytes(__m128i words) {
  return _mm_shuffle_epi8(words, _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3));
}

SHA_TARGET void Begin(Hash& hash, const uint8_t* block, size_t length, uint8_t* digest) {
  hash.abef = _mm_set_epi32(0x6a09e667, 0xbb67ae85, 0x510e527f, 0x9b05688c);
  hash.cdgh = _mm_set_epi32(0x3c6ef372, 0xa54ff53a, 0x1f83d9ab, 0x5be0cd19);
  hash.next = block;
  hash.chunks = length / kChunkBytes;
  hash.digest = digest;

  const size_t rest = length % kChunkBytes;
  const uint64_t bits = __builtin_bswap64(static_cast<uint64_t>(length) * 8);
  hash.tailChunks = rest + 1 + sizeof bits > kChunkBytes ? 2 : 1;
  std::memset(hash.tail, 0, sizeof hash.tail);
  if (rest > 0) std::memcpy(hash.tail, block + length - rest, rest);
  hash.tail[rest] = 0x80;
  std::memcpy(hash.tail + hash.tailChunks * kChunkBytes - sizeof bits, &bits, sizeof bits);
}

// Called when a hash has no chunks left. Moves on to its tail, or else writes its digest and returns true.
SHA_TARGET bool Finish(Hash& hash) {
  if (hash.tailChunks > 0) {
    hash.next = hash.tail;
    hash.chunks = hash.tailChunks;
    hash.tailChunks = 0;
    return false;
  }
  const __m128i abcd = _mm_shuffle_epi32(_mm_unpackhi_epi64(hash.cdgh, hash.abef), 0x1b);
  const __m128i efgh = _mm_shuffle_epi32(_mm_unpacklo_epi64(hash.cdgh, hash.abef), 0x1b);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(hash.digest), SwapWordBytes(abcd));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(hash.digest) + 1, SwapWordBytes(efgh));
  return true;
}

template <int Ways>
SHA_TARGET void Compress(Hash* const* hashes, size_t chunks) {
  __m128i abef[Ways], cdgh[Ways];
  const __m128i* input[Ways];
  for (int way = 0; way < Ways; way++) {
    abef[way] = hashes[way]->abef;
    cdgh[way] = hashes[way]->cdgh;
    input[way] = reinterpret_cast<const __m128i*>(hashes[way]->next);
    hashes[way]->next += chunks * kChunkBytes;
    hashes[way]->chunks -= chunks;
  }
  for (; chunks > 0; chunks--) {
    __m128i schedule[Ways][4];
#pragma GCC unroll 16
    for (int step = 0; step < 16; step++) {
      const __m128i constants = _mm_load_si128(reinterpret_cast<const __m128i*>(kRoundConstants) + step);
#pragma GCC unroll 2
      for (int way = 0; way < Ways; way++) {
        __m128i* words = schedule[way];
        __m128i& current = words[step % 4];
        if (step < 4) {
          current = SwapWordBytes(_mm_loadu_si128(input[way]++));
        } else {
          const __m128i last = words[(step + 3) % 4];
          const __m128i sevenBack = _mm_alignr_epi8(last, words[(step + 2) % 4], 4);
          const __m128i partial = _mm_sha256msg1_epu32(current, words[(step + 1) % 4]);
          current = _mm_sha256msg2_epu32(_mm_add_epi32(partial, sevenBack), last);
        }
        const __m128i sums = _mm_add_epi32(current, constants);
        cdgh[way] = _mm_sha256rnds2_epu32(cdgh[way], abef[way], sums);
        abef[way] = _mm_sha256rnds2_epu32(abef[way], cdgh[way], _mm_shuffle_epi32(sums, 0x0e));
      }
    }
    for (int way = 0; way < Ways; way++) {
      hashes[way]->abef = abef[way] = _mm_add_epi32(abef[way], hashes[way]->abef);
      hashes[way]->cdgh = cdgh[way] = _mm_add_epi32(cdgh[way], hashes[way]->cdgh);
    }
  }
}

// As soon as either of the two hashes ends, the next block takes its place, so unequal blocks stay paired too.
SHA_TARGET void HashAll(const uint8_t* data, Span<uint32_t> lengths, uint8_t* digests) {
  Hash slots[2];
  Hash* running[2] = {&slots[0], &slots[1]};
  size_t count = 0;
  for (size_t block = 0; block < lengths.length || count > 0;) {
    for (; count < 2 && block < lengths.length; block++) {
      Begin(*running[count++], data, lengths.data[block], digests + block * kDigestBytes);
      data += lengths.data[block];
    }
    if (count == 2) {
      Compress<2>(running, std::min(running[0]->chunks, running[1]->chunks));
    } else {
      Compress<1>(running, running[0]->chunks);
    }
    for (size_t way = count; way-- > 0;) {
      if (running[way]->chunks == 0 && Finish(*running[way])) std::swap(running[way], running[--count]);
    }
  }
}

// hashBlocks(data, lengths, digests): the blocks lie back to back in data.
void HashBlocks(const Napi::CallbackInfo& info) {
  const auto data = BytesArgument(info, 0, "data");
  const auto given = WordsArgument(info, 1, "lengths");
  // Once they are checked, neither a digest that overlaps them nor another thread may change them.
  std::vector<uint32_t> kept(given.data, given.data + given.length);
  const Span<uint32_t> lengths = {kept.data(), kept.size()};
  const auto digests = BytesArgument(info, 2, "digests");
  uint64_t total = 0;
  for (size_t block = 0; block < lengths.length; block++) total += lengths.data[block];
  if (total > data.length) {
    throw Napi::RangeError::New(info.Env(), "lengths add up to " + std::to_string(total) + " bytes, but data has " +
                                                std::to_string(data.length));
  }
  if (digests.length / kDigestBytes < lengths.length) {
    throw Napi::RangeError::New(info.Env(), "digests needs " + std::to_string(lengths.length * kDigestBytes) +
                                                " bytes, but has " + std::to_string(digests.length));
  }
  HashAll(data.data, lengths, digests.data);
}

}  // namespace

// Without the SHA extensions OpenSSL's own code is faster than anything here, so the kernel is left out.
void RegisterSha256(Napi::Env env, Napi::Object exports) {
  if (HasShaExtensions()) exports.Set("hashBlocks", Napi::Function::New(env, HashBlocks));
}

}  // namespace tensorswap

#else

void tensorswap::RegisterSha256(Napi::Env, Napi::Object) {}

#endif
