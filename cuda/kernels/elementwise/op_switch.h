// From the number of an op and a pass, to the struct of cpp/ops that computes it.
#pragma once

#include "cuda/kernels/elements.h"
#include "cuda/kernels/elementwise/coarse_ops.h"

namespace nonlin::cuda {

#define NL_OP_ENUMERATOR(name, Op) Op,
enum class OpNumber { NL_FOR_EACH_OP(NL_OP_ENUMERATOR) };
#undef NL_OP_ENUMERATOR

template <template <class> class Function, class V, Pass kPass>
struct Chosen {
  using Op = Function<V>;
  /// For inputs that need none of its guards.
  using Unguarded = Function<Vec<scalar::Moderate<typename V::Scalar>>>;
  static constexpr Pass pass = kPass;
  /// How many operands it reads.
  static constexpr int operands = requires { Op::reads_nothing; } ? 0 : operand_count(kPass);
  static constexpr bool has_coarse = !is_second(kPass) && requires { sizeof(coarse::Coarse<Op>); };

  static bool is_coarse_for(DType result, const Params& params) {
    if constexpr (has_coarse) return is_half(result) && coarse::suits<Op>(params);
    return false;
  }
  /// For a kernel whose result is of the type S, and parameters that suit.
  template <class S>
  using For = std::conditional_t<has_coarse && kIsHalf<S>, coarse::Coarse<Op>, Op>;
};

#pragma nv_exec_check_disable
template <template <class> class Function, class V, int kPass = 0, class Visit>
NL_INLINE bool with_pass(Pass pass, Visit& visit) {
  if constexpr (kPass == kPassCount) {
    return false;
  } else {
    if constexpr (scalar::kHasPass<Pass(kPass), Function<V>, V>) {
      if (pass == Pass(kPass)) return visit(Chosen<Function, V, Pass(kPass)>()), true;
    }
    return with_pass<Function, V, kPass + 1>(pass, visit);
  }
}

/// Calls visit(a Chosen), and says whether there is such a pass of such an op.
#pragma nv_exec_check_disable
template <class V, class Visit>
NL_INLINE bool with_op(int index, Pass pass, Visit visit) {
  switch (OpNumber(index)) {
#define NL_OP_CASE(name, Op) \
  case OpNumber::Op:         \
    return with_pass<scalar::Op, V>(pass, visit);
    NL_FOR_EACH_OP(NL_OP_CASE)
#undef NL_OP_CASE
  }
  return false;
}

}  // namespace nonlin::cuda
