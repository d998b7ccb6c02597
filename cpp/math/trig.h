// Circular functions and their inverses.
#pragma once

#include <numbers>

#include "math/coefficients.h"
#include "math/negligible.h"
#include "math/payne_hanek.h"
#include "math/scaled.h"

namespace nonlin::NL_ISA {

/// Up to this |x|, three parts of pi reduce the argument to full precision.
template <class V>
inline constexpr double kTrigLimit = V::is_single ? 0x1p17 : 0x1p30;

/// x + x^3 remainder, without x^3, which may underflow.
template <class V>
NL_INLINE V odd_series(V x, V square, V remainder) {
  return fma(x, square * remainder, x);
}

/// As reduced_angle(), for a float up to the kTrigLimit of doubles. A loop of it is vectorized.
template <bool kCosine>
NL_INLINE float reduced_in_double(double a) {
  using Double = Vec<double>;
  constexpr double kPhase = kCosine ? 0.5 : 0;
  const double shifted = __builtin_fma(a, std::numbers::inv_pi, kPhase) + kRoundingShift<Double>;
  const double turns = (shifted - kRoundingShift<Double>)-kPhase;
  const double r =
      __builtin_fma(turns, -kPiMiddle<Double>, __builtin_fma(turns, -kPiHigh<Double>, a));
  const uint64_t sign = __builtin_bit_cast(uint64_t, shifted) << 63;
  return float(__builtin_bit_cast(double, __builtin_bit_cast(uint64_t, r) ^ sign));
}

/// `r`, with the reduced `a` in the lanes where that is past kTrigLimit, and only in those.
template <bool kCosine, class V>
NL_INLINE V with_huge_lanes(V r, V a) {
  if (__builtin_expect(!any(a > kTrigLimit<V>), true)) return r;
  typename V::Scalar angles[V::size], reduced[V::size];
  a.store(angles);
  if constexpr (V::is_single) {
    a.store(reduced);
    for (float& angle : reduced) angle = reduced_in_double<kCosine>(angle);
    r = select(a > kTrigLimit<V>, V::load(reduced), r);
    if (!any(a > kTrigLimit<Vec<double>>)) return r;
  }
  r.store(reduced);
  for (int i = 0; i < V::size; ++i) {
    if (angles[i] > kTrigLimit<Vec<double>> && angles[i] <= V::largest) {
      reduced[i] = reduced_angle<kCosine>(angles[i]);
    }
  }
  return V::load(reduced);
}

/// sin(a) or cos(a), from the nearest zero: `turns` times pi. `shifted` has the parity that gives
/// the slope there, in its lowest bit.
template <bool kCosine, class V>
NL_INLINE V sine_from_zero(V a, V turns, V shifted) {
  V r = fma(turns, -kPiLow<V>, fma(turns, -kPiMiddle<V>, fma(turns, -kPiHigh<V>, a)));
  V sign = bits_left(shifted, 8 * sizeof(typename V::Scalar) - 1);
  r = with_huge_lanes<kCosine>(bits_xor(r, sign), a);
  V z = square_beside_one(r);
  return clamp(odd_series(r, z, sin_remainder(z)), -1, 1);
}

template <class V>
NL_INLINE V sin(V x) {
  V a = abs(x);
  V shifted = fma(a, std::numbers::inv_pi, kRoundingShift<V>);
  return flip_sign(sine_from_zero<false>(a, shifted - kRoundingShift<V>, shifted), x);
}

template <class V>
NL_INLINE V cos(V x) {
  V a = abs(x);
  V shifted = fma(a, std::numbers::inv_pi, 0.5) + kRoundingShift<V>;
  return sine_from_zero<true>(a, (shifted - kRoundingShift<V>)-0.5, shifted);
}

/// Up to |x| = 1/2, `angle` is asin|x|. Past that it is acos|x| / 2.
template <class V>
struct ArcSine {
  MaskOf<V> near_zero;
  V angle;

  NL_INLINE explicit ArcSine(V x) : near_zero(abs(x) <= 0.5) {
    V a = abs(x);
    V z = min(square_beside_one(a), fma(a, -0.5, 0.5));
    V sine = select(near_zero, a, sqrt(z));
    angle = odd_series(sine, z, asin_remainder(z));
  }
};

template <class V>
NL_INLINE V asin(V x) {
  ArcSine<V> arc(x);
  return flip_sign(select(arc.near_zero, arc.angle, fma(arc.angle, -2, kPiHigh<V> / 2)), x);
}

template <class V>
NL_INLINE V acos(V x) {
  ArcSine<V> arc(x);
  V angle = flip_sign(arc.angle, x);
  return select(arc.near_zero, kPiHigh<V> / 2 - angle,
                fma(angle, 2, select(x < 0, V(kPiHigh<V>), 0)));
}

template <class V>
NL_INLINE V atan(V x) {
  V a = abs(x);
  V t = min(a, 1 / a);
  V z = square_beside_one(t);
  V angle = odd_series(t, z, atan_remainder(z));
  return flip_sign(select(a > 1, kPiHigh<V> / 2 - angle, angle), x);
}

}  // namespace nonlin::NL_ISA
