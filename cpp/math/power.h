// x^(p - k) for any finite p and a small integer k, with the special cases of C's pow.
#pragma once

#include "math/exp.h"
#include "math/log.h"

namespace nonlin::NL_ISA {

template <class V>
struct RealPower {
  Wide<V> exponent;
  /// -1 or 1.
  V negative_base_sign;
  /// Bases below this, other than -infinity, have no real power.
  V lowest_base;

  NL_INLINE RealPower(V p, int k) : exponent(exact_sum(p, V(-k))) {
    auto integer = floor(p) == p;
    V even_sign = k % 2 == 0 ? 1 : -1;
    negative_base_sign =
        select(integer, select(floor(0.5 * p) == 0.5 * p, even_sign, -even_sign), 1);
    lowest_base = select(integer, V(-V::infinity), 0);
  }

  /// |x|^exponent. Its n needs Scaled::saturated().
  NL_INLINE Exponential<V> magnitude(V x) const {
    constexpr double kLimit = kScaledExpLimit<V>;
    Wide<V> t = wide_log_abs(x) * exponent;
    if constexpr (V::is_moderate) return exponential(t);
    V high = select(exponent.high == 0, 0, clamp(t.high, -kLimit, kLimit));
    return exponential(Wide<V>{high, select(abs(t.high) < kLimit, t.low, 0)});
  }

  /// The power's sign: -1, 1, or NaN outside the domain.
  NL_INLINE V sign(V x) const {
    V real = flip_sign(V(1), bits_and(x, negative_base_sign));
    return select(V::is_moderate ? x < lowest_base : (x < lowest_base) & (x > -V::infinity), V::nan,
                  real);
  }

  /// factor x^exponent. It needs Scaled::saturated().
  NL_INLINE Scaled<V> times(Scaled<V> factor, V x) const {
    Scaled<V> product = magnitude(x).times(factor.mantissa * sign(x));
    return {product.mantissa, product.exponent + factor.exponent};
  }
};

}  // namespace nonlin::NL_ISA
