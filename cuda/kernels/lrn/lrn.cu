#include "cuda/kernels/lrn/lrn.h"
#include "cuda/operations.h"
#include "cuda/staged.h"

namespace nonlin::cuda {
namespace {

WindowAxis window_axis(const LrnCall& call, int which) {
  const int64_t length = which < call.window_rank ? call.x.shape[call.window_axis + which] : 1;
  return {length, std::min(call.before, length - 1), std::min(call.after, length - 1)};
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
  run(queue, problem);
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
