// Functions whose derivative is a constant. Their backward is Identity, Constant or Scale of dy.
#pragma once

#include "ops/passes.h"

namespace nonlin::NL_ISA {

/// A factor whose product with an infinity takes its limit: 0 for a factor of 0.
template <class V>
struct Slope {
  V factor, bound;

  NL_INLINE explicit Slope(double slope)
      : factor(slope), bound(select(factor == 0, V(V::largest), V::infinity)) {}
  NL_INLINE V times(V x) const { return factor * clamp_tails(x, -bound, bound); }
  NL_INLINE V times_plus(V x, V offset) const {
    return fma(factor, clamp_tails(x, -bound, bound), offset);
  }
};

/// Max error of identity: exact.
template <class V>
struct Identity {
  static constexpr bool handles_nan = true;
  NL_INLINE V value(V x) const { return x; }
};

/// Max error of pow(0), sampled: exact.
template <class V>
struct Constant {
  static constexpr bool handles_nan = true;
  static constexpr bool reads_nothing = true;
  V constant;

  NL_INLINE explicit Constant(const Params& p) : constant(p[0]) {}
  NL_INLINE V value(V) const { return constant; }
};

/// A backward, and no activation: one correctly rounded product.
template <class V>
struct Scale {
  static constexpr bool handles_nan = true;
  V factor;

  NL_INLINE explicit Scale(const Params& p) : factor(p[0]) {}
  NL_INLINE V value(V x) const { return factor * x; }
};

/// Max error of axpb(-0.7, 1, 3.3), sampled: 0.5 ULP at x = -251.98741; f' exact, f'' exact.
template <class V>
struct Affine {
  static constexpr bool handles_nan = true;
  Slope<V> slope;
  V offset;

  NL_INLINE explicit Affine(const Params& p) : slope(p[0]), offset(p[1]) {}
  NL_INLINE V value(V x) const { return slope.times_plus(x, offset); }
};

/// Max error of ceil: exact.
template <class V>
struct Ceil {
  static constexpr bool handles_nan = true;
  NL_INLINE V value(V x) const { return ceil(x); }
};

/// Max error of floor: exact.
template <class V>
struct Floor {
  static constexpr bool handles_nan = true;
  NL_INLINE V value(V x) const { return floor(x); }
};

/// Max error of round(even): exact.
template <class V>
struct RoundToEven {
  static constexpr bool handles_nan = true;
  NL_INLINE V value(V x) const { return nearest_even(x); }
};

/// Max error of round(away): exact.
template <class V>
struct RoundAway {
  NL_INLINE V value(V x) const {
    // A whole half would round the number just below 0.5 up to 1.
    constexpr double kJustUnderHalf = V::is_single ? 0.5 - 0x1p-25 : 0.5 - 0x1p-54;
    return flip_sign(floor(abs(x) + kJustUnderHalf), x);
  }
};

}  // namespace nonlin::NL_ISA
