#pragma once

#include <cstddef>

namespace tensorswap {

template <typename T>
struct Span {
  T* data;
  size_t length;
};

}  // namespace tensorswap
