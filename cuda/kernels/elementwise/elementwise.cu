// Checks elementwise work, and shares it between the dense kernels and the general one.
#include <cmath>
#include <list>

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

/// Runs the whole packs of a lone op if the arrays allow it, and returns how many elements that is.
int64_t run_dense_part(const Queue& queue, const Link& link, const ArrayView& out) {
  const auto has_packs = [&](const ArrayView& view) {
    return is_packed(view) && uintptr_t(view.data) % kPackBytes == 0;
  };
  const int width = kPackBytes / item_size(out.dtype);
  const bool is_small_and_ragged = out.size() % width != 0 && out.size() < kMinToSplit;
  if (operand_count(link.kernel.pass) > 2 || is_small_and_ragged || !has_packs(out)) return 0;

  DenseRun run{{}, {}, out.data, out.size() / width};
  for (int which = 0; which < 2; ++which) {
    if (!link.operands[which]) continue;
    const ArrayView& input = *link.operands[which];
    run.inputs[which] = input.data;
    run.is_repeated[which] =
        link.kernel.pass != Pass::forward && std::ranges::count(input.strides, 0) == input.rank();
    if (input.dtype != out.dtype || !(run.is_repeated[which] || has_packs(input))) return 0;
  }
  with_float_type(out.dtype, [&]<class S>(S) { launch_dense<S>(queue, link.kernel, run); });
  return run.packs * width;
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
    const int64_t done = links.size() == 1 ? run_dense_part(queue, links[0], *links[0].out) : 0;
    if (done < out.size()) launch_chain(queue, links, done);
  }
  for (const Output& output : outputs) output.commit();
}

}  // namespace nonlin::cuda
