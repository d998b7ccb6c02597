// Logarithms: of x, and of what would lose its digits if it were rounded first.
#pragma once

#include "math/exp.h"
#include "math/log.h"
#include "ops/passes.h"

namespace nonlin::NL_ISA {

/// `result`, but NaN where `argument` is negative, which a moderate one is not.
template <class V>
NL_INLINE V unless_negative(V argument, V result) {
  return V::is_moderate ? result : select(argument < 0, V::nan, result);
}

/// 1 / x where that overflows.
template <class V>
NL_INLINE Scaled<V> scaled_inverse(V x) {
  return Scaled<V>{1, 0} / split(abs(x));
}

/// Max error of log: 0.97 ULP at x = 0.37403086; f' 0.5, f'' 1.9.
template <class V>
struct Log {
  static constexpr double degree = 0;
  static constexpr bool handles_nan = true;
  NL_INLINE V value(V x) const { return unless_negative(x, log_abs(x)); }
  NL_INLINE V first(V x) const { return unless_negative(x, 1 / (V::is_moderate ? x : abs(x))); }
  NL_INLINE V second(V x) const {
    V inverse = 1 / x;
    return unless_negative(x, -inverse * inverse);
  }
  NL_INLINE MaskOf<V> moderate(V x) const { return (x >= V::smallest_normal) & (x <= V::largest); }
};

/// Max error of log1p: 0.96 ULP at x = -0.35934752; f' 1.5, f'' 3.5.
template <class V>
struct Log1p {
  NL_INLINE V value(V x) const {
    V y = log1p(x);
    if constexpr (!V::is_moderate) y = select((x == -1) | (x == V::infinity), V::infinity, y);
    return unless_negative(1 + x, with_sign_of(y, x));
  }
  NL_INLINE V first(V x) const { return unless_negative(1 + x, 1 / (1 + x)); }
  NL_INLINE V second(V x) const {
    V inverse = first(x);
    // Of two NaNs with different signs, a product could give either.
    return -(inverse * inverse);
  }
  NL_INLINE MaskOf<V> moderate(V x) const { return (x > -1) & (x <= 0x1p90); }
};

/// Max error of logit: 1.56 ULP at x = 0.5860048; f' 1.5, f'' 4.83.
template <class V>
struct Logit {
  /// With q the lesser of p and 1 - p, and b = q 2^n near 1 - q, the magnitude is n ln 2 +
  /// log((1 - q) / b). That quotient's s takes one division, and its numerator does not cancel.
  NL_INLINE V value(V p) const {
    V q = min(1 - p, p);
    Scaled<V> parts = split(q);
    auto halves = parts.mantissa > fma(q, -std::numbers::sqrt2, std::numbers::sqrt2);
    V b = select(halves, 0.5 * parts.mantissa, parts.mantissa);
    V n = select(halves, -1, V(0)) - parts.exponent;
    V s = ((0.5 - b) + (0.5 - q)) / (1 + (b - q)), z = s * s;
    V magnitude = fma(n, std::numbers::ln2, fma(s * z, log_remainder(z), s + s));
    return unless_negative(q, flip_sign(magnitude, p - 0.5));
  }
  NL_INLINE V first(V p) const { return unless_negative(variance(p), 1 / abs(variance(p))); }
  NL_INLINE V second(V p) const {
    V slope = first(p);
    return fma(p, 2, -1) * slope * slope;
  }
  NL_INLINE Scaled<V> scaled_first(V p) const { return scaled_inverse(variance(p)); }
  NL_INLINE Scaled<V> scaled_second(V p) const {
    return scaled_first(p) * scaled_first(p) * fma(p, 2, -1);
  }
  NL_INLINE MaskOf<V> moderate(V p) const { return (p >= V::smallest_normal) & (p < 1); }
  /// With the poles, where saturated probabilities lie.
  NL_INLINE MaskOf<V> moderate_for_first(V p) const {
    return (variance(p) >= V::smallest_normal) | (variance(p) == 0);
  }

  static NL_INLINE V variance(V p) { return fma(-p, p, p); }
};

/// log(1 - e^-x).
/// Max error of log1mexp: 2.86 ULP at x = 1.0170238; f' 2.52, f'' 4.66.
template <class V>
struct Log1mexp {
  /// e^-|x| and 1 - e^-|x|, each to its last digits.
  struct Shares {
    V tail, rest;

    NL_INLINE explicit Shares(V x) {
      Exponential<V> e = exponential(clamp_low_tail(minus_abs(x), -kExpLimit<V>));
      tail = e.scaled().value();
      rest = 0 - e.minus_one(pow2(clamp_low_tail(e.n, -100)));
    }
  };

  NL_INLINE V value(V x) const {
    Shares shares(x);
    Scaled<V> parts = split(shares.rest);
    V f = select(parts.exponent == 0, -shares.tail, parts.mantissa - 1);
    return unless_negative(x, log_of_parts(parts.exponent, f));
  }
  NL_INLINE V first(V x) const {
    Shares shares(x);
    return unless_negative(x, shares.tail / shares.rest);
  }
  NL_INLINE V second(V x) const { return -first(x) / Shares(x).rest; }
  /// Where the derivatives overflow, they are those of log(x).
  NL_INLINE Scaled<V> scaled_first(V x) const { return scaled_inverse(x); }
  NL_INLINE Scaled<V> scaled_second(V x) const { return scaled_first(x) * scaled_first(x) * V(-1); }
  NL_INLINE MaskOf<V> moderate(V x) const {
    return (x >= V::smallest_normal) & (x <= kModerateExp);
  }
};

}  // namespace nonlin::NL_ISA
