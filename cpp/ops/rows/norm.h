// RMS norm and layer norm. The parameters are eps, the rows' length, and whether to take the mean
// away. Side 0 is the weight, and side 1 the bias.
//
// One sweep gives the sums of d and d^2, for d = x in the row's frame. If the squares have left the
// type's range, or the mean is so large that the variance would cancel, the frame is moved and the
// sums are taken again. Its scale is a power of two, so that d is exact where it matters.
#pragma once

#include "math/roots.h"
#include "ops/rows/protocol.h"

namespace nonlin::NL_ISA {

template <class V>
struct Standardized {
  Frame<V> frame;
  /// The first is in that frame. The second is what the frame has left of the mean, in deviations.
  V inverse_deviation, offset;

  NL_INLINE V of(V x) const { return fma(frame.of(x), inverse_deviation, -offset); }
};

/// Sum 0 is that of the squares. Only a layer norm has sum kDeviations, that of d.
template <class V, int kDeviations>
struct Moments {
  /// With the first scale no sum overflows, and steps of the second lift any square to kLeast.
  static constexpr double kShrink = V::is_single ? 0x1p-82 : 0x1p-540,
                          kGrow = V::is_single ? 0x1p50 : 0x1p300, kLeast = 1 / (kGrow * kGrow);
  /// Around a larger shift, squares that are not 0 are not that small.
  static constexpr double kSmallShift = V::is_single ? 0x1p-10 : 0x1p-200;
  V eps, share;
  bool is_centred;

  NL_INLINE explicit Moments(const Params& p) : eps(p[0]), share(1 / p[1]), is_centred(p[2]) {}

  NL_INLINE V mean(const Totals<V>& totals) const {
    return is_centred ? totals.sums[kDeviations] * share : V(0);
  }
  NL_INLINE V padded(V variance, Frame<V> frame) const {
    return fma(eps * frame.scale, frame.scale, variance);
  }

  NL_INLINE MaskOf<V> reframe(const Totals<V>& totals, Frame<V>& next) const {
    Frame<V> frame = totals.frame;
    V m = mean(totals), mean_square = totals.sums[0] * share, size = padded(mean_square, frame);
    auto overflows = ((size == V::infinity) | is_nan(size)) & (frame.scale == 1);
    auto underflows =
        (size < kLeast) & (abs(frame.shift) < kSmallShift) & (frame.scale < kGrow * kGrow);
    V centre = frame.shift + m;
    auto cancels = (m * m >= 0.6 * mean_square) & (abs(centre - frame.shift) > 0);
    V factor = select(overflows, kShrink, select(underflows, kGrow, V(1)));
    next = {frame.scale * factor, select(overflows | underflows, frame.shift * factor,
                                         select(cancels, centre, frame.shift))};
    return overflows | underflows | cancels;
  }

  NL_INLINE Standardized<V> standardized(const Totals<V>& totals) const {
    Frame<V> frame = totals.frame;
    V m = mean(totals), variance = max(fma(-m, m, totals.sums[0] * share), 0);
    V inverse = inverse_sqrt(padded(variance, frame));
    auto is_shrunk = frame.scale < 1;
    if (__builtin_expect(!any(is_shrunk), true)) return {frame, inverse, m * inverse};
    // So small a scale would lose the row's small entries, and beside no variance it has lost eps.
    auto is_constant = is_shrunk & (variance == 0);
    V back = select(is_shrunk, select(is_constant, 1, V(0x1p-8)) / frame.scale, 1);
    return {{frame.scale * back, frame.shift * back},
            select(is_constant, inverse_sqrt(eps), inverse / back),
            select(is_constant, 0, m * inverse)};
  }
};

template <class V>
struct Norm : Moments<V, 1> {
  static constexpr RowTraits traits = {.sums = 2, .sides = 2, .addend = 1};
  using Moments<V, 1>::Moments;

  NL_INLINE int sums_in_use() const { return 1 + this->is_centred; }
  NL_INLINE void reduce(Element<V> e, Frame<V> frame, V* terms) const {
    V d = terms[1] = frame.of(e.x);
    terms[0] = d * d;
  }
  NL_INLINE Standardized<V> finish(const Totals<V>& totals) const {
    return this->standardized(totals);
  }
  NL_INLINE V result(Standardized<V> row, Element<V> e) const {
    return fma(row.of(e.x), e.sides[0], e.sides[1]);
  }
};

/// With z the standardized x and g = dy weight, dx = (g - mean(g) - z mean(g z)) / deviation. An
/// RMS norm has no mean(g). The place sums are the gradients of the weight and the bias.
template <class V>
struct NormBackward : Moments<V, 2> {
  static constexpr int kProducts = 1, kGradients = 3;
  static constexpr RowTraits traits = {.sums = 4, .has_other = true, .sides = 1};
  struct Row {
    Standardized<V> z;
    V mean_gradient, alignment;
  };
  using Moments<V, 2>::Moments;

  NL_INLINE int sums_in_use() const { return this->is_centred ? 4 : 2; }
  NL_INLINE void reduce(Element<V> e, Frame<V> frame, V* terms) const {
    V d = terms[2] = frame.of(e.x), g = terms[kGradients] = e.other * e.sides[0];
    terms[0] = d * d;
    terms[kProducts] = g * d;
  }
  NL_INLINE Row finish(const Totals<V>& totals) const {
    Standardized<V> z = this->standardized(totals);
    V mean_gradient = this->is_centred ? totals.sums[kGradients] * this->share : V(0);
    V covariance = fma(-this->mean(totals), mean_gradient, totals.sums[kProducts] * this->share);
    V inverse = z.inverse_deviation;
    if (__builtin_expect(any(totals.frame.scale < 1), false)) {
      inverse = min(inverse * (z.frame.scale / totals.frame.scale), V::largest);
    }
    return {z, mean_gradient, covariance * inverse};
  }
  NL_INLINE V result(Row row, Element<V> e) const {
    V rest = fma(-row.z.of(e.x), row.alignment, e.other * e.sides[0] - row.mean_gradient);
    return rest * row.z.inverse_deviation * row.z.frame.scale;
  }
  NL_INLINE void place_terms(Row row, Element<V> e, V* terms) const {
    terms[0] = e.other * row.z.of(e.x);
    terms[1] = e.other;
  }
};

}  // namespace nonlin::NL_ISA
