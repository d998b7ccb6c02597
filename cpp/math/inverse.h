// Division by a number near 1. A GPU's own division has a branch for the ends of the range.
#pragma once

#include "simd/vec.h"

namespace nonlin::NL_ISA {

/// Correctly rounded, or for a 16-bit result within 1 ULP.
template <class V>
NL_INLINE V inverse_near_one(V x) {
  if constexpr (V::has_inverse_estimate) {
    V estimate = x.native_inverse();
    return V::has_half_result ? estimate : fma(fma(-x, estimate, 1), estimate, estimate);
  } else {
    return 1 / x;
  }
}

template <class V>
NL_INLINE V divided_near_one(V a, V b) {
  return V::has_half_result ? a * inverse_near_one(b) : a / b;
}

}  // namespace nonlin::NL_ISA
