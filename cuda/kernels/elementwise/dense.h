// The quick way for activations: a kernel for each op, pass and type, on packed arrays.
#pragma once

#include "cuda/kernels/elementwise/op_switch.h"
#include "cuda/kernels/threads.h"

namespace nonlin::cuda {

/// Whole, aligned packs of one type.
struct DenseRun {
  const void* inputs[2];
  /// That input is one number for all elements.
  bool is_repeated[2];
  void* out;
  int64_t packs;
};

/// Passes with three operands have no such kernels.
template <class S>
void launch_dense(const Queue& queue, const Kernel& kernel, const DenseRun& run);

}  // namespace nonlin::cuda
