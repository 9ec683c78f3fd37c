// The codec's entry for libFuzzer. An input is a byte that picks the call, the plain length as a u16, and the bytes.
#include <cstdlib>
#include <vector>

#include "../../../native/codec.h"

using namespace tensorswap::codec;
using Bytes = std::vector<uint8_t>;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size < 4) return -1;
  const int call = data[0] % 5, variant = data[0] / 5 % 4;
  const Bytes input(data + 3, data + size);
  const size_t length = Load<uint16_t>(data + 1);
  Bytes output(call == 2 ? length / 4 * 4 + 4 : length + 1);
  if (call < 3) {
    constexpr decltype(&ApplyDelta) kDecoders[] = {DecodeFloats, ApplyDelta, DecodeSymbols};
    kDecoders[call](input.data(), input.size(), output.data(), output.size());
    return 0;
  }
  Bytes base(input.size());
  output.resize(call == 3 ? EncodeFloats(input.data(), input.size(), Floats(1 + variant), output.data(), output.size())
                          : EncodeDelta(input.data(), base.data(), base.size(), 1 << variant % 3, output.data(), output.size()));
  const auto decode = call == 3 ? DecodeFloats : ApplyDelta;
  if (!output.empty() && !(decode(output.data(), output.size(), base.data(), base.size()) && base == input)) std::abort();
  return 0;
}
