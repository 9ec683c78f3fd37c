// What a lane needs of the code that cuts its plain bytes into frames.
#pragma once

#include <cstdint>
#include <string>

#include "span.h"

namespace tensorswap {

// Ends a lane. It has a system error number, or else words.
struct LaneError {
  std::string problem;
  int number = 0;
  // Whether the other end itself has sent something wrong, so that a new connection would not help.
  bool isViolation = false;
};

class LaneReader {
 public:
  virtual ~LaneReader() = default;
  // Where the next bytes are to be decrypted. It is never empty.
  virtual Span<uint8_t> Space() = 0;
  // So many bytes are now at the start of the space. Throws a LaneError if they break the protocol.
  virtual void Filled(size_t count) = 0;
  // The socket has no more bytes for now.
  virtual void Idle() {}
  // Delivers every frame that has come whole.
  virtual void Settle() {}
  // While this is true the lane reads no more from its socket.
  virtual bool IsFull() { return false; }
};

// A little-endian number at any alignment.
inline uint32_t WordAt(const uint8_t* bytes) {
  return bytes[0] | bytes[1] << 8 | bytes[2] << 16 | static_cast<uint32_t>(bytes[3]) << 24;
}

// A number with commas, as all of the project's messages have them.
inline std::string Grouped(uint64_t number) {
  std::string text = std::to_string(number);
  for (size_t at = text.size(); at > 3; at -= 3) text.insert(at - 3, ",");
  return text;
}

}  // namespace tensorswap
