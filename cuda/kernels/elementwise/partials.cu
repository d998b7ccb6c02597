#include "cuda/kernels/elementwise/op_switch.h"
#include "cuda/kernels/elementwise/partials.h"
#include "cuda/kernels/strided.h"
#include "cuda/kernels/threads.h"

namespace nonlin::cuda {
namespace {

/// An output that is not wanted has no data.
struct PartialsRun {
  Strided<> operands[kMaxOperands], outs[2];
  int64_t size;
};

// A thread takes one pack of the type S, or with a width of 1 one element of any type.
template <class Op, class S, int kWidth>
__global__ void __launch_bounds__(kThreads, 2)
    run_partials(const Op op, const __grid_constant__ PartialsRun run,
                 const Compute<S> flush_below) {
  using T = Compute<S>;
  using V = Vec<T>;
  const int64_t at = first_item() * kWidth;
  if (at >= run.size) return;
  V operands[kMaxOperands][kWidth], results[2][kWidth];
#pragma unroll
  for (int which = 0; which < kMaxOperands; ++which) {
    const Strided<>& operand = run.operands[which];
    if constexpr (kWidth == 1) {
      operands[which][0] = V::of(load_as<T>(operand.at(at), operand.dtype));
    } else {
      Pack<S>::load(operand.at(at)).unpack(operands[which]);
    }
  }
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    auto both = op.partials(operands[0][i], operands[1][i], operands[2][i]);
    results[0][i] = scalar::flushed(both.first, V::of(flush_below));
    results[1][i] = scalar::flushed(both.second, V::of(flush_below));
  }
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    const Strided<>& out = run.outs[which];
    if (!out.data) continue;
    if constexpr (kWidth == 1) {
      store_as(out.at(at), out.dtype, results[which][0].r[0]);
    } else {
      Pack<S>::of(results[which]).store(out.at(at));
    }
  }
}

/// Whether each of its runs is whole, aligned packs, as those of a matrix's halves are.
bool has_packs(const Strided<>& array, DType dtype) {
  const Axis run = array.axes.axes[0];
  bool fits = array.dtype == dtype && run.stride == item_size(dtype) &&
              (run.length * run.stride | uintptr_t(array.data)) % kPackBytes == 0;
  for (int axis = 1; axis < array.axes.count; ++axis) {
    fits &= array.axes.axes[axis].stride % kPackBytes == 0;
  }
  return fits || !array.data;
}

template <class S, int kWidth>
void launch(const Queue& queue, const Kernel& kernel, const PartialsRun& run) {
  with_op<Vec<Compute<S>>>(kernel.op.index, kernel.pass, [&]<class C>(C) {
    if constexpr (C::pass == Pass::partials) {
      using Op = typename C::template For<S>;
      queue.launch(run_partials<Op, S, kWidth>, grid_for(run.size / kWidth), Op{}, run,
                   Compute<S>(kernel.op.params.flush_below));
    }
  });
}

}  // namespace

void launch_partials(const Queue& queue, const Link& link) {
  const ArrayView& out = link.out ? *link.out : *link.second_out;
  PartialsRun run{{}, {}, out.size()};
  for (int i = 0; i < kMaxOperands; ++i) run.operands[i] = Strided<>(*link.operands[i]);
  if (link.out) run.outs[0] = Strided<>(*link.out);
  if (link.second_out) run.outs[1] = Strided<>(*link.second_out);
  const auto fits = [&](const Strided<>& array) { return has_packs(array, out.dtype); };
  const bool is_packed =
      std::ranges::all_of(run.operands, fits) && std::ranges::all_of(run.outs, fits);
  with_float_type(out.dtype, [&]<class S>(S) {
    (is_packed ? launch<S, kPackWidth<S>> : launch<S, 1>)(queue, link.kernel, run);
  });
}

}  // namespace nonlin::cuda
