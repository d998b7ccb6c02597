// Every function over rows: the name by which Python asks for it, and its struct.
#pragma once

#include "ops/rows/cross_entropy.h"
#include "ops/rows/entropy.h"
#include "ops/rows/largest.h"
#include "ops/rows/logsumexp.h"
#include "ops/rows/norm.h"
#include "ops/rows/scaled_softmax.h"
#include "ops/rows/sigmoid_cross_entropy.h"
#include "ops/rows/softmax.h"
#include "ops/rows/sum.h"

// clang-format off
#define NL_FOR_EACH_ROW_OP(X)                                 \
  X("softmax", Softmax)                                       \
  X("softmax_backward", SoftmaxBackward)                      \
  X("log_softmax", LogSoftmax)                                \
  X("log_softmax_backward", LogSoftmaxBackward)               \
  X("scaled_softmax", ScaledSoftmax)                          \
  X("scaled_softmax_backward", ScaledSoftmaxBackward)         \
  X("scaled_log_softmax", ScaledLogSoftmax)                   \
  X("scaled_log_softmax_backward", ScaledLogSoftmaxBackward)  \
  X("label_cross_entropy", LabelCrossEntropy)                 \
  X("dense_cross_entropy", DenseCrossEntropy)                 \
  X("sigmoid_cross_entropy", SigmoidCrossEntropy)             \
  X("logsumexp", LogSumExp)                                   \
  X("logsumexp_backward", LogSumExpBackward)                  \
  X("masked_logsumexp", MaskedLogSumExp)                      \
  X("weighted_logsumexp", WeightedLogSumExp)                  \
  X("entropy", Entropy)                                       \
  X("largest", Largest)                                       \
  X("norm", Norm)                                             \
  X("norm_backward", NormBackward)                            \
  X("sum", Sum)
// clang-format on

namespace nonlin {

inline constexpr const char* kRowOpNames[] = {NL_FOR_EACH_ROW_OP(NL_OP_NAME)};
inline constexpr int kRowOpCount = std::size(kRowOpNames);

inline int row_op_index(std::string_view name) { return index_among(kRowOpNames, name); }

inline RowCall sum_of_last_axis(const ArrayView& x, const ArrayView& sums) {
  return {.op = row_op_index("sum"), .params = {{1}, 0, 0}, .row_rank = 1, .x = x, .values = sums};
}

}  // namespace nonlin
