// Exports each SHA-256 kernel that the processor can run. src/kernels/sha256.ts chooses among them.
#include "sha256.h"

#if defined(__x86_64__)

namespace tensorswap {
namespace {

// hashBy…(lengths, digests, ...batches): the blocks lie back to back, and go on in the next batch where one ends.
template <void (&Kernel)(const Blocks&, uint8_t*)>
void HashBlocks(const Napi::CallbackInfo& info) {
  const auto lengths = WordsArgument(info, 0, "lengths");
  uint8_t* digests = RangeArgument(info, 1, "digests", 0, lengths.length * kDigestBytes);
  Blocks blocks(lengths.length);
  Span<uint8_t> rest{};
  for (size_t block = 0, argument = 2; block < blocks.size(); block++) {
    // It is read once, since another thread could change it after it is checked.
    const size_t length = static_cast<const volatile uint32_t*>(lengths.data)[block];
    while (rest.length == 0 && argument < info.Length()) rest = BytesArgument(info, argument++, "a batch");
    if (length > rest.length) {
      throw Napi::RangeError::New(info.Env(), "block " + std::to_string(block) + " has " + std::to_string(length) +
                                                  " bytes, but its batch has " + std::to_string(rest.length) + " left");
    }
    blocks[block] = {rest.data, length};
    rest = {rest.data + length, rest.length - length};
  }
  Kernel(blocks, digests);
}

}  // namespace

void RegisterSha256(Napi::Env env, Napi::Object exports) {
  if (HasShaExtensions()) exports.Set("hashByShaNi", Napi::Function::New(env, HashBlocks<HashByShaExtensions>));
  if (HasAvx512()) exports.Set("hashByAvx512", Napi::Function::New(env, HashBlocks<HashByAvx512>));
  if (HasAvx2AndF16c()) exports.Set("hashByAvx2", Napi::Function::New(env, HashBlocks<HashByAvx2>));
}

}  // namespace tensorswap

#else

void tensorswap::RegisterSha256(Napi::Env, Napi::Object) {}

#endif
