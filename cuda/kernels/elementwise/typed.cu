// The dense kernels for one type, NL_STORAGE. The build compiles this once for each.
#include "cuda/kernels/elementwise/dense.h"

namespace nonlin::cuda {

inline constexpr int kDensePacks = 2;

// A thread loads two packs of each input before it uses any, to keep the memory busy. The op comes
// ready made, so that no thread works on the parameters.
template <class Op, Pass kPass, int kOperands, class S>
__global__ void __launch_bounds__(kThreads, sizeof(S) == 8 ? 2 : 4)
    dense_pass(const Op op, const DenseRun run, const Compute<S> flush_below) {
  using V = Vec<Compute<S>>;
  const int64_t first = first_item(kDensePacks);
  Pack<S> packs[kDensePacks][2] = {};
#pragma unroll
  for (int turn = 0; turn < kDensePacks; ++turn) {
    const int64_t at = first + turn * kThreads;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (i >= kOperands || at >= run.packs) continue;
      const S* input = static_cast<const S*>(run.inputs[i]);
      packs[turn][i] = kOperands > 1 && run.is_repeated[i]
                           ? Pack<S>::filled_with(*input)
                           : Pack<S>::load(input + at * kPackWidth<S>);
    }
  }
#pragma unroll
  for (int turn = 0; turn < kDensePacks; ++turn) {
    const int64_t at = first + turn * kThreads;
    if (at >= run.packs) return;
    V operands[2][kPackWidth<S>], results[kPackWidth<S>];
    packs[turn][0].unpack(operands[0]);
    packs[turn][1].unpack(operands[1]);
#pragma unroll
    for (int i = 0; i < kPackWidth<S>; ++i) {
      results[i] = scalar::evaluate<kPass, V>(op, [&](int which) { return operands[which][i]; });
    }
    if (flush_below != 0) {
#pragma unroll
      for (V& result : results) result = scalar::flushed(result, V::of(flush_below));
    }
    Pack<S>::of(results).store(static_cast<S*>(run.out) + at * kPackWidth<S>);
  }
}

template <class S>
void launch_dense(const Queue& queue, const Kernel& kernel, const DenseRun& run) {
  with_op<Vec<Compute<S>>>(kernel.op.index, kernel.pass, [&]<class C>(C) {
    if constexpr (operand_count(C::pass) < 3) {
      queue.launch(dense_pass<typename C::Op, C::pass, C::operands, S>,
                   grid_for(run.packs, kDensePacks),
                   scalar::make_op<typename C::Op>(kernel.op.params), run,
                   Compute<S>(kernel.op.params.flush_below));
    }
  });
}

template void launch_dense<NL_STORAGE>(const Queue&, const Kernel&, const DenseRun&);

}  // namespace nonlin::cuda
