// The op of rows.h that adds each row up.
#pragma once

#include "cuda/kernels/rows/rows.h"

namespace nonlin::cuda {

/// A number that the host knows, or else one that an earlier kernel has left on the GPU.
struct Divisor {
  double known;
  const double* computed = nullptr;

  NL_DEVICE double value() const { return computed ? *computed : known; }
};

struct Itself {
  template <class T>
  NL_DEVICE T operator()(T x) const {
    return x;
  }
};

/// Writes each row's sum of term(x), over the divisor. A divisor of 0 gives NaN.
template <class Scalar, class Term = Itself>
struct RowSum {
  using T = Scalar;
  using V = Vec<T>;
  static constexpr int sums = 1;
  /// The sums of a loss are in double, and short, so that their time is that of one thread.
  static constexpr int items = sizeof(T) == 8 ? 8 : 32;
  static constexpr bool needs_highest = false, has_other = false, is_held = false;
  Strided<> out;
  Divisor divisor;
  Term term = {};

  struct Row {
    const RowSum& op;
    int64_t row;

    NL_DEVICE Row(const RowSum& op_, int64_t row_) : op(op_), row(row_) {}

    template <bool kHalf, class Total>
    NL_DEVICE V add(Total* totals, V x, V, V, int64_t) const {
      totals[0].add(V::of(op.term(x.r[0])));
      return x;
    }

    NL_DEVICE void finish(V, const T* found, bool is_leader) const {
      if (!is_leader) return;
      const double divisor = op.divisor.value();
      store_as(op.out.at(row), op.out.dtype, divisor == 0 ? V::nan : found[0] / divisor);
    }
  };
};

/// The sum of all of `x`, which is taken in float64.
void sum_in_double(const Queue& queue, const ArrayView& x, Divisor divisor, const ArrayView& out);

}  // namespace nonlin::cuda
