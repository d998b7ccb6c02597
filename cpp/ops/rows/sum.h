#pragma once

#include "ops/rows/protocol.h"

namespace nonlin::NL_ISA {

/// A row's value is its sum over a divisor. The error does not grow with the row's length.
template <class V>
struct Sum {
  static constexpr RowTraits traits = {.sums = 1, .neutral_x = 0};
  struct Row {
    V value;
  };
  V divisor;

  NL_INLINE explicit Sum(const Params& p) : divisor(p[0]) {}
  NL_INLINE void reduce(Element<V> e, V, V* terms) const { terms[0] = e.x; }
  NL_INLINE Row finish(Totals<V> totals) const { return {totals.sums[0] / divisor}; }
};

}  // namespace nonlin::NL_ISA
