// Kernels compute an index as a float. A copy then converts it, which it does for no other integer.
#pragma once

#include "core/array_view.h"
#include "core/attributes.h"

namespace nonlin {

/// The second is for JAX, whose integers have 32 bits by default.
NL_INLINE constexpr bool converts_indices(DType from, DType to) {
  return (from == DType::float64 && to == DType::int64) ||
         (from == DType::int64 && to == DType::int32);
}

/// One that is out of range becomes the lowest.
template <class Index>
NL_INLINE Index as_index(double value) {
  constexpr Index kLowest = Index(uint64_t{1} << (8 * sizeof(Index) - 1));
  return value > double(kLowest) && value < -double(kLowest) ? Index(value) : kLowest;
}

}  // namespace nonlin
