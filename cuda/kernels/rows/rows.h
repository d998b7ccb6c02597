// What the host and the kernel of a function over rows have in common.
#pragma once

#include "core/rows.h"
#include "cuda/kernels/rows/row_plan.h"

namespace nonlin::cuda {

/// A number that the host knows, or else one that an earlier kernel has left on the GPU.
struct Divisor {
  double known;
  const double* computed = nullptr;

  NL_INLINE double value() const { return computed ? *computed : known; }
};

/// What each row has one of, and the weights. An array that is not there has no data.
struct RowExtras {
  Strided<> labels, values, dvalues;
  /// Packed, in the compute type.
  const void* weights = nullptr;
  int64_t ignore_index = -1;
  /// Of `dvalues`.
  Divisor divisor = {1};
  /// If given, each row's finish() goes here.
  void* finished = nullptr;
};

/// Queues the kernels of the call's op, whose x is of the type S unless the access is general.
template <class S>
void launch_row_op(const Queue& queue, const RowCall& call, RowPlan& plan, const RowExtras& extras);

}  // namespace nonlin::cuda
