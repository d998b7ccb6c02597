// What the forward and the backward of softmax and log_softmax share.
#pragma once

#include "cuda/kernels/rows/rows.h"
#include "cuda/operations.h"

namespace nonlin::cuda {

/// Op<T, whether it is log_softmax> is an op of rows.h that is made from `safe`.
template <template <class, bool> class Op>
void run_softmax(const Queue& queue, const SoftmaxCall& call) {
  require(is_float(call.out.dtype), "the output must have a float type");
  if (call.out.size() == 0) return;
  const auto run = [&](auto op) {
    for_each_row(queue, op, call.row_rank, call.saved, call.dy, call.out);
  };
  if (call.out.dtype == DType::float64) {
    call.log ? run(Op<double, true>{call.safe}) : run(Op<double, false>{call.safe});
  } else {
    call.log ? run(Op<float, true>{call.safe}) : run(Op<float, false>{call.safe});
  }
}

void softmax_backward(const Queue& queue, const SoftmaxCall& call);

}  // namespace nonlin::cuda
