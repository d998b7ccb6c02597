// The binary loss a softplus(x) + b softplus(-x), with a = weight (1 - target) and
// b = weight pos_weight target. The whole array is one row, whose value is the reduced loss.
#pragma once

#include "ops/rows/cross_entropy.h"
#include "ops/rows/sum.h"

namespace nonlin::NL_ISA {

/// `other` is the target, and the auxiliary inputs are weight, pos_weight and dloss. The result is
/// the gradient if that is wanted, and otherwise each element's loss.
template <class V>
struct SigmoidCrossEntropy : MeanOfSums<V> {
  static constexpr RowTraits traits = {.sums = 2,
                                       .has_other = true,
                                       .aux_count = 3,
                                       .is_local = true,
                                       .is_rare = true,
                                       .has_shrunk_sum = true};
  bool wants_loss, wants_gradient;
  V share;

  NL_INLINE explicit SigmoidCrossEntropy(const Params& p)
      : MeanOfSums<V>{p[2], p.may_overflow},
        wants_loss(p[0]),
        wants_gradient(p[1]),
        share(1 / p[2]) {}

  NL_INLINE V reduce(Element<V> e, V, V* terms) const {
    V a = e.aux[0] * (1 - e.other), b = e.aux[0] * e.aux[1] * e.other;
    V tail = tail_of(e.x);
    auto is_negative = e.x < 0;
    // The coefficient of the side on which the logit is wrong, and that of the other.
    V wrong = select(is_negative, b, a), right = select(is_negative, a, b);
    terms[0] = terms[1] = 0;
    if (wants_loss) {
      V excess = fma(-tail, log1p_shortfall(tail), tail);
      terms[0] = fma(a + b, excess, product_unless_zero(wrong, abs(e.x)));
      if (this->may_overflow) {
        constexpr double kShrink = MeanOfSums<V>::kShrink;
        terms[1] = fma(a + b, excess * kShrink, product_unless_zero(wrong, abs(e.x) * kShrink));
      }
    }
    if (!wants_gradient) return terms[0];
    V slope = divided_near_one(fma(-right, tail, wrong), 1 + tail);
    return select(is_negative, -slope, slope) * (e.aux[2] * share);
  }
  NL_INLINE V result(typename MeanOfSums<V>::Row, Element<V> kept) const { return kept.x; }

  /// e^-|x|. The loss of 16-bit logits may be a float, so the exponent's rounding is made up for.
  static NL_INLINE V tail_of(V x) {
    if constexpr (V::has_half_result) {
      V t = max(-abs(x), -kExpLimit<V>), exponent = t * std::numbers::log2e,
        rounded = exponent.native_exp2();
      return fma(rounded, fma(exponent, -std::numbers::ln2, t), rounded);
    } else {
      return exp(minus_abs(x), 0);
    }
  }
};

}  // namespace nonlin::NL_ISA
