// Checks elementwise work, and shares it between the dense kernels and the general one.
#include <cmath>
#include <list>
#include <optional>

#include "cuda/kernels/elementwise/chain.h"
#include "cuda/kernels/elementwise/dense.h"
#include "cuda/kernels/elementwise/partials.h"
#include "cuda/operations.h"
#include "cuda/staged.h"

namespace nonlin::cuda {
namespace {

/// Below this size, a second launch for a ragged end costs more than the dense kernel saves.
constexpr int64_t kMinToSplit = 1 << 14;

/// Throws if there is no such kernel.
int operands_read(const Kernel& kernel) {
  int count = 0;
  require(
      with_op<Vec<float>>(kernel.op.index, kernel.pass, [&]<class C>(C) { count = C::operands; }),
      "this kernel has no such pass");
  return count;
}

/// The array as rows of whole, aligned packs, if its axes from `inner` on make such rows.
std::optional<DenseArray> as_dense(const ArrayView& view, int inner) {
  const std::vector<Axis> row = merged_axes(view, inner, view.rank()),
                          rows = merged_axes(view, 0, inner);
  const int size = item_size(view.dtype);
  const int64_t row_bytes = inner == 0 ? 0 : row[0].length * size,
                stride = inner == 0 ? 0 : rows[0].stride;
  const bool fits = row.size() == 1 && rows.size() == 1 && row[0].stride == size &&
                    (uintptr_t(view.data) | row_bytes | stride) % kPackBytes == 0;
  if (!fits) return {};
  return DenseArray{static_cast<char*>(view.data), stride - row_bytes};
}

std::optional<DenseRun> as_dense(const Link& link, int inner) {
  const ArrayView& out = *link.out;
  const int width = kPackBytes / item_size(out.dtype);
  const std::optional<DenseArray> target = as_dense(out, inner);
  DenseRun run{.packs = out.size() / width};
  if (!target || (inner > 0 && run.packs > QuickDivisor::kLargest)) return {};
  run.out = *target;
  if (inner > 0) run.row_packs = QuickDivisor(out.size_of_axes(inner, out.rank()) / width);
  for (int which = 0; which < kMaxOperands; ++which) {
    if (!link.operands[which]) continue;
    const ArrayView& input = *link.operands[which];
    run.is_repeated[which] =
        link.kernel.pass != Pass::forward && std::ranges::count(input.strides, 0) == input.rank();
    const std::optional<DenseArray> source = run.is_repeated[which]
                                                 ? DenseArray{static_cast<char*>(input.data), 0}
                                                 : as_dense(input, inner);
    if (input.dtype != out.dtype || !source) return {};
    run.inputs[which] = *source;
  }
  return run;
}

/// Runs the whole packs of a lone op if the arrays allow it, and returns how many elements that is.
int64_t run_dense_part(const Queue& queue, const Link& link) {
  const ArrayView& out = *link.out;
  const int width = kPackBytes / item_size(out.dtype);
  const bool is_small_and_ragged = out.size() % width != 0 && out.size() < kMinToSplit;
  if (!has_dense(link.kernel.pass) || is_small_and_ragged) return 0;
  for (int inner = 0; inner < out.rank(); ++inner) {
    const std::optional<DenseRun> run = as_dense(link, inner);
    if (!run) continue;
    const auto launch = [&]<class S>(S) { return launch_dense<S>(queue, link.kernel, *run); };
    return with_float_type(out.dtype, launch) ? run->packs * width : 0;
  }
  return 0;
}

template <class T>
void set_output_ends(ElementwiseOp& op, DType y_type) {
  using V = Vec<T>;
  with_op<V>(op.index, Pass::forward, [&]<class C>(C) {
    if constexpr (C::pass == Pass::forward && requires { C::Op::needs_output_ends; }) {
      const auto clamp = scalar::make_op<typename C::Op>(op.params);
      op.params.y_low = rounded_to(y_type, clamp.value(-V::infinity).r[0]);
      op.params.y_high = rounded_to(y_type, clamp.value(V::infinity).r[0]);
    }
  });
}

}  // namespace

ElementwiseOp with_output_ends(ElementwiseOp op, DType y_type) {
  op.params.y_type = y_type;
  op.params.y_low = op.params.y_high = std::nan("");
  if (std::isinf(op.params[0])) return op;
  (compute_type(y_type) == DType::float64 ? set_output_ends<double>
                                          : set_output_ends<float>)(op, y_type);
  return op;
}

void elementwise(const Queue& queue, std::span<const Link> given) {
  const ArrayView& out = checked_output(given);
  std::vector<Link> links(given.begin(), given.end());
  for (Link& link : links) {
    if (!is_from_y(link.kernel.pass)) continue;
    link.kernel.op = with_output_ends(link.kernel.op, link.operands[0].value_or(out).dtype);
  }
  elementwise_with_ends(queue, std::move(links));
}

void elementwise_with_ends(const Queue& queue, std::vector<Link> links) {
  const ArrayView out = checked_output(links);
  const std::vector<int> order = memory_order(out);
  std::list<Layout> layouts;
  std::list<Input> inputs;
  for (Link& link : links) {
    const int read = operands_read(link.kernel);
    for (int which = 0; which < kMaxOperands; ++which) {
      OptionalView& operand = link.operands[which];
      if (which >= read) operand.reset();
      require(operand || which >= read || &link != &links[0], "the first link lacks an operand");
      if (!operand) continue;
      require(compute_type(operand->dtype) <= compute_type(out.dtype),
              "an input is wider than the output's compute type");
      operand = inputs.emplace_back(queue, layouts.emplace_back(*operand, out.shape, order)).view();
    }
  }
  if (out.size() == 0) return;

  std::list<Output> outputs;
  for (Link& link : links) {
    for (OptionalView* view : {&link.out, &link.second_out}) {
      if (*view)
        *view = outputs.emplace_back(queue, layouts.emplace_back(**view, out.shape, order)).view();
    }
  }
  if (links[0].kernel.pass == Pass::partials) {
    launch_partials(queue, links[0]);
  } else {
    const int64_t done = links.size() == 1 ? run_dense_part(queue, links[0]) : 0;
    if (done < out.size()) launch_chain(queue, links, done);
  }
  for (const Output& output : outputs) output.commit();
}

}  // namespace nonlin::cuda
