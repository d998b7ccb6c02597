// S-shaped functions, and what tanh leaves of x.
#pragma once

#include "math/logistic.h"
#include "math/normal.h"
#include "math/roots.h"
#include "ops/linear.h"
#include "ops/passes.h"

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
  static constexpr bool handles_nan = true;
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
    V t = slope.factor * x;
    // Not for a NaN, which is also what 0 makes of an infinite x.
    auto is_curved = abs(t) >= kLinear / 2;
    if (__builtin_expect(all(is_curved), true)) return curved(abs(t), t);
    V straight = has_modest_scales ? slope.factor * b * x : linear(ab, x).saturated();
    // The residuals of a tiny t would underflow.
    if (any(is_curved)) straight = select(is_curved, curved(max(abs(t), kLinear / 2), t), straight);
    return pass_nan(x, straight);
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

  NL_INLINE V curved(V magnitude, V sign) const {
    if constexpr (V::has_lookup) {
      return flip_sign(b * tanh_of_magnitude(magnitude), sign);
    } else {
      V decayed = expm1(max(-2 * magnitude, -kNegligibleExp<V>));
      V tanh = decayed / (-2 - decayed);
      // Both a and b add a rounding to those of tanh, so the quotient's two are taken back.
      V excess = fma(tanh, decayed, fma(tanh, 2, decayed));
      return flip_sign(fma(b, tanh, excess * fma(tanh, -0.5 * b, -0.5 * b)), sign);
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

/// Max error of erf: 3.14 ULP at x = 0.055338196; f' 1.91, f'' 2.61.
template <class V>
struct Erf {
  static constexpr bool handles_nan = true;
  /// Past this the derivatives are 0.
  static constexpr double kBellLimit = V::is_single ? 12 : 30;

  NL_INLINE V value(V x) const {
    if constexpr (V::has_lookup) {
      return flip_sign(fitted<kErf>(max(minus_abs(x), kErf.low)), x);
    } else {
      V u = tangent(x);
      return u / quick_sqrt(fma(u, u, 1));
    }
  }
  NL_INLINE V first(V x) const {
    return lowered(bell(clamp_high_tail(abs(x), kBellLimit)).lifted());
  }
  NL_INLINE V second(V x) const {
    V a = min(abs(x), kBellLimit);
    return flip_sign((bell(a) * (-2 * a)).value(), x);
  }
  NL_INLINE MaskOf<V> moderate(V x) const { return abs(x) <= 7; }

  /// Of the angle whose sine is erf(x). Its errors fade as that nears 1, which it cannot exceed.
  static NL_INLINE V tangent(V x) {
    V near = clamp(x, -kErfLimit<V>, kErfLimit<V>);
    return fma(near, erf_tangent_remainder(square_beside_one(near)), near);
  }
  static constexpr double kPeak = 2 * std::numbers::inv_sqrtpi;
  static NL_INLINE Scaled<V> bell(V a) { return NormalTail<V>::bell_of(a, -a).times(kPeak); }
};

/// Max error of tanh_shrink: 2.82 ULP at x = 0.7702357; f' 3.42, f'' 4.34.
template <class V>
struct TanhShrink {
  static constexpr bool handles_nan = true;
  /// Below these, x^3 / 3 and x^2 round to 0, which is quicker to select than to underflow to.
  static constexpr double kZeroValue = V::is_single ? 0x1p-50 : 0x1p-358,
                          kZeroSlope = V::is_single ? 0x1p-75 : 0x1p-538;

  NL_INLINE V value(V x) const {
    V kept = flushed(x, V(kZeroValue));
    if constexpr (V::has_lookup) {
      // Past the fit's range the function rises as x does.
      V a = abs(kept), t = max(-a, kTanhShrink.low);
      return pass_nan(x, flip_sign(fma(t * t, t * -fitted<kTanhShrink>(t), t + a), x));
    } else {
      return from_fraction(kept, [](V a, V b) NL_LAMBDA { return a / b; });
    }
  }
  NL_INLINE V first(V x) const {
    if constexpr (V::has_lookup) {
      V tanh = select(abs(x) < kZeroSlope, 0, tanh_of_magnitude(x));
      return tanh * tanh;
    } else {
      V a = select(abs(x) < kZeroSlope, 0, min(abs(x), kTanhLimit<V> + 1));
      V z = square_beside_one(a);
      V squared_sinh = a * fma(a * z, squared_sinh_remainder(z), a);
      return squared_sinh / (1 + squared_sinh);
    }
  }
  NL_INLINE V second(V x) const { return -tanh_curvature(x); }

  /// By tanh's continued fraction it is x z / (z + 3 + z rest) for z = x^2, where nothing cancels.
  static NL_INLINE V from_fraction(V x, auto divide) {
    V near = clamp(x, -kTanhLimit<V>, kTanhLimit<V>), z = near * near;
    V rest = divide(fma(z, tanh_fraction_top(z), 0.2), fma(z, tanh_fraction_bottom(z), 1));
    return fma(near, divide(z, fma(z, 1 + rest, 3)), -(near - x));
  }
};

}  // namespace nonlin::NL_ISA
