// What the bilinear layer needs around its matrix products.
#pragma once

#include <cstdint>

namespace nonlin::cpu {

/// `rows` of the batch, for `outputs` of the K outputs.
template <class T>
struct BilinearTile {
  int64_t rows, outputs, m;
  /// (rows, outputs, m).
  T* products;
  /// (rows, m).
  const T* x1;
  /// (rows, outputs), with this many elements from one row to the next.
  T* per_output;
  int64_t per_output_stride;
};

/// A few rows of the batch, which lie along the lanes of the registers.
template <class T>
struct BilinearPanel {
  int64_t rows, outputs, m, n;
  /// (m, panel_rows) and (n, panel_rows).
  const T *x1, *x2;
  /// (outputs, m, n), with this many elements from one row of n to the next.
  const T* weight;
  int64_t weight_pitch;
  /// It may be null.
  const T* bias;
  /// (outputs, panel_rows).
  T* values;
};

template <class T>
struct BilinearKernels {
  /// per_output = the sum over m of products * x1.
  void (*contract)(const BilinearTile<T>&);
  /// dx1 += the sum over the outputs of products * per_output.
  void (*add_to_dx1)(const BilinearTile<T>&, T* dx1);
  /// products = per_output * x1.
  void (*expand)(const BilinearTile<T>&);
  /// Both products at once, with the weight read where it lies. For m and n above 0. Null where
  /// BLAS is left to do the work.
  void (*multiply_panel)(const BilinearPanel<T>&);
  /// The most rows of a panel, which divides kStep. With an m or n above `longest_panel` it would
  /// not stay in the cache.
  int64_t panel_rows, longest_panel;
};

}  // namespace nonlin::cpu
