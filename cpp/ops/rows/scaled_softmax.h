// The softmax family with a scale and a mask. The parameters are `safe` and the scale.
#pragma once

#include "ops/rows/softmax.h"

namespace nonlin::NL_ISA {

/// scale = unit * rate. The unit is a power of two up to 1, with the scale's sign, and so its
/// product with x is exact. The rate is at least 1, and only multiplies differences.
template <class V>
struct Temperature {
  V unit, rate;
  /// Below this difference the exponential is 0.
  V lowest;
  /// False without a scale, and for one such as 1/8.
  bool has_rate;

  NL_INLINE explicit Temperature(V scale) {
    constexpr int kLeast = 1 - V::max_exponent - V::fraction_bits;
    unit = flip_sign(ldexp(V(1), clamp(split(scale).exponent - 1, kLeast, 0)), scale);
    rate = scale / unit;
    lowest = -2048 / rate;
    has_rate = any(rate > 1);
  }
  NL_INLINE V key(Element<V> e) const { return e.masked(e.x * unit, -V::infinity); }
  /// 2^kShift e^(rate difference), without the rounding of that product.
  template <int kShift = 0>
  NL_INLINE V decay(V difference) const {
    if constexpr (V::has_half_result) {
      return exp_nonpositive<kShift>(difference * rate);
    } else if constexpr (V::has_exponent_instructions) {
      return flushed_exp<kShift>(exponential_of_product(difference, rate), difference * rate);
    } else {
      if (V::size > 1 && !has_rate) return exp_nonpositive<kShift>(difference);
      Wide<V> t = exact_product(max(difference, lowest), rate);
      V rounded = exp_nonpositive<kShift>(t.high);
      return fma(rounded, t.low, rounded);
    }
  }
};

template <class V>
struct ScaledSoftmax : Softmax<V> {
  static constexpr RowTraits traits = {
      .sums = 1, .needs_max = true, .aux_count = 1, .has_mask = true, .neutral_x = -V::infinity};
  struct Row {
    V inverse_sum;
    bool keeps_zeros;
  };
  Temperature<V> temperature;

  NL_INLINE explicit ScaledSoftmax(const Params& p) : Softmax<V>(p), temperature(p[1]) {}
  NL_INLINE V key(Element<V> e) const { return temperature.key(e); }
  NL_INLINE V reduce(Element<V> e, V max, V* terms) const {
    // A causal mask leaves out half of the vectors.
    const bool is_skipped = V::size > 1 && e.has_mask && all(e.is_left_out());
    return terms[0] = is_skipped ? V(0) : temperature.decay(key(e) - max);
  }
  NL_INLINE void rebase(V* sums, V drop) const { sums[0] = sums[0] * temperature.decay(-drop); }
  NL_INLINE Row finish(Totals<V> totals) const {
    V inverse_sum = Softmax<V>::finish(totals);
    return {inverse_sum, all(inverse_sum < V::infinity)};
  }
  NL_INLINE V result(Row row, Element<V> kept) const {
    V y = kept.x * row.inverse_sum;
    return row.keeps_zeros ? y : kept.masked(y, 0);
  }
};

template <class V>
struct ScaledLogSoftmax : LogSoftmax<V> {
  static constexpr RowTraits traits = {.sums = 2,
                                       .needs_max = true,
                                       .aux_count = 1,
                                       .has_mask = true,
                                       .is_rare = true,
                                       .neutral_x = -V::infinity};
  static constexpr int kShift = LogSum<V>::kShift;
  Temperature<V> temperature;

  NL_INLINE explicit ScaledLogSoftmax(const Params& p) : LogSoftmax<V>(p), temperature(p[1]) {}
  NL_INLINE V key(Element<V> e) const { return temperature.key(e); }
  NL_INLINE void reduce(Element<V> e, V max, V* terms) const {
    V difference = key(e) - max;
    LogSum<V>::set_terms(difference == 0, temperature.template decay<kShift>(difference), terms);
  }
  NL_INLINE void rebase(V* sums, V drop) const {
    LogSum<V>::rebase(sums, drop, temperature.template decay<kShift>(-drop));
  }
  NL_INLINE V result(typename LogSoftmax<V>::Row row, Element<V> e) const {
    V y = fma(key(e) - row.max, temperature.rate, -row.log_sum);
    return e.masked(y, -V::infinity);
  }
};

template <class V, bool kLog>
struct ScaledSoftmaxGradient : SoftmaxGradient<V, kLog> {
  using Plain = SoftmaxGradient<V, kLog>;
  static constexpr RowTraits traits = {.sums = 2,
                                       .has_other = true,
                                       .aux_count = 1,
                                       .has_mask = true,
                                       .is_rare = kLog,
                                       .neutral_x = 0};
  V scale;

  NL_INLINE explicit ScaledSoftmaxGradient(const Params& p) : Plain(p), scale(p[1]) {}
  NL_INLINE void reduce(Element<V> e, V max, V* terms) const {
    Plain::reduce(e, max, terms);
    terms[0] = e.masked(terms[0], 0);
    terms[1] = e.masked(terms[1], 0);
  }
  NL_INLINE V result(typename Plain::Row row, Element<V> e) const {
    return e.masked(scale * Plain::result(row, e), 0);
  }
};

template <class V>
using ScaledSoftmaxBackward = ScaledSoftmaxGradient<V, false>;
template <class V>
using ScaledLogSoftmaxBackward = ScaledSoftmaxGradient<V, true>;

}  // namespace nonlin::NL_ISA
