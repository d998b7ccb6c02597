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

/// The same rows and outputs, with the batch along the lanes of the registers.
template <class T>
struct BilinearPanels {
  int64_t rows, outputs, m, n;
  /// From to_panels().
  const T *x1, *x2;
  /// (outputs, m, n), with this many elements from one row of n to the next.
  const T* weight;
  int64_t weight_pitch;
  /// (rows, outputs).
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
  /// Transposes (rows, length) in groups of rows, which it pads to at most a multiple of kStep.
  void (*to_panels)(const T* x, int64_t rows, int64_t length, T* panels);
  /// Both products at once, with the weight read where it lies. For m and n above 0. Null but on
  /// AVX-512, whose registers it is laid out for.
  void (*multiply_panels)(const BilinearPanels<T>&);
};

}  // namespace nonlin::cpu
