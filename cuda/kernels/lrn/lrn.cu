#include "cuda/kernels/lrn/lrn.h"
#include "cuda/operations.h"
#include "cuda/staged.h"

namespace nonlin::cuda {
namespace {

WindowAxis window_axis(const LrnCall& call, int which) {
  const int64_t length = which < call.window_rank ? call.x.shape[call.window_axis + which] : 1;
  return {length, std::min(call.before, length - 1), std::min(call.after, length - 1)};
}

// A kernel of its own, since it takes twice the registers of the others. Most often it does
// nothing.
template <class S>
__global__ void mend(const __grid_constant__ LrnProblem problem) {
  if (!*problem.needs_mending) return;
  const WindowAxis &first = problem.first, &second = problem.second;
  const int64_t places = second.length * problem.inner,
                size = problem.outer * first.length * places;
  const auto reader = [places](const void* array) {
    return [=](int64_t line, int64_t place) {
      return convert<double>(static_cast<const S*>(array)[line * places + place]);
    };
  };
  for (int64_t index = first_item(); index < size; index += int64_t(gridDim.x) * kThreads) {
    S& result = static_cast<S*>(problem.out)[index];
    if (fabs(convert<double>(result)) < HUGE_VAL) continue;
    const int64_t line = index / places, place = index % places, top = line - line % first.length;
    const UnboundedLrn<decltype(reader(nullptr))> lrn{
        problem.k,
        problem.gain,
        problem.beta,
        {{first.before, first.after}, {second.before, second.after}, problem.inner},
        {{top, top + first.length}, {0, places}},
        reader(problem.x),
        reader(problem.dy)};
    const auto shared = [&](int64_t down, int64_t along) { return lrn.shared(down, along); };
    result = convert<S>(problem.dy ? lrn.backward(line, place, shared) : lrn.forward(line, place));
  }
}

/// Calls run(problem) with the arrays packed in the problem's type.
template <class Run>
void with_arrays(const Queue& queue, const LrnCall& call, LrnProblem problem, Run run) {
  const Input x(queue, call.x, problem.dtype);
  std::optional<Input> dy;
  if (call.dy) problem.dy = dy.emplace(queue, *call.dy, problem.dtype).data();
  const Output out(queue, call.out, problem.dtype);
  problem.x = x.data();
  problem.out = out.data();
  const Scratch<int> needs_mending(queue, 1);
  queue.fill_with_zeros(problem.needs_mending = needs_mending.data(), sizeof(int));
  run(queue, problem);
  const int64_t blocks =
      std::min<int64_t>(ceil_div(call.x.size(), kThreads), 2 * multiprocessors(queue.device()));
  with_float_type(problem.dtype,
                  [&]<class S>(S) { queue.launch(mend<S>, {blocks, kThreads}, problem); });
  out.commit();
}

}  // namespace

void lrn(const Queue& queue, const LrnCall& call) {
  const ArrayView& x = call.x;
  const int inner_axis = call.window_axis + call.window_rank;
  require(call.window_axis >= 0 && (call.window_rank == 1 || call.window_rank == 2) &&
              inner_axis <= x.rank() && std::min(call.before, call.after) >= 0,
          "the window does not fit the array");
  require_same_shape(call.out, x, call.dy);
  if (x.size() == 0) return;

  LrnProblem problem{x.size_of_axes(0, call.window_axis),
                     x.size_of_axes(inner_axis, x.rank()),
                     window_axis(call, 0),
                     window_axis(call, 1),
                     call.k,
                     call.gain,
                     call.beta,
                     common_type(call.out, x, call.dy)};
  if (fits_in_tiles(problem, call.dy.has_value())) {
    with_arrays(queue, call, problem, [](const Queue& queue, const LrnProblem& packed) {
      if (!lrn_in_columns(queue, packed)) lrn_in_tiles(queue, packed);
    });
  } else {
    problem.dtype = compute_type(problem.dtype);
    with_arrays(queue, call, problem, lrn_in_passes);
  }
}

}  // namespace nonlin::cuda
