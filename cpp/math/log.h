// Logarithms, from log(1 + f) = 2 atanh(s) with s = f / (2 + f).
#pragma once

#include <numbers>

#include "math/coefficients.h"
#include "math/inverse.h"
#include "math/negligible.h"
#include "math/scaled.h"
#include "math/wide.h"

namespace nonlin::NL_ISA {

/// log((1 + f) 2^exponent) for -1/4 <= f <= 1/2, given s and its square z.
template <class V>
NL_INLINE V log_of_parts(V exponent, V f, V s, V z) {
  // 2 s = f - s f, and f has no error of the division.
  return fma(exponent, std::numbers::ln2, fma(s, fma(z, log_remainder(z), -f), f));
}

/// The same, where f may be tiny.
template <class V>
NL_INLINE V log_of_parts(V exponent, V f) {
  V s = f / (2 + f);
  return log_of_parts(exponent, f, s, square_beside_one(s));
}

/// log|x|.
template <class V>
NL_INLINE V log_abs(V x) {
  Scaled<V> parts = split(abs(x));
  V f = parts.mantissa - 1;
  V s = f / (parts.mantissa + 1);
  return log_of_parts(parts.exponent, f, s, s * s);
}

/// log(1 + x) for a finite x > -1. The rounded sum gives only the power of two.
template <class V>
NL_INLINE V log1p(V x) {
  V exponent = split(1 + x).exponent;
  V f = ldexp(x, -exponent) + (pow2(clamp_low_tail(-exponent, -100)) - 1);
  return log_of_parts(exponent, f);
}

/// 1 - log(1 + f) / f for 0 <= f <= 1, to take from 1. In this form a tiny f keeps its scale to
/// itself.
template <class V>
NL_INLINE V log1p_shortfall(V f) {
  V inverse = inverse_near_one(2 + f);
  V s = f * inverse;
  V z = square_beside_one(s);
  return fma(-(z * inverse), log1p_remainder(z), s);
}

/// log|x| with some 10 more bits, as a power needs. The low part of an infinity is NaN.
template <class V>
NL_INLINE Wide<V> wide_log_abs(V x) {
  Scaled<V> parts = split(abs(x));
  V f = parts.mantissa - 1;
  Wide<V> s = quotient(f, exact_ordered_sum(V(2), f), inverse_near_one(2 + f));
  Wide<V> square = exact_product(s.high, s.high);
  Wide<V> cube = square * s.high;
  Wide<V> cubic = cube * Wide<V>{kTwoThirdsHigh<V>, kTwoThirdsLow<V>};
  V z = square.high;

  // The slope of 2 atanh carries the low part of s.
  V from_low = s.low * fma(z, fma(z, 2, 2), 2);
  V small = fma(parts.exponent, kLn2Low<V>, from_low + cubic.low);
  Wide<V> linear = exact_ordered_sum(parts.exponent * kLn2High<V>, s.high + s.high);
  Wide<V> leading = exact_ordered_sum(linear.high, cubic.high);
  V rest = fma(cube.high * z, wide_log_remainder(z), small + (linear.low + leading.low));
  Wide<V> sum = exact_ordered_sum(leading.high, rest);
  if constexpr (V::is_moderate) return sum;
  return {select(abs(parts.exponent) == V::infinity, parts.exponent, sum.high), sum.low};
}

}  // namespace nonlin::NL_ISA
