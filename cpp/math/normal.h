// The tail of the standard normal distribution: Q(a) = exp(-a^2 / 2) erfcx(a / sqrt(2)) / 2.
#pragma once

#include "math/exp.h"
#include "math/negligible.h"

namespace nonlin::NL_ISA {

template <class V>
struct NormalTail {
  /// |x|, clamped where everything here is zero.
  V a;
  V minus_half_a;

  NL_INLINE explicit NormalTail(V x)
      : a(clamp_high_tail(abs(x), kNormalLimit<V>)), minus_half_a(-0.5 * a) {}

  /// exp(-a^2 / 2). It comes second below, so that it is worked out during the other factor's
  /// latency.
  NL_INLINE Exponential<V> bell() const { return bell_of(a, minus_half_a); }

  /// a Q(a).
  NL_INLINE Scaled<V> times_a() const {
    // This is -1 / erfcx. The asymptote is exact, so the polynomial's rounding errors fade.
    V s = a / (a + kMillsPivot<V>);
    V divisor = fma(a, -kMillsSlope<V>, fma(-s, mills_remainder(s - kMillsCentre<V>), -1));
    return bell().times(minus_half_a / divisor);
  }
  /// Its derivative, whose looser bound leaves room for a plain ratio of polynomials.
  NL_INLINE Scaled<V> slope_of_times_a() const {
    V half_erfcx = fma(a, half_erfcx_top(a), 0.5) / fma(a, half_erfcx_bottom(a), 1);
    V factor = fma(a, -kNormalPeak<V>, half_erfcx);
    return bell().times(factor);
  }

  /// As exponential_of_product(), but the product of a tiny a does not underflow.
  static NL_INLINE Exponential<V> bell_of(V a, V minus_half_a) {
    V n = nearest_multiple_of_ln2(fma(a, minus_half_a, -kNegligible<V>));
    return {n, fma(n, -kLn2Low<V>, fma(a, minus_half_a, fma(n, -kLn2High<V>, -kNegligible<V>)))};
  }
};

}  // namespace nonlin::NL_ISA
