// The exponentials of a row, relative to its largest entry.
#pragma once

#include <numbers>

#include "cuda/kernels/elements.h"
#include "math/exp.h"
#include "math/log.h"

namespace nonlin::cuda {

/// 2^kShift e^t for t <= 0. A 16-bit result can afford to round t log2(e), and its kernel, with
/// half the time for each element, needs the GPU's own exp2.
template <bool kHalf, int kShift = 0, class V>
NL_DEVICE V decay(V t) {
  if constexpr (kHalf) {
    return V::of(::exp2f(fma(t, std::numbers::log2e, kShift).r[0]));
  } else {
    scalar::Scaled<V> parts = scalar::exponential(max(t, -scalar::kExpLimit<V>)).scaled();
    return scalar::ldexp(parts.mantissa, kShift ? parts.exponent + kShift : parts.exponent);
  }
}

/// The first two of a row's sums, for its logarithm. The largest entries are counted apart, since
/// adding their 1 would round a tiny rest away. The rest is scaled up, so that many subnormal terms
/// can still add up to a normal sum.
struct LogSums {
  static constexpr int kShift = 32;
  static constexpr double kUnscale = 0x1p-32;

  /// Returns e^t.
  template <bool kHalf, class Total, class V>
  static NL_DEVICE V add(Total* totals, V t) {
    V e = decay<kHalf, kShift>(t);
    totals[0].add(select(t == 0, V(1), 0));
    totals[1].add(select(t == 0, 0, e));
    return e * kUnscale;
  }

  /// The sum of the exponentials, less 1.
  template <class T>
  static NL_DEVICE Vec<T> others(const T* sums) {
    return fma(Vec<T>::of(sums[1]), kUnscale, Vec<T>::of(sums[0]) - 1);
  }
};

}  // namespace nonlin::cuda
