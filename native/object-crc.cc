// CRC-32C and CRC-64/NVME, which S3 keeps for objects. Both are reflected, so one loop over a 64-bit register serves both.
// Tables are enough here: they run at several times the rate of one file's download, on every processor.
#include <array>

#include "addon.h"

namespace tensorswap {
namespace {

constexpr int kStride = 16;

// Table n gives what a byte adds to the register once n more bytes have followed it.
using Tables = std::array<std::array<uint64_t, 256>, kStride>;

Tables TablesOf(uint64_t polynomial) {
  Tables tables;
  for (int byte = 0; byte < 256; byte++) {
    uint64_t crc = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (crc & 1 ? polynomial : 0);
      table[byte] = crc;
    }
  }
  return tables;
}

// update(register, data), where the register is its low word and then its high one.
template <uint64_t Polynomial>
void Update(const Napi::CallbackInfo& info) {
  static const Tables tables = TablesOf(Polynomial);
  const auto words = WordsArgument(info, 0, "register");
  if (words.length != 2) throw Napi::RangeError::New(info.Env(), "register must have 2 words");
  const auto bytes = BytesArgument(info, 1, "data");
  uint64_t crc = uint64_t{words.data[1]} << 32 | words.data[0];
  size_t at = 0;
  for (; bytes.length - at >= kStride; at += kStride) {
    const uint8_t* data = bytes.data + at;
    uint64_t next = 0;
    for (int i = 8; i < kStride; i++) next ^= tables[kStride - 1 - i][data[i]];
    for (int i = 0; i < 8; i++) next ^= tables[kStride - 1 - i][(data[i] ^ crc >> 8 * i) & 0xff];
    crc = next;
  }
  for (; at < bytes.length; at++) crc = (crc >> 8) ^ tables[0][(crc ^ bytes.data[at]) & 0xff];
  words.data[0] = static_cast<uint32_t>(crc);
  words.data[1] = static_cast<uint32_t>(crc >> 32);
}

}  // namespace

void RegisterObjectCrc(Napi::Env env, Napi::Object exports) {
  exports.Set("updateCrc32c", Napi::Function::New(env, Update<0x82f63b78>, "updateCrc32c"));
  exports.Set("updateCrc64Nvme", Napi::Function::New(env, Update<0x9a6c9329ac4bc9b5>, "updateCrc64Nvme"));
}

}  // namespace tensorswap
