// S-shaped functions, and what tanh leaves of x.
#pragma once

#include "math/logistic.h"
#include "math/normal.h"
#include "ops/linear.h"

namespace nonlin::NL_ISA {

/// Max error of sigmoid: 2.4 ULP at x = -3.4400616; f' 2.38, f'' 4.34.
template <class V>
struct Sigmoid {
  static constexpr bool handles_nan = true, first_handles_nan = true, saturates = true;
  NL_INLINE V value(V x) const { return logistic(x); }
  NL_INLINE V first(V x) const { return logistic_slope(x); }
  NL_INLINE V second(V x) const {
    auto logistic = Logistic<V>::at(abs(x));
    return flip_sign((logistic.slope() * -logistic.half_tanh()).value(), x);
  }
  NL_INLINE V first_from_y(V y) const { return fma(-y, y, y); }
  NL_INLINE V second_from_y(V y) const { return fma(y, -2, 1); }
  NL_INLINE V slope_spread(V y) const { return y; }
};

/// Max error of tanh: 2.59 ULP at x = 0.061199747; f' 2.38, f'' 4.34.
template <class V>
struct Tanh {
  static constexpr bool handles_nan = true, first_handles_nan = true, saturates = true;
  NL_INLINE V value(V x) const { return flip_sign(tanh_of_magnitude(x), x); }
  NL_INLINE V first(V x) const { return LiftedExp<V, 2>(minus_abs(x + x)).slope(); }
  NL_INLINE V second(V x) const { return tanh_curvature(x); }
  NL_INLINE V first_from_y(V y) const { return fma(-y, y, 1); }
  NL_INLINE V second_from_y(V y) const { return -2 * y; }
  /// It is the error of a y below 1 that counts, which is half that of one above.
  NL_INLINE V slope_spread(V) const { return 1; }
};

/// b tanh(a x).
/// Max error of stanh(0.6667, 1.716): 2.65 ULP at x = 0.21821289; f' 3.47, f'' 5.3.
template <class V>
struct ScaledTanh {
  /// Below this |2 a x| the function is linear, and a x might underflow where the result does not.
  static constexpr double kLinear = 0x1p-40;
  Slope<V> slope;
  Gain<V> a;
  V b;
  Scaled<V> ab;
  /// The x at which the derivative has vanished.
  V reach;
  /// Whether a and a b are so near 1 that products with them need no exponent of their own.
  bool has_modest_scales;

  NL_INLINE explicit ScaledTanh(const Params& p)
      : slope(p[0]),
        a(p[0]),
        b(p[1]),
        ab(a.parts * split_finite(b)),
        reach(-0.5 * LiftedExp<V>::lowest / abs(slope.factor)),
        has_modest_scales(all((abs(a.parts.exponent) <= 30) & (abs(ab.exponent) <= 8))) {}

  NL_INLINE V value(V x) const {
    V t = slope.times(x);
    auto is_linear = minus_abs(t) > -kLinear / 2;
    // The residuals of a tiny t would underflow.
    V curved = flip_sign(b_tanh_of_magnitude(V::has_lookup ? t : max(abs(t), kLinear / 2)), t);
    if (!any(is_linear)) return curved;
    return select(is_linear, has_modest_scales ? slope.factor * b * x : linear(ab, x).saturated(),
                  curved);
  }
  NL_INLINE V first(V x) const {
    if (!has_modest_scales) return scaled_first(x).saturated();
    V distance = min(abs(x), reach), rate = -2 * abs(slope.factor);
    LiftedExp<V> e(exponential_of_product(distance, rate), distance * rate);
    return e.lifted * (4 * slope.factor * b) / e.lifted_squared_sum();
  }
  NL_INLINE Scaled<V> scaled_first(V x) const { return at_double(x).slope() * (ab * 4); }
  NL_INLINE MaskOf<V> flat(V) const { return ab.mantissa == 0; }
  NL_INLINE V second(V x) const { return scaled_second(x).saturated(); }
  NL_INLINE Scaled<V> scaled_second(V x) const {
    auto doubled = at_double(x);
    Scaled<V> aab = ab * a.parts;
    return select(doubled.distance < kLinear, linear(aab * a.parts * -2, x),
                  doubled.slope() * flip_sign(doubled.half_tanh(), a.side(x)) * (aab * -8));
  }
  NL_INLINE MaskOf<V> straight(V x) const { return flat(x); }

  NL_INLINE V b_tanh_of_magnitude(V t) const {
    if constexpr (V::has_lookup) {
      return b * tanh_of_magnitude(t);
    } else {
      V decayed = expm1(clamp_low_tail(2 * minus_abs(t), -kNegligibleExp<V>));
      V tanh = decayed / (-2 - decayed);
      // Both a and b add a rounding to those of tanh, so the quotient's two are taken back.
      V excess = fma(tanh, decayed, fma(tanh, 2, decayed));
      return fma(b, tanh, excess * fma(tanh, -0.5 * b, -0.5 * b));
    }
  }
  NL_INLINE Logistic<V> at_double(V x) const { return Logistic<V>::at(a.doubled(), x); }
  static NL_INLINE Scaled<V> linear(Scaled<V> factor, V x) {
    return factor * split(clamp_to_finite(x));
  }
};

/// Max error of softsign: 1.5 ULP at x = 1023.0937; f' 3.46, f'' 5.46.
template <class V>
struct Softsign {
  static constexpr bool handles_nan = true;
  NL_INLINE V value(V x) const {
    V a = min(abs(x), V::largest);
    return flip_sign(a / (1 + a), x);
  }
  NL_INLINE V first(V x) const {
    V sum = 1 + abs(x);
    return 1 / (sum * sum);
  }
  NL_INLINE V second(V x) const {
    V inverse = 1 / (1 + abs(x));
    return select(x == 0, 0, flip_sign(-2 * inverse * inverse * inverse, x));
  }
};

/// Max error of erf: 3.07 ULP at x = 0.2238129; f' 1.91, f'' 2.61.
template <class V>
struct Erf {
  static constexpr bool handles_nan = true;
  /// Past this the derivatives are 0.
  static constexpr double kBellLimit = V::is_single ? 12 : 30;

  NL_INLINE V value(V x) const { return flip_sign(of_magnitude(x), x); }
  NL_INLINE V first(V x) const { return bell(clamp_high_tail(abs(x), kBellLimit)).value(); }
  NL_INLINE V second(V x) const {
    V a = min(abs(x), kBellLimit);
    return flip_sign((bell(a) * (-2 * a)).value(), x);
  }
  NL_INLINE MaskOf<V> moderate(V x) const { return abs(x) <= 7; }

  /// Never above 1. As 1 - e^-t, one formula serves both a small x and a large one.
  static NL_INLINE V of_magnitude(V x) {
    if constexpr (V::has_lookup) {
      return fitted<kErf>(max(minus_abs(x), kErf.low));
    } else {
      V a = min(abs(x), kErfLimit<V>);
      return abs(expm1(fma(a * erfc_decay_remainder(a), -a, a * -kPeak)));
    }
  }
  static constexpr double kPeak = 2 * std::numbers::inv_sqrtpi;
  static NL_INLINE Scaled<V> bell(V a) { return NormalTail<V>::bell_of(a, -a).times(kPeak); }
};

/// Max error of tanh_shrink: 2.82 ULP at x = 0.7702357; f' 5.73, f'' 4.34.
template <class V>
struct TanhShrink {
  /// Below these, x^3 / 3 and x^2 round to 0, which is quicker to select than to underflow to.
  static constexpr double kZeroValue = V::is_single ? 0x1p-50 : 0x1p-358,
                          kZeroSlope = V::is_single ? 0x1p-75 : 0x1p-538;

  NL_INLINE V value(V x) const {
    return flip_sign(of_magnitude(select(abs(x) < kZeroValue, 0, abs(x))), x);
  }
  NL_INLINE V first(V x) const {
    V tanh = select(abs(x) < kZeroSlope, 0, tanh_of_magnitude(x));
    return tanh * tanh;
  }
  NL_INLINE V second(V x) const { return -tanh_curvature(x); }

  static NL_INLINE V of_magnitude(V a) {
    if constexpr (V::has_lookup) {
      // Past the fit's range the function rises as x does.
      V t = max(-a, kTanhShrink.low);
      return fma(t * t, t * -fitted<kTanhShrink>(t), t + a);
    } else {
      Wide<V> square = exact_product(a, a);
      Wide<V> cube = square * a;
      V near = fma(cube.high, tanh_remainder(square.high), cube.low * 0.3);
      return select(a < 1, near, (a - 1) + 2 / (2 + expm1(min(a + a, kNegligibleExp<V>))));
    }
  }
};

}  // namespace nonlin::NL_ISA
