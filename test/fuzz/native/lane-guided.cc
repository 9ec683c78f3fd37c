// A lane's two readers under libFuzzer. The first byte chooses the reader, and the second how the rest is cut.
#include "lane-sinks.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace fuzz;
  if (size < 2) return 0;
  CheckedBlocks blocks;
  CheckedRounds rounds;
  blocks.table.hashWays = 1 + data[0] / 2 % kMaxHashWays;
  BlockReader blockReader(blocks);
  RoundReader roundReader(rounds);
  const bool isBlocks = data[0] % 2 == 0;
  LaneReader& reader = isBlocks ? static_cast<LaneReader&>(blockReader) : roundReader;
  const Bytes sent(data + 2, data + size);
  try {
    for (size_t at = 0; at < sent.size();) {
      const auto space = reader.Space();
      CHECK(space.length > 0);
      const size_t count = std::min({space.length, sent.size() - at, size_t{1} + data[1]});
      std::memcpy(space.data, &sent[at], count);
      at += count;
      reader.Filled(count);
    }
  } catch (const LaneError& error) {
    CHECK(error.isViolation);
  }
  reader.Settle();
  CHECK(StartsWith(isBlocks ? WithoutHints(sent) : sent, isBlocks ? blocks.delivered : rounds.delivered));
  return 0;
}
