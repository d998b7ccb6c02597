// Small matrix products that stay in the caches, for a caller that works between them.
//
// The right factor is packed in panels: for each few columns, all its rows one after another.
#pragma once

#include <cstdint>

#include "cpu/kernels/products.h"

namespace nonlin::cpu {

/// So many rows of a product are held in registers.
inline constexpr int kPanelRows = 6;
/// A multiple of every instruction set's register.
inline constexpr int64_t kDepthStep = 16;

/// Rows like a product's own that are needed next, and are fetched while it computes. They may be
/// null, and need not exist.
template <class T>
struct Upcoming {
  const T* rows;
  int64_t pitch;
};

/// For m <= kPanelRows. Here `b` is the first row to take of the first panel, and `b_pitch` leads
/// from one panel to the next. An element's bits do not depend on m or n.
template <class T>
struct PanelProduct : ThinProduct<T> {
  Upcoming<T> upcoming = {};
  /// So many terms are summed in a register at a time. A longer sum would lose more than BLAS does.
  int64_t most_terms = 256;
};

template <class T>
struct Packing {
  const T* from;
  int64_t rows, columns, pitch;
  T* to;
  int64_t panel_size;
};

template <class T>
struct PanelKernels {
  /// A panel's columns. It divides kStep.
  int64_t width;
  /// Both pad the last register with zeros. The second fills rows up to a multiple of kDepthStep.
  void (*pack)(const Packing<T>&);
  void (*pack_transposed)(const Packing<T>&);
  void (*multiply)(const PanelProduct<T>&);
  /// to = factor from, and to += factor from. `from` may be `to`.
  void (*scale)(T* to, const T* from, T factor, int64_t count);
  void (*add_scaled)(T* to, const T* from, T factor, int64_t count);
};

}  // namespace nonlin::cpu
