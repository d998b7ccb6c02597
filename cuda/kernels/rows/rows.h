// What the host and the kernel of a function over rows have in common.
#pragma once

#include "core/mean_scale.h"
#include "core/rows.h"
#include "cuda/kernels/rows/row_plan.h"

namespace nonlin::cuda {

/// What the rows' values are divided by, in the scale of scale_of_mean().
struct Divisor {
  /// For a mean, the number of rows.
  double count = 1;
  bool is_mean = false;
  /// With labels, an earlier kernel has left their weight over that number on the GPU.
  const double* mean_weight = nullptr;
  bool has_class_weights = false;

  NL_INLINE double weight() const { return mean_weight ? *mean_weight : 1; }
  NL_INLINE MeanScale scale() const {
    return is_mean ? scale_of_mean(count * weight(), has_class_weights) : MeanScale{};
  }
  NL_INLINE double value() const {
    const MeanScale factors = scale();
    return weight() * factors.of_weights * factors.of_parameters * count;
  }
};

/// What each row has one of, and the weights. An array that is not there has no data.
struct RowExtras {
  Strided<> labels, values, dvalues;
  /// Packed, in the compute type.
  const void* weights = nullptr;
  int64_t ignore_index = -1;
  /// Of `dvalues`.
  Divisor divisor = {};
  /// If given, each row's finish() goes here.
  void* finished = nullptr;
};

/// Queues the kernels of the call's op, whose x is of the type S unless the access is general.
template <class S>
void launch_row_op(const Queue& queue, const RowCall& call, RowPlan& plan, const RowExtras& extras);

}  // namespace nonlin::cuda
