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

  template <class T>
  LrnConstants<T> constants() const {
    return LrnConstants<T>::of(k, gain, beta, dy != nullptr);
  }
};

/// Computes a result that this thread has stored again, if it is not finite. It is called last and
/// not inlined, so that a kernel's own loops keep their registers.
static __device__ __attribute__((noinline, unused)) void mend(const LrnProblem& problem,
                                                              int64_t index) {
  const auto load = [&](const void* array, int64_t at) {
    return with_float_type(problem.dtype, [&]<class S>(S) {
      return convert<double>(static_cast<const S*>(array)[at]);
    });
  };
  if (fabs(load(problem.out, index)) < HUGE_VAL) return;
  const WindowAxis &first = problem.first, &second = problem.second;
  const int64_t places = second.length * problem.inner, place = index % places;
  const int64_t line = index / places, top = line - line % first.length;
  const auto reader = [&](const void* array) {
    return [&, array](int64_t down, int64_t along) { return load(array, down * places + along); };
  };
  const UnboundedLrn<decltype(reader(nullptr))> lrn{
      problem.k,
      problem.gain,
      problem.beta,
      {{first.before, first.after}, {second.before, second.after}, problem.inner},
      {{top, top + first.length}, {0, places}},
      reader(problem.x),
      reader(problem.dy)};
  const auto shared = [&](int64_t down, int64_t along) { return lrn.shared(down, along); };
  const double result = problem.dy ? lrn.backward(line, place, shared) : lrn.forward(line, place);
  with_float_type(problem.dtype,
                  [&]<class S>(S) { static_cast<S*>(problem.out)[index] = convert<S>(result); });
}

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
