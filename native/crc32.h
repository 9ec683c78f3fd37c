// CRC-32/IEEE. It keeps no state, so any thread may call it. `before` is the CRC of the bytes that precede, or 0.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace tensorswap {

struct Crc32Kernel {
  const char* name;
  // Also copies the bytes to `copy`, unless that is null. The two do not overlap.
  uint32_t (*run)(const uint8_t* data, size_t length, uint32_t before, uint8_t* copy);
};

// The kernels that this CPU has instructions for, with the fastest first.
std::vector<const Crc32Kernel*> RunnableCrc32Kernels();

// These two use the fastest kernel, or a slow table if there is none.
uint32_t CopyWithCrc32(const uint8_t* data, size_t length, uint32_t before, uint8_t* target);

inline uint32_t Crc32(const uint8_t* data, size_t length, uint32_t before) {
  return CopyWithCrc32(data, length, before, nullptr);
}

}  // namespace tensorswap
