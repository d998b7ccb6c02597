// The calls of Backend::rows that Python makes.
#pragma once

#include "core/rows.h"
#include "ops/rows/list.h"

namespace nonlin::test {

/// With a `dy`, the backward.
inline RowCall softmax_call(bool log, bool safe, int row_rank, const ArrayView& saved,
                            const OptionalView& dy, const ArrayView& out) {
  const std::string name = std::string(log ? "log_" : "") + "softmax" + (dy ? "_backward" : "");
  return {row_op_index(name), {{double(safe)}, 0, 0}, row_rank, saved, dy, out};
}

inline RowCall sum_call(int row_rank, double divisor, const ArrayView& x, const ArrayView& out) {
  return {row_op_index("sum"), {{divisor}, 0, 0}, row_rank, x, {}, {}, out};
}

inline RowCall loss_call(const ArrayView& logits, const ArrayView& target,
                         const OptionalView& weight, int64_t ignore_index, double smoothing,
                         Reduction reduction, const OptionalView& loss, const OptionalView& dloss,
                         const OptionalView& dlogits) {
  const bool has_labels = target.rank() < logits.rank();
  const double classes = double(std::max<int64_t>(logits.shape.back(), 1));
  return {
      row_op_index(has_labels && smoothing == 0 ? "label_cross_entropy" : "dense_cross_entropy"),
      {{1 - smoothing, smoothing / classes}, 0, 0},
      1,
      logits,
      has_labels ? OptionalView() : target,
      dlogits,
      loss,
      dloss,
      reduction,
      weight,
      has_labels ? target : OptionalView(),
      ignore_index};
}

}  // namespace nonlin::test
