// Backend::rows. A sum or a mean of the rows' values takes a launch after the op's own, and a mean
// over labels one before it, for its divisor. Both are in float64.
#include "cuda/kernels/rows/row_kernel.h"
#include "cuda/operations.h"
#include "ops/rows/list.h"

namespace nonlin::cuda {
namespace {

/// A row op that adds up the values, or else what the labels add to the divisor of a mean.
struct Total {
  using V = Vec<double>;
  static constexpr RowTraits traits = {.sums = 2};
  using Mean = scalar::MeanOfSums<V>;
  Divisor divisor;
  bool of_labels = false;
  double classes = 0, ignore_index = 0;
  const void* weights = nullptr;
  bool is_in_double = false;

  NL_INLINE double weight_of(double label) const {
    if (label == ignore_index || label < 0 || label >= classes) return 0;
    if (!weights) return 1;
    return is_in_double ? static_cast<const double*>(weights)[int64_t(label)]
                        : static_cast<const float*>(weights)[int64_t(label)];
  }
  NL_INLINE void reduce(scalar::Element<V> e, V, V* terms) const {
    terms[0] = of_labels ? V(weight_of(e.x.r[0])) : e.x;
    terms[1] = terms[0] * Mean::kShrink;
  }
  NL_INLINE Mean::Row finish(scalar::Totals<V> totals) const {
    return Mean{divisor.value() == 0 ? V::nan : divisor.value(), true}.finish(totals);
  }

  void run(const Queue& queue, const ArrayView& x, const ArrayView& out) const {
    RowPlan plan(queue, x.rank(), x, {}, {}, DType::float64);
    plan.access = RowAccess::general;
    launch_streamed<V, GeneralRow<double>>(queue, *this, plan,
                                           {.labels = {}, .values = Strided<>(out), .dvalues = {}});
  }
};

RowTraits traits_of(int op) {
#define NL_ROW_TRAITS(name, Op) scalar::Op<Vec<float>>::traits,
  constexpr RowTraits kTraits[] = {NL_FOR_EACH_ROW_OP(NL_ROW_TRAITS)};
  require(op >= 0 && op < kRowOpCount, "there is no such kernel");
  return kTraits[op];
}

}  // namespace

void rows(const Queue& queue, const RowCall& call) {
  require(!call.moments && !call.known_moments, "a GPU keeps no moments");
  if (!call.check()) return;
  const DType compute = call.is_in_double() ? DType::float64 : DType::float32;
  const bool is_reduced = call.reduction != Reduction::none;
  RowPlan plan(queue, call.row_rank, call.x, call.other, call.out, compute, call.aux,
               traits_of(call.op).has_mask);

  RowExtras extras;
  extras.ignore_index = call.ignore_index;
  std::optional<Input> labels, weights, dvalues;
  if (call.labels) extras.labels = Strided<>(labels.emplace(queue, *call.labels).view());
  if (call.weights) extras.weights = weights.emplace(queue, *call.weights, compute).data();
  const bool is_mean = call.reduction == Reduction::mean;
  const Total count{{is_mean ? double(call.rows()) : 1}, true,           double(call.length()),
                    double(call.ignore_index),           extras.weights, call.is_in_double()};
  if (call.reduction == Reduction::divisor) {
    if (call.values) count.run(queue, labels->view(), *call.values);
    return;
  }
  if (call.dvalues) extras.dvalues = Strided<>(dvalues.emplace(queue, *call.dvalues).view());
  if (is_reduced) extras.dvalues.axes.axes[0].stride = 0;

  const Scratch<char> summands(queue,
                               is_reduced && call.values ? call.rows() * item_size(compute) : 0);
  const Layout each_value(summands.data(), compute, {call.rows()});
  std::optional<Output> values;
  if (call.values) {
    extras.values = Strided<>(is_reduced ? each_value : values.emplace(queue, *call.values).view());
  }

  const Scratch<double> mean_weight(queue, is_mean && labels ? 1 : 0);
  extras.divisor = {count.divisor.count, is_mean, mean_weight.data(), labels && weights};
  if (mean_weight.data()) {
    count.run(queue, labels->view(), Layout(mean_weight.data(), DType::float64, {1}));
  }

  with_float_type(plan.access == RowAccess::general ? compute : call.x.dtype,
                  [&]<class S>(S) { launch_row_op<S>(queue, call, plan, extras); });
  plan.commit();
  if (values) values->commit();
  if (call.values && is_reduced) Total{extras.divisor}.run(queue, each_value, *call.values);
}

}  // namespace nonlin::cuda
