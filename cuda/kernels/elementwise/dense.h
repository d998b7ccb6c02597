// The quick way for activations: a kernel for each op, pass and type, on rows of aligned packs.
#pragma once

#include "cuda/kernels/elementwise/op_switch.h"
#include "cuda/kernels/quick_divisor.h"
#include "cuda/kernels/threads.h"

namespace nonlin::cuda {

struct DenseArray {
  char* data = nullptr;
  /// The bytes from the end of a row to the start of the next, as in one half of a matrix. For a
  /// row that is broadcast, they are negative.
  int64_t gap = 0;
};

/// Arrays of one type. Packed ones are a single row.
struct DenseRun {
  DenseArray inputs[kMaxOperands] = {}, out = {};
  /// That input is one number for all elements.
  bool is_repeated[kMaxOperands] = {};
  int64_t packs;
  QuickDivisor row_packs = {};
};

/// The other passes of three operands are too rare to pay for their kernels.
constexpr bool has_dense(Pass pass) {
  return operand_count(pass) < 3 || pass == Pass::first_checked;
}

/// Returns false if it has no kernel for this pass and these parameters.
template <class S>
bool launch_dense(const Queue& queue, const Kernel& kernel, const DenseRun& run);

}  // namespace nonlin::cuda
