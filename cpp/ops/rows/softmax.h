// Softmax, log-softmax and their backwards. The parameter of each is whether it is `safe`.
#pragma once

#include "math/exp.h"
#include "math/log.h"
#include "ops/rows/protocol.h"

namespace nonlin::NL_ISA {

/// exp(x - max) / sum. Within 16 + (max - x) ULP.
template <class V>
struct Softmax {
  static constexpr RowTraits traits = {.sums = 1, .needs_max = true, .neutral_x = -V::infinity};
  /// A row's sum is at least 1, unless it is all -infinity.
  V least_sum;

  NL_INLINE explicit Softmax(const Params& p) : least_sum(p[0] ? 0.5 : 0) {}
  NL_INLINE V reduce(Element<V> e, V max, V* terms) const {
    return terms[0] = exp_nonpositive(e.x - max);
  }
  NL_INLINE void rebase(V* sums, V drop) const { sums[0] = sums[0] * exp_nonpositive(-drop); }
  NL_INLINE V finish(Totals<V> totals) const { return 1 / max(totals.sums[0], least_sum); }
  NL_INLINE V result(V inverse_sum, Element<V> kept) const { return kept.x * inverse_sum; }
};

/// The first two sums of an op that takes log(sum of exp(x - max)). The entries that equal the
/// maximum are counted apart, since adding their 1 would round a tiny rest away. The rest is scaled
/// up, so that many subnormal terms can still add up to a normal sum.
template <class V>
struct LogSum {
  static constexpr int kMaxima = 0, kRest = 1, kShift = 64;
  static constexpr double kUnscale = 0x1p-64;

  /// Returns e^t.
  static NL_INLINE V reduce(V t, V* terms) {
    V scaled = exp_nonpositive<kShift>(t);
    set_terms(t == 0, scaled, terms);
    return scaled * kUnscale;
  }
  static NL_INLINE void set_terms(MaskOf<V> is_maximum, V scaled, V* terms) {
    terms[kMaxima] = select(is_maximum, V(1), 0);
    terms[kRest] = select(is_maximum, 0, scaled);
  }
  static NL_INLINE void rebase(V* sums, V drop) {
    rebase(sums, drop, exp_nonpositive<kShift>(-drop));
  }
  static NL_INLINE void rebase(V* sums, V drop, V scaled_decay) {
    V lowered = fma(sums[kRest], kUnscale, sums[kMaxima]) * scaled_decay;
    sums[kRest] = select(drop == 0, sums[kRest], lowered);
    sums[kMaxima] = select(drop == 0, sums[kMaxima], 0);
  }
  static NL_INLINE V sum_minus_one(const V* sums) {
    return fma(sums[kRest], kUnscale, sums[kMaxima] - 1);
  }
};

/// (x - max) - log(sum). Within 16 ULP, and the largest entry within 16 + (its lead) ULP.
template <class V>
struct LogSoftmax {
  static constexpr RowTraits traits = {.sums = 2, .needs_max = true, .neutral_x = -V::infinity};
  struct Row {
    V max, log_sum;
  };
  V least;

  NL_INLINE explicit LogSoftmax(const Params& p) : least(p[0] ? 0 : -1) {}
  NL_INLINE void reduce(Element<V> e, V max, V* terms) const {
    LogSum<V>::reduce(e.x - max, terms);
  }
  NL_INLINE void rebase(V* sums, V drop) const { LogSum<V>::rebase(sums, drop); }
  NL_INLINE Row finish(Totals<V> totals) const {
    return {totals.max, log1p(max(LogSum<V>::sum_minus_one(totals.sums), least))};
  }
  NL_INLINE V result(Row row, Element<V> e) const { return (e.x - row.max) - row.log_sum; }
};

/// y (dy - sum(y dy)), or for log-softmax dy - e^y sum(dy). Its x is y, and its other is dy.
template <class V, bool kLog>
struct SoftmaxGradient {
  /// The second sum counts the probabilities that are not 0.
  static constexpr RowTraits traits = {
      .sums = 2, .has_other = true, .converts_halves = true, .neutral_x = kLog ? -V::infinity : 0};
  struct Row {
    V sum;
    MaskOf<V> is_all_zero;
  };
  bool safe;

  NL_INLINE explicit SoftmaxGradient(const Params& p) : safe(int(p[0])) {}
  NL_INLINE int sums_in_use() const { return safe ? 2 : 1; }
  NL_INLINE void reduce(Element<V> e, V, V* terms) const {
    terms[0] = kLog ? e.other : e.other * e.x;
    terms[1] = select(e.x == (kLog ? -V::infinity : 0), V(0), 1);
  }
  NL_INLINE Row finish(Totals<V> totals) const { return {totals.sums[0], totals.sums[1] == 0}; }
  NL_INLINE V result(Row row, Element<V> e) const {
    V dx = kLog ? fma(-exp(e.x), row.sum, e.other) : e.x * (e.other - row.sum);
    return safe ? select(row.is_all_zero, 0, dx) : dx;
  }
};

template <class V>
using SoftmaxBackward = SoftmaxGradient<V, false>;
template <class V>
using LogSoftmaxBackward = SoftmaxGradient<V, true>;

}  // namespace nonlin::NL_ISA
