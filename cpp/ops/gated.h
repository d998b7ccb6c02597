// x times a gate that rises from 0 to 1.
//
// Where the gate has g(x) + g(-x) = 1, so has the derivative. Tables then cover the negative side,
// where it is small, and are mirrored.
#pragma once

#include "math/logistic.h"
#include "math/normal.h"
#include "math/tables.h"
#include "ops/passes.h"

namespace nonlin::NL_ISA {

template <class V>
NL_INLINE V mirrored(MaskOf<V> negative, V on_negative_side) {
  return select(negative, on_negative_side, 1 - on_negative_side);
}

/// x g(x) for such a gate, which is fitted on the negative side.
template <const auto& kGate, int kZero = 0, class V, class General>
NL_INLINE V gated_value(V x, General general) {
  return fitted_or<kGate, kZero>(
      x, minus_abs(x), [&](V t, V gate) NL_LAMBDA { return fma(t, gate, max(x, -0.0)); }, general);
}

/// Its derivative.
template <const auto& kSlope, int kZero = 0, class V, class General>
NL_INLINE V gated_slope(V x, General general) {
  return fitted_or<kSlope, kZero>(
      x, minus_abs(x), [&](V, V slope) NL_LAMBDA { return mirrored(x < 0, slope); }, general);
}

/// The second derivative of t s(t).
template <class V>
NL_INLINE Scaled<V> logistic_gate_curvature(const Logistic<V>& logistic) {
  V a = logistic.distance, e = logistic.e;
  return logistic.slope() * (fma(e, 2 + a, 2 - a) / (1 + e));
}

/// Max error of gelu: 3.01 ULP at x = -0.14024016; f' 3.91, f'' 2.77.
template <class V>
struct Gelu {
  static constexpr bool handles_nan = true;
  NL_INLINE V value(V x) const {
    return gated_value<kGeluGate, -int(kNormalLimit<V>)>(
        x, [&]() NL_LAMBDA { return max(x, -0.0) - lowered(NormalTail<V>(x).times_a().lifted()); });
  }
  NL_INLINE V first(V x) const {
    return gated_slope<kGeluSlope, -int(kNormalLimit<V>)>(x, [&]() NL_LAMBDA {
      return mirrored(x < 0, lowered_with_sign(NormalTail<V>(x).slope_of_times_a().lifted()));
    });
  }
  NL_INLINE V second(V x) const {
    NormalTail<V> tail(x);
    return tail.bell().times(fma(-tail.a, tail.a, 2) * kNormalPeak<V>).value();
  }
  NL_INLINE MaskOf<V> moderate(V x) const { return abs(x) <= 12; }
};

/// x s(t), with t = x (kLinear + kCubic x^2).
/// Max error of gelu_tanh: 2.57 ULP at x = -4.9946513; f' 5.11, f'' 8.25.
template <class V>
struct GeluTanh {
  static constexpr bool handles_nan = true;
  static constexpr double kCubic = kGeluCubic<V>;
  static constexpr double kLinear = kCubic * (kGeluShiftHigh<V> + kGeluShiftLow<V>);
  /// Below the one the gate is 0, and above the other it is 1.
  static constexpr double kGateIsZero = V::is_single ? -12 : -23, kGateIsOne = 8;

  NL_INLINE V value(V x) const {
    return gated_value<kGeluTanhGate, int(kGateIsZero)>(x, [&]() NL_LAMBDA {
      V above = clamp_low_tail(x, kGateIsZero);
      Scaled<V> y = gate(clamp_high_tail(above, kGateIsOne)).times(above);
      if constexpr (V::is_moderate) return y.mantissa;
      V below_zero = Scaled<V>{max(0 - y.mantissa, 0), y.exponent}.lifted();
      return max(y.mantissa, -0.0) - lowered(below_zero);
    });
  }
  NL_INLINE V first(V x) const {
    return gated_slope<kGeluTanhSlope, int(kGateIsZero)>(x, [&]() NL_LAMBDA {
      V near = clamp_tails(x, kGateIsZero, kGateIsOne);
      return lowered_with_sign(gate(near).slope(fma(near, rate(near), 1)).lifted());
    });
  }
  NL_INLINE V second(V x) const {
    V a = min(abs(x), -kGateIsZero);
    auto [nearest, r] = minus_t(a);
    auto logistic = Logistic<V>::of({nearest.n, r});
    V rising = fma(a * a, 12 * kCubic, 2 * kLinear);
    return (logistic.slope() * fma(-(a * rate(a)), rate(a) * logistic.half_tanh(), rising)).value();
  }
  /// There |t| is at most the gate's kModerate.
  NL_INLINE MaskOf<V> moderate(V x) const { return abs(x) <= 7.375; }

  struct Reduced {
    NearestExponent<V> nearest;
    V r;
  };
  /// -t = n ln 2 + r. It is never rounded, since its error would grow |t| times in the tail. As
  /// t = kCubic x (x^2 + shift), the reduction comes before the product with kCubic.
  static NL_INLINE Reduced minus_t(V x) {
    x = x + kNegligible<V>;  // Or the low part of a tiny one's square would underflow.
    V high = fma(x, x, kGeluShiftHigh<V>);
    V low = fma(x, x, kGeluShiftHigh<V> - high) + kGeluShiftLow<V>;
    NearestExponent<V> nearest(x * (-kCubic * std::numbers::log2e), high);
    V rest = fma(x, high, nearest.n * kGeluLn2High<V>);
    return {nearest, fma(x, low, fma(nearest.n, kGeluLn2Low<V>, rest)) * -kCubic};
  }
  static NL_INLINE LogisticGate<V> gate(V x) {
    auto [nearest, r] = minus_t(x);
    return {nearest, r};
  }
  /// t'.
  static NL_INLINE V rate(V x) { return fma(square_beside_one(x), 3 * kCubic, kLinear); }
};

/// swish with beta = 1.
/// Max error of swish(1): 2.39 ULP at x = -16.684786; f' 4.14, f'' 4.77.
template <class V>
struct Silu {
  static constexpr bool handles_nan = true, first_handles_nan = true;
  NL_INLINE V value(V x) const { return gate(x).times(above_tail(x)).value(); }
  NL_INLINE V first(V x) const {
    return gated_slope<kSiluSlope>(
        x, [&]() NL_LAMBDA { return pass_nan(x, gate(x).slope(1 + within_tails(x)).value()); });
  }
  NL_INLINE V second(V x) const { return logistic_gate_curvature(Logistic<V>::at(abs(x))).value(); }
  NL_INLINE MaskOf<V> moderate(V x) const { return abs(x) <= LogisticGate<V>::kModerate; }

  static NL_INLINE V above_tail(V x) { return clamp_low_tail(x, -kExpLimit<V>); }
  static NL_INLINE V within_tails(V x) { return clamp_high_tail(above_tail(x), kModerateExp); }
  static NL_INLINE LogisticGate<V> gate(V x) {
    V t = within_tails(x);
    NearestExponent<V> nearest(t, -std::numbers::log2e);
    return {nearest, reduced_by_ln2(-t, nearest.n)};
  }
};

/// Max error of swish(1.702): 2.49 ULP at x = -9.921214; f' 4.61, f'' 6.49.
template <class V>
struct Swish {
  Gain<V> beta;

  NL_INLINE explicit Swish(const Params& p) : beta(p[0]) {}
  NL_INLINE V value(V x) const {
    LogisticGate<V> at_x = gate(cofactor(x));
    if constexpr (V::is_moderate) return at_x.times(x).mantissa;
    // With a small beta, x is huge in the tail.
    Scaled<V> parts = select(at_x.exponent < 0, split(clamp_to_finite(x)), Scaled<V>{x, 0});
    return (at_x.times(parts.mantissa) * Scaled<V>{1, parts.exponent}).saturated();
  }
  NL_INLINE V first(V x) const {
    V u = cofactor(x);
    return gate(u).slope(fma(u, abs(beta.parts.mantissa), 1)).saturated();
  }
  NL_INLINE V second(V x) const {
    return (logistic_gate_curvature(Logistic<V>::at(beta, x)) * beta.parts).saturated();
  }
  NL_INLINE MaskOf<V> straight(V) const { return beta.parts.mantissa == 0; }
  NL_INLINE MaskOf<V> moderate(V x) const { return beta.moderate(x, LogisticGate<V>::kModerate); }

  /// What to multiply by beta's |mantissa| to get beta x, clamped where the gate is 0 or 1.
  NL_INLINE V cofactor(V x) const {
    V shifted = ldexp(beta.side(x), max(beta.parts.exponent, -kLdexpReach<V>));
    return clamp_tails(shifted, -kScaledExpLimit<V> / 0.75, 56);
  }
  NL_INLINE LogisticGate<V> gate(V u) const {
    V rate = minus_abs(beta.parts.mantissa);
    NearestExponent<V> nearest(u, rate * std::numbers::log2e);
    return {nearest, reduced_by_ln2(u, rate, nearest.n)};
  }
};

/// With u = e^x, the gate tanh(softplus(x)) is u (u + 2) / (u^2 + 2 u + 2).
/// Max error of mish: 2.57 ULP at x = -0.00040596141; f' 6.54, f'' 8.07.
template <class V>
struct Mish {
  static constexpr bool handles_nan = true;
  NL_INLINE V value(V x) const {
    return fitted_or<kMishGate>(
        x, x, [&](V, V gate) NL_LAMBDA { return x * gate; },
        [&]() NL_LAMBDA { return pass_nan(x, general_value(x)); });
  }
  NL_INLINE V first(V x) const {
    return fitted_or<kMishSlope>(
        x, x, [](V, V slope) NL_LAMBDA { return slope; },
        [&]() NL_LAMBDA { return general_first(x); });
  }
  NL_INLINE V second(V x) const {
    auto logistic = Logistic<V>::at(abs(x));
    V a = logistic.distance, e = logistic.e, m = logistic.tail.mantissa();
    auto negative = x < 0;
    V left = fma(fma(fma(e, 2 + 2 * a, fma(a, 3, 6)), e, fma(a, -2, 8)), e, fma(a, -2, 4));
    V right = fma(fma(fma(e, fma(a, 2, 4), fma(a, 2, 8)), e, fma(a, -3, 6)), e, fma(a, -2, 2));
    V divisor = select(negative, fma(e, e + 2, 2), fma(e + e, e + 1, 1));
    V ratio = 4 * m * select(negative, left, m * right) / (divisor * divisor * divisor);
    V n = logistic.tail.n;
    return Scaled<V>{ratio, select(negative, n, n + n)}.saturated();
  }
  NL_INLINE MaskOf<V> moderate(V x) const { return abs(x) <= kModerateExp; }

  static NL_INLINE V general_value(V x) {
    auto logistic = Logistic<V>::at(abs(x));
    V e = logistic.e;
    auto negative = x < 0;
    // The gate is e or 1, less a share of at most 0.4 whose errors count for less.
    V part = fma(e, e, select(negative, e, kNegligible<V>));
    V share = part / (part + (e + select(negative, V(2), 0.5)));
    V lead = select(negative, logistic.tail.times(-logistic.distance).value(), x);
    return fma(-clamp_high_tail(lead, V::largest), share, lead);
  }
  static NL_INLINE V general_first(V x) {
    V t = min(clamp_low_tail(x, -kExpLimit<V>), kNegligibleExp<V> + 2);
    Exponential<V> growth = exponential(t);
    V u = growth.scaled().beside_one();
    V divisor = fma(u, u + 2, 2);
    V sum = fma(fma(t, u, t) / divisor, 4, u + 2);
    return Scaled<V>{growth.mantissa() * sum / divisor, growth.n}.value();
  }
};

}  // namespace nonlin::NL_ISA
