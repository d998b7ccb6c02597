// Numbers of twice the precision, as an unevaluated sum.
#pragma once

#include "simd/vec.h"

namespace nonlin::NL_ISA {

template <class V>
struct Wide {
  V high, low;
};

template <class V>
NL_INLINE Wide<V> exact_product(V a, V b) {
  V product = a * b;
  return {product, fma(a, b, -product)};
}

/// For |large| >= |small|, or large = 0.
template <class V>
NL_INLINE Wide<V> exact_ordered_sum(V large, V small) {
  V sum = large + small;
  return {sum, small - (sum - large)};
}

template <class V>
NL_INLINE Wide<V> exact_sum(V a, V b) {
  V sum = a + b;
  V from_b = sum - a;
  return {sum, (a - (sum - from_b)) + (b - from_b)};
}

template <class V>
NL_INLINE Wide<V> operator*(Wide<V> a, V b) {
  Wide<V> product = exact_product(a.high, b);
  return {product.high, fma(a.low, b, product.low)};
}

template <class V>
NL_INLINE Wide<V> operator*(Wide<V> a, Wide<V> b) {
  Wide<V> product = a * b.high;
  return {product.high, fma(a.high, b.low, product.low)};
}

/// a / b, given the inverse of its high part.
template <class V>
NL_INLINE Wide<V> quotient(V a, Wide<V> b, V inverse) {
  V high = a * inverse;
  return {high, fma(-high, b.low, fma(-high, b.high, a)) * inverse};
}

template <class V>
NL_INLINE Wide<V> operator/(V a, Wide<V> b) {
  return quotient(a, b, 1 / b.high);
}

}  // namespace nonlin::NL_ISA
