// A row's value is the logarithm of its sum of exponentials, and the result is its gradient. The
// entries that equal the maximum are told by comparing, so that it may be infinite.
#pragma once

#include "ops/rows/softmax.h"

namespace nonlin::NL_ISA {

template <class V>
struct LogSumExp {
  static constexpr RowTraits traits = {.sums = 2, .needs_max = true, .neutral_x = -V::infinity};
  struct Row {
    V value;
  };

  NL_INLINE void reduce(Element<V> e, V max, V* terms) const {
    LogSum<V>::set_terms(e.x == max, exp_nonpositive<LogSum<V>::kShift>(e.x - max), terms);
  }
  NL_INLINE void rebase(V* sums, V drop) const { LogSum<V>::rebase(sums, drop); }
  NL_INLINE Row finish(Totals<V> totals) const {
    V others = LogSum<V>::sum_minus_one(totals.sums);
    return {select(others == -1, -V::infinity, totals.max + log1p(others))};
  }
};

template <class V>
struct LogSumExpBackward {
  static constexpr RowTraits traits = {
      .sums = 1, .needs_max = true, .is_value_gradient = true, .neutral_x = -V::infinity};

  NL_INLINE V reduce(Element<V> e, V max, V* terms) const {
    return terms[0] = select(e.x == max, 1, exp_nonpositive(e.x - max));
  }
  NL_INLINE void rebase(V* sums, V drop) const { sums[0] = sums[0] * exp_nonpositive(-drop); }
  NL_INLINE V finish(Totals<V> totals) const {
    return select(totals.sums[0] == 0, 0, totals.dvalue / totals.sums[0]);
  }
  NL_INLINE V result(V scale, Element<V> kept) const { return kept.x * scale; }
};

/// Both of them, with a mask.
template <class V>
struct MaskedLogSumExp : LogSumExp<V> {
  static constexpr RowTraits traits = {.sums = 2,
                                       .needs_max = true,
                                       .aux_count = 1,
                                       .has_mask = true,
                                       .is_rare = true,
                                       .neutral_x = -V::infinity};
  struct Row {
    V value, scale;
  };

  NL_INLINE V key(Element<V> e) const { return e.masked(e.x, -V::infinity); }
  NL_INLINE V reduce(Element<V> e, V max, V* terms) const {
    e.x = key(e);
    LogSumExp<V>::reduce(e, max, terms);
    return fma(terms[LogSum<V>::kRest], LogSum<V>::kUnscale, terms[LogSum<V>::kMaxima]);
  }
  NL_INLINE Row finish(Totals<V> totals) const {
    V sum = 1 + LogSum<V>::sum_minus_one(totals.sums);
    return {LogSumExp<V>::finish(totals).value, select(sum == 0, 0, totals.dvalue / sum)};
  }
  NL_INLINE V result(Row row, Element<V> kept) const { return kept.masked(kept.x * row.scale, 0); }
};

/// Of the sum of b exp(x), where b is aux 1. The parameter says what the value is.
template <class V>
struct WeightedLogSumExp {
  enum Wanted { kLogarithm, kLogarithmOfMagnitude, kSign };
  /// The sums of b and of |b| at the maximum, and that of all the other terms.
  static constexpr int kMaxima = 0, kMagnitudes = 1, kRest = 2;
  static constexpr RowTraits traits = {.sums = 3,
                                       .needs_max = true,
                                       .aux_count = 2,
                                       .has_mask = true,
                                       .is_rare = true,
                                       .neutral_x = -V::infinity};
  /// The last two stay apart, since with large or small factors their quotient may not exist.
  struct Row {
    V value, sum, dvalue;
  };
  Wanted wanted;

  NL_INLINE explicit WeightedLogSumExp(const Params& p) : wanted(Wanted(int(p[0]))) {}
  static NL_INLINE MaskOf<V> is_left_out(Element<V> e) { return e.is_left_out() | (e.aux[1] == 0); }
  NL_INLINE V key(Element<V> e) const { return select(is_left_out(e), -V::infinity, e.x); }
  NL_INLINE V reduce(Element<V> e, V max, V* terms) const {
    V x = key(e), b = e.masked(e.aux[1], 0), term = b * exp(x - max, 0);
    terms[kMaxima] = select(x == max, b, 0);
    terms[kMagnitudes] = abs(terms[kMaxima]);
    terms[kRest] = select(x == max, 0, term);
    return select(x == max, b, term);
  }
  NL_INLINE void rebase(V* sums, V drop) const {
    sums[kRest] = select(drop == 0, sums[kRest], (sums[kMaxima] + sums[kRest]) * exp(-drop, 0));
    sums[kMaxima] = select(drop == 0, sums[kMaxima], 0);
    sums[kMagnitudes] = select(drop == 0, sums[kMagnitudes], 0);
  }
  NL_INLINE Row finish(Totals<V> totals) const {
    V lead = totals.sums[kMaxima], rest = totals.sums[kRest];
    auto infinities_cancel = (totals.max == V::infinity) & (abs(lead) < totals.sums[kMagnitudes]);
    V sum = select(infinities_cancel, V::nan, lead + rest);
    V logarithm =
        select(abs(rest) < 0.5 * abs(lead), log_abs(lead) + log1p(rest / lead), log_abs(sum));
    V value = wanted == kSign ? select(sum == 0, 0, flip_sign(V(1), sum)) : totals.max + logarithm;
    if (wanted == kLogarithm) value = select(sum < 0, V::nan, value);
    auto is_empty = (totals.sums[kMagnitudes] == 0) & (sum == 0);
    return {pass_nan(sum, value), select(is_empty, 1, sum), select(is_empty, 0, totals.dvalue)};
  }
  NL_INLINE V result(Row row, Element<V> kept) const {
    return select(is_left_out(kept), 0, kept.x / row.sum * row.dvalue);
  }
};

}  // namespace nonlin::NL_ISA
