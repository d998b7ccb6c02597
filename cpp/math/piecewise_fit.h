// A quicker way to a function's usual range, where a register can look up a table of 32 floats.
// One short polynomial for each piece replaces an exponential and the divisions around it.
#pragma once

#include "math/scaled.h"

namespace nonlin::NL_ISA {

template <int kTerms>
struct PiecewiseFit {
  static constexpr int terms = kTerms;
  /// Above `high` the function is constant to the last place. Below `low` the fit says nothing.
  float low, high;
  /// x lies in the piece round(offset + x (linear + x quadratic)).
  float offset, linear, quadratic;
  alignas(64) float centres[32];
  /// Of the powers of x - centre.
  alignas(64) float coefficients[kTerms][32];
};

template <const auto& kFit, int kPower = 0, class V>
NL_INLINE V piece_polynomial(V piece, V step) {
  if constexpr (kPower == kFit.terms - 1) {
    return piece.look_up(kFit.coefficients[kPower]);
  } else {
    V higher = piece_polynomial<kFit, kPower + 1>(piece, step);
    return fma(higher, step, piece.look_up(kFit.coefficients[kPower]));
  }
}

/// For a t in the fit's range.
template <const auto& kFit, class V>
NL_INLINE V fitted(V t) {
  V slope = kFit.quadratic == 0 ? V(kFit.linear) : fma(t, kFit.quadratic, kFit.linear);
  V piece = fma(t, slope, kRoundingShift<V> + kFit.offset);
  return piece_polynomial<kFit>(piece, t - piece.look_up(kFit.centres));
}

/// f(x), which is `general()` and also `finish(t, fitted(t))` for t = `argument` clamped to the
/// fit's range. Lanes whose x is below that range get the first, and the others the second,
/// whatever their neighbours hold. A NaN gets the first. Below a kZero other than 0, f is -0.
template <const auto& kFit, int kZero = 0, class V, class Finish, class General>
NL_INLINE V fitted_or(V x, V argument, Finish finish, General general) {
  if constexpr (V::has_lookup) {
    V t = max(argument, kFit.low);
    if constexpr (kFit.high != 0) t = min(t, kFit.high);
    V result = finish(t, fitted<kFit>(t));
    auto in_range = x >= kFit.low;
    if (__builtin_expect(all(in_range), true)) return result;
    if (kZero != 0 && all(in_range | (x < kZero))) return select(in_range, result, -0.0);
    return select(in_range, result, general());
  } else {
    return general();
  }
}

}  // namespace nonlin::NL_ISA
