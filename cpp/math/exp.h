// e^t = 2^n e^r, with |r| <= ln(2) / 2 and a polynomial for e^r.
#pragma once

#include <numbers>

#include "math/coefficients.h"
#include "math/scaled.h"
#include "math/wide.h"

namespace nonlin::NL_ISA {

/// Up to this |t|, n suits ldexp(). Past it e^t times a modest factor is zero or infinite.
template <class V>
inline constexpr double kExpLimit = V::is_single ? 170 : 1400;

/// Past this |t|, e^t is zero or infinite even times three finite factors.
template <class V>
inline constexpr double kScaledExpLimit = V::is_single ? 400 : 3000;

/// Past this |t|, e^-|t| vanishes beside 1.
template <class V>
inline constexpr double kNegligibleExp = V::is_single ? 20 : 40;

/// Up to this |t|, e^t is normal even times 2^±30, and so suits a Moderate vector.
inline constexpr double kModerateExp = 64;

/// `reach` if the factor is within those powers of two, and otherwise less than any |x|.
template <class V>
NL_INLINE V moderate_reach(Scaled<V> factor, std::type_identity_t<V> reach) {
  return select(abs(factor.exponent) <= 30, reach, -1);
}

/// A reduced exponential. Its members give the forms that keep their digits.
template <class V>
struct Exponential {
  V n, r, remainder;

  NL_INLINE Exponential(V n_, V r_) : n(n_), r(r_), remainder(exp_remainder(r_)) {}

  /// e^r.
  NL_INLINE V mantissa() const { return fma(fma(remainder, r, 1), r, 1); }
  /// e^r - 1, without r^2, which may underflow.
  NL_INLINE V excess() const { return fma(r * remainder, r, r); }

  NL_INLINE Scaled<V> scaled() const { return {mantissa(), n}; }
  /// factor e^t, with one rounding less than a product.
  NL_INLINE Scaled<V> times(V factor) const { return {fma(factor, excess(), factor), n}; }
  /// e^t - 1, given 2^n.
  NL_INLINE V minus_one(V power) const { return fma(power, excess(), power - 1); }
  /// e^t - 1 for t >= -kNegligibleExp, where 2^n may overflow.
  NL_INLINE Scaled<V> scaled_minus_one() const {
    return {excess() + (1 - pow2(clamp_low_tail(-n, -100))), n};
  }
};

/// The integer n nearest to a b. An exponent's bias rides along with the rounding, so that a shift
/// gives 2^(n + kShift), or 0 one power below the normal numbers.
template <class V, int kShift = 0>
struct NearestExponent {
  static constexpr double kBias = kRoundingShift<V> + V::max_exponent + kShift;
  V biased, n;

  NL_INLINE explicit NearestExponent(V a, V b = std::numbers::log2e)
      : biased(fma(a, b, kBias)), n(biased - kBias) {}
  NL_INLINE V power() const { return bits_left(biased, V::fraction_bits); }
};

template <class V>
NL_INLINE V nearest_multiple_of_ln2(V t) {
  return NearestExponent<V>(t).n;
}

/// t - n ln 2.
template <class V>
NL_INLINE V reduced_by_ln2(V t, V n) {
  return fma(n, -kLn2Low<V>, fma(n, -kLn2High<V>, t));
}

/// a b - n ln 2.
template <class V>
NL_INLINE V reduced_by_ln2(V a, V b, V n) {
  return fma(n, -kLn2Low<V>, fma(a, b, n * -kLn2High<V>));
}

/// The next three take |t| up to twice kScaledExpLimit.
template <class V>
NL_INLINE Exponential<V> exponential(V t) {
  V n = nearest_multiple_of_ln2(t);
  return {n, reduced_by_ln2(t, n)};
}

template <class V>
NL_INLINE Exponential<V> exponential(Wide<V> t) {
  V n = nearest_multiple_of_ln2(t.high);
  return {n, fma(n, -kLn2High<V>, t.high) + fma(n, -kLn2Low<V>, t.low)};
}

/// For t = a b, which is never rounded: its error would grow |t| times in e^t.
template <class V>
NL_INLINE Exponential<V> exponential_of_product(V a, V b) {
  V n = nearest_multiple_of_ln2(a * b);
  return {n, reduced_by_ln2(a, b, n)};
}

/// e^min(t, high), within 1.2 ULP.
template <class V>
NL_INLINE V exp(V t, double high = kExpLimit<V>) {
  if constexpr (V::has_exponent_instructions) {
    // One comparison stands for the lower clamp, and for the one in Scaled::value().
    constexpr double kLowest = -(V::max_exponent + V::fraction_bits) * std::numbers::ln2;
    return exponential(min(t, high)).scaled().value_unless_below(t, kLowest);
  } else {
    return exponential(clamp_tails(t, -kExpLimit<V>, high)).scaled().value();
  }
}

/// Only where has_exponent_instructions: 2^kShift e^t, or 0 where that would be subnormal. Masked
/// and padded lanes must not underflow, which takes Intel's cores 300 cycles.
template <int kShift, class V>
NL_INLINE V flushed_exp(const Exponential<V>& reduced, V t) {
  Scaled<V> parts = reduced.scaled();
  if constexpr (kShift != 0) parts.exponent = parts.exponent + kShift;
  return parts.value_unless_below(t, -(V::max_exponent - 1 + kShift) * std::numbers::ln2);
}

/// 2^kShift e^t for t <= 0. What would be subnormal may be 0.
template <int kShift = 0, class V>
NL_INLINE V exp_nonpositive(V t) {
  if constexpr (V::has_half_result) {
    // With half the time for each element, a GPU's kernel needs its own exp2.
    return fma(t, std::numbers::log2e, kShift).native_exp2();
  } else if constexpr (V::has_exponent_instructions) {
    return flushed_exp<kShift>(exponential(t), t);
  } else {
    V above = max(t, -(V::max_exponent + kShift) * std::numbers::ln2);
    NearestExponent<V, kShift> e(above);
    // A float is so near ln 2 that one step costs 0.03 n ULP, which softmax has room for.
    V r =
        V::is_single && kFastFma ? fma(e.n, -std::numbers::ln2, above) : reduced_by_ln2(above, e.n);
    return Exponential<V>(e.n, r).mantissa() * e.power();
  }
}

/// factor e^t for a factor other than 0 and t <= 0, and anything for another t.
template <class V>
NL_INLINE V times_exp(Scaled<V> factor, V t) {
  V lowest = (kVanishingExponent<V> - factor.exponent) * std::numbers::ln2;
  if constexpr (V::has_exponent_instructions) {
    return (exponential(t).scaled() * factor).value_unless_below(t, lowest);
  } else {
    return (exponential(clamp_tails(t, lowest, 0)).scaled() * factor).value();
  }
}

/// e^t - 1 for t <= 0, and for the positive t whose result is only used beside 1 or 2: the
/// one-step reduction costs 0.2 n ULP of e^t. For |t| <= kNegligibleExp.
template <class V>
NL_INLINE V expm1(V t) {
  NearestExponent<V> e(t);
  return Exponential<V>(e.n, fma(e.n, -std::numbers::ln2, t)).minus_one(e.power());
}

}  // namespace nonlin::NL_ISA
