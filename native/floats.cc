#include "floats.h"

#include "cpu.h"

namespace tensorswap {

std::vector<const FloatKernels*> RunnableFloatKernels() {
  std::vector<const FloatKernels*> runnable;
#if defined(__x86_64__)
  if (HasAvx512()) runnable.push_back(&kAvx512Floats);
  if (HasAvx2AndF16c()) runnable.push_back(&kAvx2Floats);
#elif defined(__aarch64__)
  runnable.push_back(&kNeonFloats);
#endif
  return runnable;
}

const FloatKernels* BestFloatKernels() {
  // Under a hypervisor, asking the CPU takes microseconds.
  static const FloatKernels* const best = [] {
    const auto runnable = RunnableFloatKernels();
    return runnable.empty() ? nullptr : runnable.front();
  }();
  return best;
}

}  // namespace tensorswap
