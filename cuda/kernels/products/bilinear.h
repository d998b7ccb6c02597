// The kernels around the bilinear layer's matrix products.
#pragma once

#include "cuda/runtime/queue.h"

namespace nonlin::cuda {

/// Some rows of the batch and some of the K outputs.
template <class T>
struct BilinearTile {
  int64_t rows, outputs, m;
  /// (rows, outputs, m).
  T* products;
  /// (rows, m).
  const T* x1;
  /// A number for each row and output, with `pitch` elements from row to row.
  T* per_output;
  int64_t pitch;

  /// per_output = the sum over m of products x1, plus the bias if that is not null.
  void contract(const Queue& queue, const T* bias) const;
  /// products = per_output x1.
  void expand(const Queue& queue) const;
  /// dx1 += the sum over the outputs of per_output products.
  void add_to_dx1(const Queue& queue, T* dx1) const;
};

}  // namespace nonlin::cuda
