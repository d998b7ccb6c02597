// The dense kernels for one type, NL_STORAGE. The build compiles this once for each.
#include "cuda/kernels/elementwise/dense.h"

namespace nonlin::cuda {

inline constexpr int kDensePacks = 2;

/// With an `Unguarded`, a pack of moderate inputs takes that shorter way to the same bits.
template <class Unguarded, Pass kPass, class Op, class V, int kInputs, int kWidth>
NL_DEVICE void evaluate_pack(const Op& op, const V (&operands)[kInputs][kWidth],
                             const Tolerance<typename V::Scalar>& tolerance, V (&results)[kWidth]) {
  if constexpr (!std::is_void_v<Unguarded>) {
    bool is_moderate = true;
#pragma unroll
    for (V x : operands[scalar::kOperandOfX<kPass>])
      is_moderate &= all(scalar::is_moderate<kPass>(op, x));
    if (__builtin_expect(is_moderate, true)) {
      using M = Vec<scalar::Moderate<typename V::Scalar>>;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const auto operand = [&](int which) { return operands[which][i].template as<M>(); };
        results[i] =
            scalar::evaluate<kPass, M>(__builtin_bit_cast(Unguarded, op), operand, tolerance)
                .template as<V>();
      }
      return;
    }
  }
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    results[i] =
        scalar::evaluate<kPass, V>(op, [&](int which) { return operands[which][i]; }, tolerance);
  }
}

// A thread loads two packs of each input before it uses any, to keep the memory busy. The op comes
// ready made, so that no thread works on the parameters.
template <class Op, Pass kPass, int kOperands, class S, class Unguarded>
__global__ void __launch_bounds__(kThreads, sizeof(S) == 8 ? 2 : 4)
    dense_pass(const Op op, const DenseRun run, const Compute<S> flush_below,
               const Tolerance<Compute<S>> tolerance) {
  using V = Vec<Compute<S>>;
  constexpr int kInputs = kOperands > 2 ? kOperands : 2;
  const int64_t first = first_item(kDensePacks);
  const auto address = [&](const DenseArray& array, int64_t at) {
    return array.data + at * kPackBytes + run.row_packs.quotient(uint32_t(at)) * array.gap;
  };
  Pack<S> packs[kDensePacks][kInputs] = {};
#pragma unroll
  for (int turn = 0; turn < kDensePacks; ++turn) {
    const int64_t at = first + turn * kThreads;
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      if (i >= kOperands || at >= run.packs || (kOperands > 1 && run.is_repeated[i])) continue;
      packs[turn][i] = Pack<S>::load(address(run.inputs[i], at));
    }
  }
  if (kOperands > 1 && (run.is_repeated[0] || run.is_repeated[1] || run.is_repeated[kInputs - 1])) {
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      if (!run.is_repeated[i]) continue;
      const auto filled = Pack<S>::filled_with(*reinterpret_cast<const S*>(run.inputs[i].data));
      for (auto& of_turn : packs) of_turn[i] = filled;
    }
  }
#pragma unroll
  for (int turn = 0; turn < kDensePacks; ++turn) {
    const int64_t at = first + turn * kThreads;
    if (at >= run.packs) return;
    V operands[kInputs][kPackWidth<S>], results[kPackWidth<S>];
#pragma unroll
    for (int i = 0; i < kInputs; ++i) packs[turn][i].unpack(operands[i]);
    evaluate_pack<Unguarded, kPass>(op, operands, tolerance, results);
    if (flush_below != 0) {
#pragma unroll
      for (V& result : results) result = scalar::flushed(result, V::of(flush_below));
    }
    Pack<S>::of(results).store(address(run.out, at));
  }
}

template <class S>
bool launch_dense(const Queue& queue, const Kernel& kernel, const DenseRun& run) {
  const Params& params = kernel.op.params;
  bool has_kernel = false;
  with_op<Vec<Compute<S>>>(kernel.op.index, kernel.pass, [&]<class C>(C) {
    if constexpr (has_dense(C::pass)) {
      using Op = typename C::template For<S>;
      has_kernel = std::is_same_v<Op, typename C::Op> || C::is_coarse_for(DType::float16, params);
      if (!has_kernel) return;
      constexpr bool kSkipsGuards =
          std::is_same_v<S, float> && scalar::kMayBeModerate<C::pass, Op, Vec<float>>;
      using Unguarded = std::conditional_t<kSkipsGuards, typename C::Unguarded, void>;
      queue.launch(dense_pass<Op, C::pass, C::operands, S, Unguarded>,
                   grid_for(run.packs, kDensePacks), scalar::make_op<Op>(params), run,
                   Compute<S>(params.flush_below), Tolerance<Compute<S>>::of(params.y_type));
    }
  });
  return has_kernel;
}

template bool launch_dense<NL_STORAGE>(const Queue&, const Kernel&, const DenseRun&);

}  // namespace nonlin::cuda
