// Local response normalization, on packed arrays of one type. Every window is summed afresh, so
// that a huge element cannot touch the windows after it. ops/lrn.h has the formulas.
#pragma once

#include "cuda/kernels/threads.h"
#include "math/power.h"
#include "ops/lrn.h"

namespace nonlin::cuda {

/// An axis, and how far the window reaches on each side of an element, which is never past the end.
struct WindowAxis {
  int64_t length, before, after;

  NL_INLINE int64_t span() const { return before + after; }
  /// For the windows that hold an element.
  NL_INLINE WindowAxis mirrored() const { return {length, after, before}; }
};

/// The arrays are (outer, first.length, second.length, inner). A forward has no `dy`.
struct LrnProblem {
  int64_t outer, inner;
  WindowAxis first, second;
  double k, gain, beta;
  DType dtype;
  const void *x = nullptr, *dy = nullptr;
  void* out = nullptr;
  /// On the GPU. It tells a later kernel to compute the results that are not finite again.
  int* needs_mending = nullptr;

  template <class V>
  NL_DEVICE void check_finite(V result) const {
    if (!all(abs(result) < V::infinity)) *needs_mending = 1;
  }

  template <class T>
  LrnConstants<T> constants() const {
    return LrnConstants<T>::of(k, gain, beta, dy != nullptr);
  }
};

template <class T>
struct BasePower {
  using V = Vec<T>;
  T beta;
  scalar::RealPower<V> general;

  explicit BasePower(double beta_) : beta(T(beta_)), general(beta_, 0) {}

  NL_DEVICE V operator()(V base) const {
    if (beta == T(0.75)) {
      V root = sqrt(base);
      return root * sqrt(root);
    }
    if (beta == T(0.5)) return sqrt(base);
    return beta == 1 ? base : general.magnitude(base).scaled().saturated();
  }
};

/// The quickest way. Returns false if it has no kernel for the problem.
bool lrn_in_columns(const Queue& queue, const LrnProblem& problem);

bool fits_in_tiles(const LrnProblem& problem, bool is_backward);
/// One pass through memory, for a window that fits.
void lrn_in_tiles(const Queue& queue, const LrnProblem& problem);

/// Several passes, for any window. The type is float32 or float64.
void lrn_in_passes(const Queue& queue, const LrnProblem& problem);

}  // namespace nonlin::cuda
