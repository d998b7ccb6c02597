// The entropy of a softmax: a row's value is that, and the result is the gradient for its logits.
//
// It is log(sum) plus the mean of max - x under the softmax. Neither is negative, so a confident
// row keeps the digits that logsumexp less the mean logit would lose.
#pragma once

#include "ops/rows/cross_entropy.h"

namespace nonlin::NL_ISA {

template <class V>
struct Entropy {
  using Sums = LogSum<V>;
  /// After those of LogSum comes the sum of (max - x) exp(x - max), scaled up as their rest is.
  static constexpr int kGaps = 2;
  static constexpr RowTraits traits = {
      .sums = 3, .needs_max = true, .is_rare = true, .neutral_x = -V::infinity};
  struct Row {
    V value;
    /// The gradient is scale exp(x - max) (max - x - mean_gap).
    V max, scale, mean_gap;
  };

  NL_INLINE void reduce(Element<V> e, V max, V* terms) const {
    V t = e.x - max, scaled = exp_nonpositive<Sums::kShift>(t);
    Sums::set_terms(t == 0, scaled, terms);
    terms[kGaps] = product_unless_zero(scaled, -t);
  }

  NL_INLINE void rebase(V* sums, V drop) const {
    V decay = exp_nonpositive<Sums::kShift>(-drop);
    V sum = fma(sums[Sums::kRest], Sums::kUnscale, sums[Sums::kMaxima]);
    V lowered = product_unless_zero(decay, fma(sums[kGaps], Sums::kUnscale, sum * drop));
    sums[kGaps] = select(drop == 0, sums[kGaps], lowered);
    Sums::rebase(sums, drop, decay);
  }

  NL_INLINE Row finish(Totals<V> totals) const {
    V others = Sums::sum_minus_one(totals.sums), sum = 1 + others;
    V mean_gap = totals.sums[kGaps] / sum * Sums::kUnscale;
    V scale = product_unless_zero(totals.dvalue, 1 / sum);
    return {log1p(others) + mean_gap, totals.max, scale, mean_gap};
  }

  NL_INLINE V result(Row row, Element<V> e) const {
    V t = e.x - row.max;
    V slope = product_unless_zero(exp_nonpositive(t), -t - row.mean_gap);
    return product_unless_zero(row.scale, slope);
  }
};

}  // namespace nonlin::NL_ISA
