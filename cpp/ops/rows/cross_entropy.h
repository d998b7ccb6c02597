// Cross-entropy: a row's value is its loss, and the result is the gradient for its logits.
//
// The loss is the sum over the classes of c (log(sum) + max - x), where every term has one sign. A
// class's coefficient is c = weight (keep probability + spread), and `keep` and `spread` are the
// parameters that label smoothing sets.
#pragma once

#include "ops/rows/softmax.h"

namespace nonlin::NL_ISA {

/// 0 for a factor of 0, even beside an infinity or a NaN.
template <class V>
NL_INLINE V product_unless_zero(V factor, V x) {
  return select(factor == 0, 0, factor * x);
}

/// With plain labels only one class has a coefficient, which finish() adds. Probabilities and
/// smoothing make the target `kDense`.
template <class V, bool kDense>
struct CrossEntropy {
  /// After those of LogSum come the sums of c, and of c (max - x) / 2, which cannot overflow in its
  /// factor.
  static constexpr int kCoefficients = 2, kGaps = 3;
  static constexpr RowTraits traits = {.sums = kDense ? 4 : 2,
                                       .needs_max = true,
                                       .has_other = kDense,
                                       .has_labels = true,
                                       .aux_count = kDense,
                                       .neutral_x = kDense ? V::nan : -V::infinity};
  struct Row {
    V value, at_label;
    /// The gradient is scale exp(x - max) - dloss c.
    V scale, dloss;
  };
  V keep, spread;

  NL_INLINE explicit CrossEntropy(const Params& p) : keep(p[0]), spread(p[1]) {}
  /// As multiplying the parameters does, for a GPU that finds the factor itself.
  NL_INLINE void scale_by(V factor) { keep = keep * factor, spread = spread * factor; }

  NL_INLINE V reduce(Element<V> e, V max, V* terms) const {
    V t = e.x - max;
    if constexpr (kDense) {
      V c = terms[kCoefficients] = coefficient(e);
      terms[kGaps] = product_unless_zero(c, half_gap(max, e.x));
    }
    return LogSum<V>::reduce(t, terms);
  }

  NL_INLINE void rebase(V* sums, V drop) const {
    LogSum<V>::rebase(sums, drop);
    if constexpr (kDense)
      sums[kGaps] = sums[kGaps] + product_unless_zero(sums[kCoefficients], 0.5 * drop);
  }

  NL_INLINE Row finish(Totals<V> totals) const {
    V others = LogSum<V>::sum_minus_one(totals.sums), dloss = totals.dvalue;
    V own = keep * totals.label_weight, drop = totals.max - totals.label_x;
    V all = own, gaps = product_unless_zero(own, half_gap(totals.max, totals.label_x));
    if constexpr (kDense) all = all + totals.sums[kCoefficients], gaps = gaps + totals.sums[kGaps];

    // With no coefficient a row adds nothing, even if it is all -infinity. A NaN must still show.
    others = select(all == 0, pass_nan(others, V(0)), others);
    V loss = fma(gaps, 2, all * log1p(others)), scale = dloss * all / (1 + others);
    V from_softmax = product_unless_zero(scale, exp_nonpositive(-drop));
    // The largest class's p - 1 is minus the others' share, which has the digits.
    V at_label = kDense ? fma(-dloss, fma(spread, totals.label_weight, own), from_softmax)
                        : select(drop == 0, -scale * others, fma(-dloss, own, from_softmax));
    auto ignored = totals.is_ignored;
    return {select(ignored, 0, loss), at_label, select(ignored, 0, scale),
            select(ignored, 0, dloss)};
  }

  NL_INLINE V result(Row row, Element<V> kept) const {
    V from_softmax = product_unless_zero(row.scale, kept.x);
    return kDense ? fma(-row.dloss, coefficient(kept), from_softmax) : from_softmax;
  }

  static NL_INLINE V half_gap(V max, V x) { return fma(x, -0.5, 0.5 * max); }
  NL_INLINE V coefficient(Element<V> e) const { return fma(e.other, keep, spread) * e.aux[0]; }
};

template <class V>
using LabelCrossEntropy = CrossEntropy<V, false>;
template <class V>
using DenseCrossEntropy = CrossEntropy<V, true>;

}  // namespace nonlin::NL_ISA
