// Exports SHA-256, and also each kernel on its own, so that tests reach those that the measurement did not choose.
#include "addon.h"
#include "sha256.h"

namespace tensorswap {
namespace {

// hashBlocks(lengths, digests, ...batches): the blocks lie back to back, and go on in the next batch where one ends.
// The function's data is the one kernel to use, if any.
void HashBatches(const Napi::CallbackInfo& info) {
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
  if (info.Data() == nullptr) HashBlocks(blocks, digests);
  else HashBlocksBy(*static_cast<const HashKernel*>(info.Data()), blocks, digests);
}

}  // namespace

void RegisterSha256(Napi::Env env, Napi::Object exports) {
  Napi::Array kernels = Napi::Array::New(env);
  for (const HashKernel& kernel : HashKernels()) {
    Napi::Object entry = Napi::Object::New(env);
    entry.Set("name", kernel.name);
    entry.Set("ways", kernel.ways);
    entry.Set("bytesPerSecond", kernel.bytesPerSecond);
    entry.Set("hashBlocks", Napi::Function::New(env, HashBatches, "hashBlocks", const_cast<HashKernel*>(&kernel)));
    kernels.Set(kernels.Length(), entry);
  }
  exports.Set("hashKernels", kernels);
  exports.Set("hashWays", HashWays());
  exports.Set("hashBlocks", Napi::Function::New(env, HashBatches));
}

}  // namespace tensorswap
