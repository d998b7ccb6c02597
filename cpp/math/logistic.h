// The logistic function s(t) and its kin, all from e = exp(-|t|), which cannot overflow.
#pragma once

#include "math/exp.h"
#include "math/log.h"
#include "math/tables.h"

namespace nonlin::NL_ISA {

/// A parameter that multiplies x on the way into an exponential. It may be of any size, or zero.
template <class V>
struct Gain {
  Scaled<V> parts;

  NL_INLINE explicit Gain(double gain) : parts(split_finite(V(gain))) {}

  NL_INLINE Gain doubled() const {
    Gain twice = *this;
    twice.parts.exponent = parts.exponent + 1;
    return twice;
  }

  /// What to multiply by |mantissa| to get |gain x|, clamped where that is past `limit`.
  NL_INLINE V cofactor(V x, double limit) const {
    return clamp_high_tail(ldexp(abs(x), max(parts.exponent, -kLdexpReach<V>)), limit / 0.75);
  }
  /// Where |gain x| is within the limit, and the gain and x are moderate.
  NL_INLINE MaskOf<V> moderate(V x, double limit = kModerateExp) const {
    V reach = moderate_reach(parts, ldexp(V(limit / 1.5), -parts.exponent));
    return (abs(x) <= reach) & (abs(x) >= 0x1p-60);
  }
  /// A number with the sign of gain x.
  NL_INLINE V side(V x) const { return flip_sign(x, parts.mantissa); }
};

template <class V>
struct Logistic {
  /// |t|, rounded and clamped.
  V distance;
  Exponential<V> tail;
  V e;

  /// At |t| = distance. The results' exponents suit Scaled::value().
  static NL_INLINE Logistic at(V distance) {
    V t = clamp_low_tail(-distance, -kExpLimit<V>);
    Exponential<V> tail = exponential(t);
    return {-t, tail, tail.scaled().value()};
  }

  /// From e^-|t|, which does not tell the distance. Only for the derivatives.
  static NL_INLINE Logistic of(const Exponential<V>& tail) {
    return {V::nan, tail, tail.scaled().beside_one()};
  }

  /// At t = gain x. The results need Scaled::saturated().
  static NL_INLINE Logistic at(const Gain<V>& gain, V x) {
    V cofactor = gain.cofactor(x, kScaledExpLimit<V>);
    V mantissa = abs(gain.parts.mantissa);
    Exponential<V> tail = exponential_of_product(cofactor, -mantissa);
    return {cofactor * mantissa, tail, tail.scaled().saturated()};
  }

  /// s(t), given where t is negative.
  NL_INLINE V value(MaskOf<V> negative) const { return select(negative, e, 1) / (1 + e); }

  /// (1 + e)^2.
  NL_INLINE V squared_sum() const { return fma(e, 2 + e, 1); }

  /// s'(t).
  NL_INLINE Scaled<V> slope() const { return {tail.mantissa() / squared_sum(), tail.n}; }

  /// tanh(|t| / 2), which is |s''(t)| / s'(t).
  NL_INLINE V half_tanh() const {
    return (0 - tail.minus_one(Scaled<V>{1, tail.n}.saturated())) / (1 + e);
  }

  /// log(1 + e).
  NL_INLINE Scaled<V> log_sum() const {
    V m = tail.mantissa();
    return {fma(-m, log1p_shortfall(e), m), tail.n};
  }
};

/// s(t) = 1 / (1 + e^-t) as a factor of x. This form needs no selection. Past 2^kMost the 1 has
/// vanished, so the rest of the power is held apart, where it cannot overflow.
template <class V>
struct LogisticGate {
  /// The square of such a power is finite too.
  static constexpr int kMost = 60;
  /// Up to this -t, nothing is held apart.
  static constexpr double kModerate = 41;
  V odds, sum, exponent;

  /// From e^-t = 2^n e^r, where 2^n is not subnormal.
  NL_INLINE LogisticGate(NearestExponent<V> nearest, V r) {
    V capped = clamp_high_tail(nearest.biased, nearest.kBias + kMost);
    V power = bits_left(capped, V::fraction_bits);
    V mantissa = Exponential<V>(nearest.n, r).mantissa();
    odds = mantissa * power;
    sum = fma(mantissa, power, 1);
    exponent = V::is_moderate ? V(0) : capped - nearest.biased;
  }
  NL_INLINE Scaled<V> times(V x) const { return {x / sum, exponent}; }
  /// The derivative of x s(t), given 1 + x t'.
  NL_INLINE Scaled<V> slope(V one_plus_reach) const {
    return {fma(odds, one_plus_reach, 1) / fma(odds, 2 + odds, 1), exponent};
  }
};

/// 2^kShift e^t, times a `lift` that keeps it normal until it vanishes. From there on it is 0. So
/// a quotient of it rounds a subnormal result, and needs no other guard.
template <class V, int kShift = 0>
struct LiftedExp {
  static constexpr int kLift = -int(kVanishingExponent<V>) - V::max_exponent;
  static constexpr double lift = kPowerOfTwo<kLift>;
  static constexpr double lowest = (kVanishingExponent<V> - kShift) * std::numbers::ln2;
  V lifted;

  /// For a t from `lowest` to kModerateExp.
  NL_INLINE LiftedExp(const Exponential<V>& reduced, [[maybe_unused]] V t) {
    if constexpr (V::has_exponent_instructions) {
      lifted = flushed_exp<kLift + kShift>(reduced, t);
    } else {
      lifted = reduced.mantissa() * pow2<kLift + kShift>(reduced.n);
    }
  }
  /// For any lower t too.
  NL_INLINE explicit LiftedExp(V t) {
    if constexpr (V::has_exponent_instructions) {
      lifted = flushed_exp<kLift + kShift>(exponential(t), t);
    } else {
      V above = clamp_low_tail(t, lowest);
      NearestExponent<V, kLift + kShift> e(above);
      lifted = Exponential<V>(e.n, reduced_by_ln2(above, e.n)).mantissa() * e.power();
    }
  }

  /// lift (1 + e^t)^2.
  NL_INLINE V lifted_squared_sum() const {
    return fma(lifted, fma(lifted, kPowerOfTwo<-kLift - 2 * kShift>, kPowerOfTwo<1 - kShift>),
               lift);
  }
  /// 2^kShift s'(t).
  NL_INLINE V slope() const { return lifted / lifted_squared_sum(); }
};

template <class V>
NL_INLINE V logistic(V t) {
  LiftedExp<V> u(clamp_high_tail(t, kNegligibleExp<V>));
  return u.lifted / (u.lift + u.lifted);
}

template <class V>
NL_INLINE V logistic_slope(V t) {
  return LiftedExp<V>(minus_abs(t)).slope();
}

/// tanh|x|. Never above 1.
template <class V>
NL_INLINE V tanh_of_magnitude(V x) {
  if constexpr (V::has_lookup) {
    return fitted<kTanh>(max(minus_abs(x), kTanh.low));
  } else {
    V a = abs(x);
    V grown = expm1(clamp_high_tail(a + a, kNegligibleExp<V>));
    return grown / (grown + 2);
  }
}

/// tanh''(x).
template <class V>
NL_INLINE V tanh_curvature(V x) {
  auto doubled = Logistic<V>::at(abs(x + x));
  return flip_sign((doubled.slope() * (-8 * doubled.half_tanh())).value(), x);
}

}  // namespace nonlin::NL_ISA
