// The quick way for activations: a kernel for each op, pass and type, on packed arrays.
#pragma once

#include "cuda/kernels/elementwise/op_switch.h"
#include "cuda/kernels/threads.h"

namespace nonlin::cuda {

/// Whole, aligned packs of one type.
struct DenseRun {
  const void* inputs[2];
  /// That input is one number for all elements.
  bool is_repeated[2];
  void* out;
  int64_t packs;
};

inline constexpr int kDensePacks = 2;

// A thread loads two packs of each input before it uses any, to keep the memory busy. The op comes
// ready made, so that no thread works on the parameters.
template <class Op, Pass kPass, int kOperands, class S>
__global__ void __launch_bounds__(kThreads, sizeof(S) == 8 ? 2 : 4)
    dense_pass(const Op op, const DenseRun run) {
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
    Pack<S>::of(results).store(static_cast<S*>(run.out) + at * kPackWidth<S>);
  }
}

/// Second derivatives are rare, and have no such kernels.
template <class S>
void launch_dense(const Queue& queue, const Kernel& kernel, const DenseRun& run) {
  with_op<Vec<Compute<S>>>(kernel.op.index, kernel.pass, [&]<class C>(C) {
    if constexpr (!is_second(C::pass)) {
      queue.launch(dense_pass<typename C::Op, C::pass, C::operands, S>,
                   grid_for(run.packs, kDensePacks),
                   scalar::make_op<typename C::Op>(kernel.op.params), run);
    }
  });
}

// Each has a file of its own, so that they compile side by side.
extern template void launch_dense<__half>(const Queue&, const Kernel&, const DenseRun&);
extern template void launch_dense<__nv_bfloat16>(const Queue&, const Kernel&, const DenseRun&);
extern template void launch_dense<float>(const Queue&, const Kernel&, const DenseRun&);
extern template void launch_dense<double>(const Queue&, const Kernel&, const DenseRun&);

}  // namespace nonlin::cuda
