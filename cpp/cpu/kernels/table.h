// The loops of this folder are compiled once for each instruction set, and reached through a table.
//
// Nothing of theirs may run before the CPU has been checked, so the tables are constants. Nor may
// they call an inline function from outside NL_ISA, whose one copy could end up being theirs.
#pragma once

#include "cpu/kernels/attention.h"
#include "cpu/kernels/bilinear.h"
#include "cpu/kernels/conversions.h"
#include "cpu/kernels/elementwise.h"
#include "cpu/kernels/lrn.h"
#include "cpu/kernels/panels.h"
#include "cpu/kernels/products.h"
#include "cpu/kernels/rows.h"
#include "cpu/kernels/transpose.h"

namespace nonlin::cpu {

template <template <class> class Family>
struct ForBothTypes {
  const Family<float>& float32;
  const Family<double>& float64;

  template <class T>
  const Family<T>& of() const {
    if constexpr (sizeof(T) == 4) {
      return float32;
    } else {
      return float64;
    }
  }
};

struct Kernels {
  const ElementwiseKernels& elementwise;
  const Conversions& conversions;
  /// In the order of ops/rows/list.h.
  const RowKernels* const* rows;
  ForBothTypes<LrnKernels> lrn;
  ForBothTypes<BilinearKernels> bilinear;
  ForBothTypes<ProductKernels> products;
  ForBothTypes<TransposeKernels> transpose;
  ForBothTypes<PanelKernels> panels;
  ForBothTypes<AttentionKernels> attention;
};

}  // namespace nonlin::cpu
