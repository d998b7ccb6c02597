// The product of a gradient and a derivative, where the derivative alone is too large for the type.
#pragma once

#include "math/scaled.h"

namespace nonlin::NL_ISA {

/// An infinite exponent at x = 0, where the derivative is truly infinite.
template <class V>
NL_INLINE Scaled<V> with_pole_at_zero(V x, Scaled<V> derivative) {
  return {derivative.mantissa, select(x == 0, V::infinity, derivative.exponent)};
}

/// f(x) for a multiple of x^degree, with a degree that is a multiple of 1/2.
template <class V, class Function>
NL_INLINE Scaled<V> scaled_monomial(V x, double degree, Function f) {
  Scaled<V> parts = split(x);
  V even = 2 * floor(0.5 * parts.exponent);
  V near_one = select(even < parts.exponent, parts.mantissa + parts.mantissa, parts.mantissa);
  return with_pole_at_zero(x, split(f(near_one)) * Scaled<V>{1, even * degree});
}

/// `product`, but where `derivative` has overflowed, the product of `scaled()` and the gradients.
template <bool kMayHavePoleAtZero, class V, class Derivative, class... Gradients>
NL_INLINE V without_overflow(V product, V x, V derivative, Derivative scaled,
                             Gradients... gradients) {
  auto overflowed = abs(derivative) == V::infinity;
  if (V::is_moderate || __builtin_expect(!any(overflowed), true)) return product;
  // Data may be full of zeros, as after a relu.
  if (kMayHavePoleAtZero && !any(overflowed & (abs(x) > 0))) return product;
  Scaled<V> exact = scaled();
  auto is_finite = (exact.exponent < V::infinity) &
                   ((abs(x) < V::infinity) & ... & (abs(gradients) < V::infinity));
  return select(overflowed & is_finite, (exact * ... * split(gradients)).saturated(), product);
}

/// a b c, in an order in which a b does not leave the range alone.
template <class V>
NL_INLINE V triple_product(V a, V b, V c) {
  V ab = a * b;
  auto is_lost = (abs(ab) == V::infinity) | ((abs(ab) < V::smallest_normal) & (abs(b) > 0));
  return select(is_lost, a * c, ab) * select(is_lost, b, c);
}

}  // namespace nonlin::NL_ISA
