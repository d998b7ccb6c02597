// Square roots that spare the divider, where a register can estimate 1 / sqrt(x) to 14 bits.
#pragma once

#include "simd/vec.h"

namespace nonlin::NL_ISA {

/// By Markstein's method. Correctly rounded, but for a double within 2^-50 ULP of a tie.
template <class V>
NL_INLINE V quick_sqrt(V x) {
  if constexpr (V::has_rsqrt_estimate) {
    V inverse = x.rsqrt_estimate();
    V root = x * inverse, half_inverse = 0.5 * inverse;
    const auto refine = [&]() NL_LAMBDA {
      V error = fma(-root, half_inverse, 0.5);
      root = fma(root, error, root);
      half_inverse = fma(half_inverse, error, half_inverse);
    };
    refine();
    if constexpr (!V::is_single) refine();
    const auto corrected = [&](V guess, V square) NL_LAMBDA {
      return fma(fma(-guess, guess, square), half_inverse, guess);
    };
    // Below this the residual underflows. Zero and infinity have made a NaN.
    auto usual = root > (V::is_single ? 0x1p-38 : 0x1p-450);
    if (__builtin_expect(all(usual), true)) return corrected(root, x);
    return select(usual, corrected(select(usual, root, 0), select(usual, x, 0)), sqrt(x));
  } else {
    return sqrt(x);
  }
}

/// Within 1.5 ULP.
template <class V>
NL_INLINE V inverse_sqrt(V x) {
  if constexpr (V::has_rsqrt_estimate) {
    V y = x.rsqrt_estimate();
    V e = fma(-(x * y), y, 1);
    // The series of (1 - e)^(-1/2).
    V series = V::is_single ? V(0.5) : fma(fma(fma(e, 35.0 / 128, 5.0 / 16), e, 0.375), e, 0.5);
    // At zero and infinity the estimate is exact.
    return select(is_nan(e), y, fma(y * e, series, y));
  } else {
    return 1 / sqrt(x);
  }
}

}  // namespace nonlin::NL_ISA
