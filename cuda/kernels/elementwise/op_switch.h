// From the number of an op and a pass, to the struct of cpp/ops that computes it.
#pragma once

#include "cuda/kernels/elements.h"
#include "ops/all.h"

namespace nonlin::cuda {

#define NL_OP_ENUMERATOR(name, Op) Op,
enum class OpNumber { NL_FOR_EACH_OP(NL_OP_ENUMERATOR) };
#undef NL_OP_ENUMERATOR

template <class OpType, Pass kPass>
struct Chosen {
  using Op = OpType;
  static constexpr Pass pass = kPass;
  /// How many operands it reads.
  static constexpr int operands = requires { Op::reads_nothing; } ? 0 : operand_count(kPass);
};

#pragma nv_exec_check_disable
template <class Op, class V, int kPass = 0, class Visit>
NL_INLINE bool with_pass(Pass pass, Visit& visit) {
  if constexpr (kPass == kPassCount) {
    return false;
  } else {
    if constexpr (scalar::kHasPass<Pass(kPass), Op, V>) {
      if (pass == Pass(kPass)) return visit(Chosen<Op, Pass(kPass)>()), true;
    }
    return with_pass<Op, V, kPass + 1>(pass, visit);
  }
}

/// Calls visit(a Chosen), and says whether there is such a pass of such an op.
#pragma nv_exec_check_disable
template <class V, class Visit>
NL_INLINE bool with_op(int index, Pass pass, Visit visit) {
  switch (OpNumber(index)) {
#define NL_OP_CASE(name, Op) \
  case OpNumber::Op:         \
    return with_pass<scalar::Op<V>, V>(pass, visit);
    NL_FOR_EACH_OP(NL_OP_CASE)
#undef NL_OP_CASE
  }
  return false;
}

}  // namespace nonlin::cuda
