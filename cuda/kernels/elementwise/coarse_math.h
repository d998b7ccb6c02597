// Functions within about 2^-15, which is an eighth of a float16's rounding, from a GPU's estimates.
#pragma once

#include <numbers>

#include "cuda/kernels/elementwise/coarse_coefficients.h"
#include "simd/estimates.h"

namespace nonlin::cuda::coarse {

using V = scalar::Vec<float>;
using std::numbers::ln2, std::numbers::log2e;

/// Below this size, two terms of a series are nearer than an estimate that cancels.
inline constexpr double kSmall = 0x1p-7;

NL_INLINE V exp2(V x) { return V::of(estimate::exp2(x.r[0])); }
NL_INLINE V log2(V x) { return V::of(estimate::unflushed::log2(x.r[0])); }
NL_INLINE V root(V x) { return V::of(estimate::unflushed::sqrt(x.r[0])); }
NL_INLINE V inverse_root(V x) { return V::of(estimate::unflushed::inverse_sqrt(x.r[0])); }
/// For a sum with 1, or where a subnormal number cannot come up for another reason.
NL_INLINE V inverse(V x) { return V::of(estimate::inverse(x.r[0])); }
NL_INLINE V any_inverse(V x) { return V::of(estimate::unflushed::inverse(x.r[0])); }

NL_INLINE V exp(V x) { return exp2(x * log2e); }
/// e^(x / 2). A large factor times e^x is normal long after e^x itself.
NL_INLINE V root_of_exp(V x) { return exp2(x * (log2e / 2)); }
NL_INLINE V expm1(V x) { return select(abs(x) < kSmall, x * fma(x, 0.5, 1), exp(x) - 1); }
NL_INLINE V sigmoid(V x) { return inverse(1 + exp(-x)); }

/// log(sum), where the sum is 1 + x.
NL_INLINE V log_near_one(V x, V sum) {
  return select(abs(x) < kSmall, x * fma(x, -0.5, 1), log2(sum) * ln2);
}
/// A sum with 1 is never subnormal.
NL_INLINE V log1p(V x) {
  return select(abs(x) < kSmall, x * fma(x, -0.5, 1), V::of(estimate::log2((1 + x).r[0])) * ln2);
}
NL_INLINE V softplus(V x) { return max(x, 0) + log1p(exp(-abs(x))); }

/// For |x| >= kSmall.
NL_INLINE V tanh_of_large(V x) { return fma(inverse(1 + exp2(x * (2 * log2e))), -2, 1); }
NL_INLINE V tanh(V x) { return select(abs(x) < kSmall, x, tanh_of_large(x)); }

/// The logistic function s(t) and its kin, from e = exp(-|t|) = half^2.
struct Logistic {
  V half, share;

  NL_INLINE explicit Logistic(V t)
      : half(root_of_exp(-abs(t))), share(inverse(fma(half, half, 1))) {}

  /// x s(t), for a finite x.
  NL_INLINE V times(V x, V t) const {
    V decay = select(t < 0, half, 1);
    return (x * decay) * (decay * share);
  }
  /// The square root of s'(t).
  NL_INLINE V root_of_slope() const { return half * share; }
  /// The derivative of x s(t) for t < 0, given a finite |x t'|.
  NL_INLINE V gate_slope(V reach) const {
    return (fma(half, half, 1 - reach) * root_of_slope()) * root_of_slope();
  }
};

}  // namespace nonlin::cuda::coarse
