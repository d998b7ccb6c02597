#pragma once

#include "math/roots.h"
#include "math/trig.h"
#include "ops/passes.h"

namespace nonlin::NL_ISA {

/// Max error of sin: 1.86 ULP at x = 7.8100543; f' 1.86, f'' 1.86.
template <class V>
struct Sin {
  static constexpr bool handles_nan = true;
  NL_INLINE V value(V x) const { return sin(x); }
  NL_INLINE V first(V x) const { return cos(x); }
  NL_INLINE V second(V x) const { return -sin(x); }
};

/// Max error of cos: 1.86 ULP at x = 8.08719e+12; f' 1.86, f'' 1.86.
template <class V>
struct Cos {
  static constexpr bool handles_nan = true;
  NL_INLINE V value(V x) const { return cos(x); }
  NL_INLINE V first(V x) const { return -sin(x); }
  NL_INLINE V second(V x) const { return -cos(x); }
};

/// Max error of asin: 2.35 ULP at x = 0.50024486; f' 1.93, f'' 3.53.
template <class V>
struct Asin {
  static constexpr bool handles_nan = true;
  NL_INLINE V value(V x) const { return asin(x); }
  NL_INLINE V first(V x) const { return inverse_sqrt(fma(-x, x, 1)); }
  NL_INLINE V second(V x) const {
    V gap = fma(-x, x, 1);
    return x / (gap * sqrt(gap));
  }
};

/// Max error of acos: 1.26 ULP at x = -0.50042796; f' 1.93, f'' 3.53.
template <class V>
struct Acos {
  NL_INLINE V value(V x) const { return acos(x); }
  NL_INLINE V first(V x) const { return -Asin<V>().first(x); }
  NL_INLINE V second(V x) const { return -Asin<V>().second(x); }
};

/// Max error of atan: 2.04 ULP at x = 1.0204061; f' 2, f'' 4.26.
template <class V>
struct Atan {
  static constexpr bool handles_nan = true;
  NL_INLINE V value(V x) const { return atan(x); }
  NL_INLINE V first(V x) const { return 1 / fma(x, x, 1); }
  NL_INLINE V second(V x) const { return clamp_to_finite(x) * first(x) * (-2 * first(x)); }
};

}  // namespace nonlin::NL_ISA
