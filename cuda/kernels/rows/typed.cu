// The kernels of every row op for one type, NL_STORAGE. The build compiles this once for each.
#include <array>

#include "cuda/kernels/rows/place_sums.h"

namespace nonlin::cuda {
namespace {

template <template <class> class Function, class S>
void launch_op(const Queue& queue, const RowCall& call, RowPlan& plan, const RowExtras& given) {
  using V = Vec<std::conditional_t<kIsHalf<S>, scalar::HalfResult, S>>;
  using Op = Function<V>;
  Op::traits.check(call);
  const Op op = scalar::make_op<Op>(call.params);
  const auto launch = [&](const RowExtras& extras) {
    if (plan.access == RowAccess::packs) {
      launch_rows<V, TypedRow<S, kPackWidth<S>>>(queue, op, plan, extras);
    } else if (plan.access == RowAccess::typed) {
      launch_rows<V, TypedRow<S, 1>>(queue, op, plan, extras);
    } else if constexpr (!kIsHalf<S>) {
      launch_rows<V, GeneralRow<S>>(queue, op, plan, extras);
    }
  };
  if constexpr (RowLaunch<Op, V>::has_place_sums) {
    if (call.has_place_sums())
      return launch_with_place_sums<V>(queue, op, call, plan, given, launch);
  }
  require(!call.has_place_sums(), "this op has no such output");
  launch(given);
}

}  // namespace

template <class S>
void launch_row_op(const Queue& queue, const RowCall& call, RowPlan& plan,
                   const RowExtras& extras) {
#define NL_ROW_LAUNCHER(name, Op) launch_op<scalar::Op, S>,
  const std::array launchers = {NL_FOR_EACH_ROW_OP(NL_ROW_LAUNCHER)};
  require(size_t(call.op) < launchers.size(), "there is no such kernel");
  launchers[call.op](queue, call, plan, extras);
}

template void launch_row_op<NL_STORAGE>(const Queue&, const RowCall&, RowPlan&, const RowExtras&);

}  // namespace nonlin::cuda
