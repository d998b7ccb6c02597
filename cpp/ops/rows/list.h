// Every function over rows: the name by which Python asks for it, and its struct.
#pragma once

#include "ops/rows/cross_entropy.h"
#include "ops/rows/softmax.h"
#include "ops/rows/sum.h"

// clang-format off
#define NL_FOR_EACH_ROW_OP(X)                     \
  X("softmax", Softmax)                           \
  X("softmax_backward", SoftmaxBackward)          \
  X("log_softmax", LogSoftmax)                    \
  X("log_softmax_backward", LogSoftmaxBackward)   \
  X("label_cross_entropy", LabelCrossEntropy)     \
  X("dense_cross_entropy", DenseCrossEntropy)     \
  X("sum", Sum)
// clang-format on

namespace nonlin {

inline constexpr const char* kRowOpNames[] = {NL_FOR_EACH_ROW_OP(NL_OP_NAME)};
inline constexpr int kRowOpCount = std::size(kRowOpNames);

inline int row_op_index(std::string_view name) { return index_among(kRowOpNames, name); }

}  // namespace nonlin
