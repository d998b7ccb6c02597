#include <new>

#include "cuda/kernels/elementwise/chain.h"
#include "cuda/kernels/elementwise/op_switch.h"
#include "cuda/kernels/strided.h"
#include "cuda/kernels/threads.h"

namespace nonlin::cuda {
namespace {

constexpr int kEach = 4;

template <class T>
struct Step {
  int index;
  Pass pass;
  bool rounds, is_coarse;
  /// The op's struct, which the host has made.
  T op[28];
  T flush_below;
  Tolerance<T> tolerance;
  /// One without data is the result of the step before.
  Strided<> operands[kMaxOperands];
  /// It has no data if the result is only carried on.
  Strided<> out;
};

template <class T>
struct Chain {
  int length;
  Step<T> steps[kMaxLinks];
  DType dtype;
  int64_t first, end;
};

template <class Op, Pass kPass, class T>
NL_DEVICE void apply_op(const Step<T>& step, const T (&operands)[kMaxOperands][kEach],
                        T (&results)[kEach]) {
  using V = Vec<T>;
  const auto& op = *reinterpret_cast<const Op*>(step.op);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const auto operand = [&](int which) { return V::of(operands[which][i]); };
    results[i] = scalar::evaluate<kPass, V>(op, operand, step.tolerance).r[0];
  }
}

template <class T>
NL_DEVICE void apply(const Step<T>& step, const T (&operands)[kMaxOperands][kEach],
                     T (&results)[kEach]) {
  with_op<Vec<T>>(step.index, step.pass, [&]<class C>(C) {
    if constexpr (C::pass != Pass::partials) {
      if constexpr (C::has_coarse) {
        using Coarse = coarse::Coarse<typename C::Op>;
        if (step.is_coarse) return apply_op<Coarse, C::pass>(step, operands, results);
      }
      apply_op<typename C::Op, C::pass>(step, operands, results);
    }
  });
}

/// Past the end it loads the first element again, so that no load waits for a branch.
template <class T>
NL_DEVICE void load(const Strided<>& operand, int64_t first, int64_t end, T (&values)[kEach]) {
  const void* places[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    places[i] = operand.at(first + i * kThreads < end ? first + i * kThreads : first);
  }
  const auto load_all = [&]<class S>(S) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) values[i] = convert<T>(*static_cast<const S*>(places[i]));
  };
  if constexpr (sizeof(T) == 8) {
    with_type(operand.dtype, load_all);
  } else {
    with_float_type(operand.dtype, load_all);
  }
}

// A thread carries four elements through the whole chain in registers, and loads them together.
// All threads take the same branch for each type and op, so the switches cost little.
template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 2 : 4)
    run_chain(const __grid_constant__ Chain<T> chain) {
  const int64_t first = chain.first + first_item(kEach);
  if (first >= chain.end) return;
  T results[kEach] = {};
#pragma unroll 1
  for (int number = 0; number < chain.length; ++number) {
    const Step<T>& step = chain.steps[number];
    T values[kMaxOperands][kEach];
#pragma unroll
    for (int which = 0; which < kMaxOperands; ++which) {
      for (int i = 0; i < kEach; ++i) values[which][i] = results[i];
      if (step.operands[which].data) load(step.operands[which], first, chain.end, values[which]);
    }
    apply(step, values, results);
    for (T& result : results) {
      using V = Vec<T>;
      result = scalar::flushed(V::of(result), V::of(step.flush_below)).r[0];
      if (step.rounds) result = rounded_to(chain.dtype, result);
    }
    if (!step.out.data) continue;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int64_t index = first + i * kThreads;
      if (index < chain.end) store_as(step.out.at(index), chain.dtype, results[i]);
    }
  }
}

template <class T>
void prepare(Step<T>& step, const Link& link, DType result) {
  step.index = link.kernel.op.index;
  step.pass = link.kernel.pass;
  step.rounds = link.kernel.rounds;
  step.flush_below = T(link.kernel.op.params.flush_below);
  step.tolerance = Tolerance<T>::of(link.kernel.op.params.y_type);
  with_op<Vec<T>>(step.index, step.pass, [&]<class C>(C) {
    const Params& params = link.kernel.op.params;
    using ForHalf = typename C::template For<__half>;
    static_assert(sizeof(ForHalf) <= sizeof step.op);
    step.is_coarse = C::is_coarse_for(result, params);
    if (step.is_coarse) {
      new (step.op) auto(scalar::make_op<ForHalf>(params));
    } else {
      new (step.op) auto(scalar::make_op<typename C::Op>(params));
    }
  });
  for (int which = 0; which < kMaxOperands; ++which) {
    if (link.operands[which]) step.operands[which] = Strided<>(*link.operands[which]);
  }
  if (link.out) step.out = Strided<>(*link.out);
}

template <class T>
void launch(const Queue& queue, std::span<const Link> links, int64_t first) {
  const ArrayView& out = *links.back().out;
  Chain<T> chain{int(links.size()), {}, out.dtype, first, out.size()};
  for (int number = 0; number < chain.length; ++number) {
    prepare(chain.steps[number], links[number], out.dtype);
  }
  queue.launch(run_chain<T>, grid_for(chain.end - first, kEach), chain);
}

}  // namespace

void launch_chain(const Queue& queue, std::span<const Link> links, int64_t first) {
  (links.back().out->dtype == DType::float64 ? launch<double> : launch<float>)(queue, links, first);
}

}  // namespace nonlin::cuda
