#pragma once

#include "ops/rows/protocol.h"

namespace nonlin::NL_ISA {

/// Divides sum 0. If that has overflowed, sum 1 stands in, whose terms are kShrink times as large.
template <class V>
struct MeanOfSums {
  static constexpr double kShrink = 0x1p-64;
  struct Row {
    V value;
  };
  V divisor;
  bool may_overflow;

  NL_INLINE int sums_in_use() const { return 1 + may_overflow; }
  NL_INLINE Row finish(Totals<V> totals) const {
    V mean = totals.sums[0] / divisor;
    if (!may_overflow) return {mean};
    return {select(abs(mean) < V::infinity, mean, totals.sums[1] / divisor * (1 / kShrink))};
  }
};

/// A row's value is its sum over a divisor. The error does not grow with the row's length.
template <class V>
struct Sum : MeanOfSums<V> {
  static constexpr RowTraits traits = {.sums = 2, .has_shrunk_sum = true, .neutral_x = 0};

  NL_INLINE explicit Sum(const Params& p) : MeanOfSums<V>{p[0], p.may_overflow} {}
  NL_INLINE void reduce(Element<V> e, V, V* terms) const {
    terms[0] = e.x;
    terms[1] = this->may_overflow ? e.x * this->kShrink : V(0);
  }
};

}  // namespace nonlin::NL_ISA
