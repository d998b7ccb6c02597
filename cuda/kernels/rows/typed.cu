// The kernels of every row op for one type, NL_STORAGE. The build compiles this once for each.
#include <array>

#include "cuda/kernels/rows/batch_sums.h"

namespace nonlin::cuda {
namespace {

template <template <class> class Function, class S>
void launch_op(const Queue& queue, const RowCall& call, RowPlan& plan, const RowExtras& extras) {
  using V = Vec<std::conditional_t<kIsHalf<S>, scalar::HalfResult, S>>;
  using Op = Function<V>;
  Op::traits.check(call);
  Params params = call.params;
  params.may_overflow = true;
  const Op op = scalar::make_op<Op>(params);
  if constexpr (RowLaunch<Op, V>::has_batch_sums) {
    if (call.has_batch_sums()) return launch_with_batch_sums<V, S>(queue, op, call, plan, extras);
  }
  require(!call.has_batch_sums(), "this op has no such output");
  launch_rows<V, S>(queue, op, plan, extras);
}

}  // namespace

template <class S>
void launch_row_op(const Queue& queue, const RowCall& call, RowPlan& plan,
                   const RowExtras& extras) {
#define NL_ROW_LAUNCHER(name, Op) launch_op<scalar::Op, S>,
  const std::array launchers = {NL_FOR_EACH_ROW_OP(NL_ROW_LAUNCHER)};
  launchers[call.op](queue, call, plan, extras);
}

template void launch_row_op<NL_STORAGE>(const Queue&, const RowCall&, RowPlan&, const RowExtras&);

}  // namespace nonlin::cuda
