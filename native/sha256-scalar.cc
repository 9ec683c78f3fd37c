// SHA-256 of one block at a time, on any processor: in plain C++, and by the OpenSSL that is already in the process.
#include <dlfcn.h>

#include "sha256-kernel.h"

namespace tensorswap {
namespace {

inline uint32_t RotateWord(uint32_t word, int by) { return word >> by | word << (32 - by); }

void CompressPlainly(Hash* const* hashes, size_t chunks) {
  Hash& hash = *hashes[0];
  for (const uint8_t* input = hash.next; chunks > 0; chunks--) {
    uint32_t schedule[64], state[8];
    for (int round = 0; round < 16; round++, input += 4) {
      schedule[round] = uint32_t{input[0]} << 24 | input[1] << 16 | input[2] << 8 | input[3];
    }
    for (int round = 16; round < 64; round++) {
      const uint32_t far = schedule[round - 15], near = schedule[round - 2];
      schedule[round] = schedule[round - 16] + (RotateWord(far, 7) ^ RotateWord(far, 18) ^ far >> 3) +
                        schedule[round - 7] + (RotateWord(near, 17) ^ RotateWord(near, 19) ^ near >> 10);
    }
    std::memcpy(state, hash.state, sizeof state);
    auto& [a, b, c, d, e, f, g, h] = state;
    for (int round = 0; round < 64; round++) {
      const uint32_t first = h + schedule[round] + kRoundConstants[round] + (g ^ (e & (f ^ g))) +
                             (RotateWord(e, 6) ^ RotateWord(e, 11) ^ RotateWord(e, 25));
      const uint32_t second = ((a & b) | (c & (a | b))) + (RotateWord(a, 2) ^ RotateWord(a, 13) ^ RotateWord(a, 22));
      h = g, g = f, f = e, e = d + first, d = c, c = b, b = a, a = first + second;
    }
    for (int word = 0; word < 8; word++) hash.state[word] += state[word];
  }
}

// OpenSSL's public SHA256_CTX. It is declared here so that the kernels build without OpenSSL's headers.
struct OpenSslSha256 {
  uint32_t state[8];
  uint32_t bitCount[2];
  uint8_t pending[kChunkBytes];
  unsigned pendingBytes;
  unsigned digestBytes;
};

// Node-API does not promise an OpenSSL, so this may be null.
auto OpenSslSha256Update() {
  static const auto update =
      reinterpret_cast<int (*)(OpenSslSha256*, const void*, size_t)>(dlsym(RTLD_DEFAULT, "SHA256_Update"));
  return update;
}

void CompressByOpenSsl(Hash* const* hashes, size_t chunks) {
  Hash& hash = *hashes[0];
  OpenSslSha256 context{};
  std::memcpy(context.state, hash.state, sizeof hash.state);
  OpenSslSha256Update()(&context, hash.next, chunks * kChunkBytes);
  std::memcpy(hash.state, context.state, sizeof hash.state);
}

// Another library might have a function of the same name that keeps its state in another form.
bool IsOpenSslSha256Usable() {
  if (OpenSslSha256Update() == nullptr) return false;
  Hash ours, theirs;
  ours.next = theirs.next = reinterpret_cast<const uint8_t*>(kRoundConstants);
  Hash* const hashes[] = {&ours, &theirs};
  CompressPlainly(hashes, 2);
  CompressByOpenSsl(hashes + 1, 2);
  return std::memcmp(ours.state, theirs.state, sizeof ours.state) == 0;
}

}  // namespace

std::vector<HashKernel> ScalarHashKernels() {
  if (!IsOpenSslSha256Usable()) return {{"plain", 1, CompressPlainly}};
  return {{"plain", 1, CompressPlainly}, {"openssl", 1, CompressByOpenSsl}};
}

}  // namespace tensorswap
