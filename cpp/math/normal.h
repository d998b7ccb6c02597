// The tail of the standard normal distribution: Q(a) = exp(-a^2 / 2) / (2 divisor), for a >= 0.
#pragma once

#include "math/exp.h"
#include "math/negligible.h"

namespace nonlin::NL_ISA {

template <class V>
struct NormalTail {
  /// |x|, clamped where everything here is zero.
  V a;
  V minus_half_a;
  /// 1 / erfcx(a / sqrt(2)). It comes first, so that the bell is worked out during its latency.
  V divisor;
  /// exp(-a^2 / 2).
  Exponential<V> bell;

  NL_INLINE explicit NormalTail(V x)
      : a(clamp_high_tail(abs(x), kNormalLimit<V>)),
        minus_half_a(-0.5 * a),
        divisor(inverse_mills(a)),
        bell(bell_of(a, minus_half_a)) {}

  /// As exponential_of_product(), but the product of a tiny a does not underflow.
  static NL_INLINE Exponential<V> bell_of(V a, V minus_half_a) {
    V n = nearest_multiple_of_ln2(fma(a, minus_half_a, -kNegligible<V>));
    return {n, fma(n, -kLn2Low<V>, fma(a, minus_half_a, fma(n, -kLn2High<V>, -kNegligible<V>)))};
  }

  /// The asymptote is exact, so the polynomial's rounding errors fade.
  static NL_INLINE V inverse_mills(V a) {
    V s = a / (a + kMillsPivot<V>);
    return fma(a, kMillsSlope<V>, fma(s, mills_remainder(s - kMillsCentre<V>), 1));
  }
};

}  // namespace nonlin::NL_ISA
