// Keeps intermediates from underflowing where the result does not. Intel's cores take some 150
// cycles over each operation that reads or makes a subnormal number.
#pragma once

#include "simd/vec.h"

namespace nonlin::NL_ISA {

/// It vanishes beside 1, and its cube is still normal.
template <class V>
inline constexpr double kNegligible = V::is_single ? 0x1p-36 : 0x1p-72;

/// x^2, for a term that is added to 1 or so.
template <class V>
NL_INLINE V square_beside_one(V x) {
  return fma(x, x, kNegligible<V>);
}

}  // namespace nonlin::NL_ISA
