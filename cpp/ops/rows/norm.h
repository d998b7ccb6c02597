// RMS norm and layer norm. The parameters are eps, the rows' length, and whether to take the mean
// away. Aux 0 is the weight, and aux 1 the bias.
//
// One sweep gives the sums of d and d^2, for d = x in the row's scaling. If the squares have left
// the type's range, or the mean is so large that the variance would cancel, the scaling is moved
// and the sums are taken again. Its scale is a power of two, so that d is exact where it matters.
#pragma once

#include "math/roots.h"
#include "ops/rows/protocol.h"

namespace nonlin::NL_ISA {

template <class V>
struct Standardized {
  /// Those of a Scaling.
  V scale, shift;
  /// The first is in that scaling. The second is what the scaling has left of the mean, in
  /// deviations.
  V inverse_deviation, offset;

  NL_INLINE V of(V x) const { return fma(fma(x, scale, -shift), inverse_deviation, -offset); }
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
  NL_INLINE V padded(V variance, Scaling<V> scaling) const {
    return fma(eps * scaling.scale, scaling.scale, variance);
  }

  NL_INLINE MaskOf<V> rescale(const Totals<V>& totals, Scaling<V>& next) const {
    Scaling<V> scaling = totals.scaling;
    V m = mean(totals), mean_square = totals.sums[0] * share, size = padded(mean_square, scaling);
    auto overflows = ((size == V::infinity) | is_nan(size)) & (scaling.scale == 1);
    auto underflows =
        (size < kLeast) & (abs(scaling.shift) < kSmallShift) & (scaling.scale < kGrow * kGrow);
    V centre = scaling.shift + m;
    // Cancelling magnifies the sums' errors. At 0.6 of the mean square they would pass 8 ULP.
    auto cancels = (m * m >= 0.33 * mean_square) & (abs(centre - scaling.shift) > 0);
    V factor = select(overflows, kShrink, select(underflows, kGrow, V(1)));
    next = {scaling.scale * factor,
            select(overflows | underflows, scaling.shift * factor,
                   select(cancels, centre, scaling.shift)),
            scaling.gain};
    return overflows | underflows | cancels;
  }

  NL_INLINE Standardized<V> standardized(const Totals<V>& totals) const {
    Scaling<V> scaling = totals.scaling;
    V m = mean(totals), variance = max(fma(-m, m, totals.sums[0] * share), 0);
    V inverse = inverse_sqrt(padded(variance, scaling));
    auto is_shrunk = scaling.scale < 1;
    if (__builtin_expect(!any(is_shrunk), true))
      return {scaling.scale, scaling.shift, inverse, m * inverse};
    // So small a scale would lose the row's small entries, and beside no variance it has lost eps.
    auto is_constant = is_shrunk & (variance == 0);
    V back = select(is_shrunk, select(is_constant, 1, V(0x1p-8)) / scaling.scale, 1);
    return {scaling.scale * back, scaling.shift * back,
            select(is_constant, inverse_sqrt(eps), inverse / back),
            select(is_constant, 0, m * inverse)};
  }
};

template <class V>
struct Norm : Moments<V, 1> {
  static constexpr RowTraits traits = {.sums = 2, .aux_count = 2, .addend = 1, .moment_sums = 0b11};
  using Moments<V, 1>::Moments;

  NL_INLINE int sums_in_use() const { return 1 + this->is_centred; }
  NL_INLINE void reduce(Element<V> e, Scaling<V> scaling, V* terms) const {
    V d = terms[1] = scaling.of(e.x);
    terms[0] = d * d;
  }
  NL_INLINE Standardized<V> finish(const Totals<V>& totals) const {
    return this->standardized(totals);
  }
  NL_INLINE V result(Standardized<V> row, Element<V> e) const {
    return fma(row.of(e.x), e.aux[0], e.aux[1]);
  }
};

/// With z the standardized x and g = dy weight, dx = (g - mean(g) - z mean(g z)) / deviation. An
/// RMS norm has no mean(g). The batch sums are the gradients of the weight and the bias.
///
/// The sums take g times the scaling's gain. The first gain is so large that an underflow costs dx
/// less than the smallest number, unless the deviation is tiny.
template <class V>
struct NormBackward : Moments<V, 2> {
  static constexpr int kProducts = 1, kGradients = 3;
  static constexpr RowTraits traits = {
      .sums = 4, .has_other = true, .aux_count = 1, .moment_sums = 0b101};
  struct Row {
    Standardized<V> z;
    /// The last takes the gain away again, and divides by the deviation.
    V gain, mean_gradient, alignment, factor;
  };
  using Moments<V, 2>::Moments;

  NL_INLINE int sums_in_use() const { return this->is_centred ? 4 : 2; }
  NL_INLINE void reduce(Element<V> e, Scaling<V> scaling, V* terms) const {
    V d = terms[2] = scaling.of(e.x), g = terms[kGradients] = e.other * scaling.gain * e.aux[0];
    terms[0] = d * d;
    terms[kProducts] = g * d;
  }
  NL_INLINE MaskOf<V> rescale(const Totals<V>& totals, Scaling<V>& next) const {
    constexpr double kFirst = kFirstGain<typename V::Scalar>;
    // The gain jumps up at most once, and its steps down from there miss the first one.
    constexpr double kHighestGain = V::is_single ? 0x1p121 : 0x1p1001,
                     kStep = V::is_single ? 0x1p-48 : 0x1p-350,
                     kLowGain = V::is_single ? 0x1p-100 : 0x1p-720;
    constexpr double kFaint = V::smallest_normal * kFirst, kLarge = V::largest * kStep;
    auto moves = Moments<V, 2>::rescale(totals, next);
    Scaling<V> scaling = totals.scaling;
    V size = this->padded(totals.sums[0] * this->share, scaling);
    V products = abs(totals.sums[kProducts] * this->share);
    V gradients = this->is_centred ? abs(totals.sums[kGradients] * this->share) : V(0);
    auto is_first = scaling.gain == kFirst;
    auto grows = is_first & (products < kFaint) & (size * kFirst < scaling.scale * scaling.scale);
    // A deviation that has overflowed would make the last factor subnormal.
    auto shrinks = (products > kLarge * min(size, 1)) | (gradients > kLarge) |
                   is_nan(products + gradients) | (is_first & (scaling.scale < 1));
    if (__builtin_expect(!any(grows | shrinks), true)) return moves;

    // This waits until the squares are in range, and then brings their mean near 1.
    V gain = select(shrinks, select(is_first, 1, scaling.gain * kStep), kHighestGain);
    auto changes = (grows | shrinks) & (next.scale == scaling.scale) & (scaling.gain > kLowGain) &
                   (size < V::infinity);
    V to_one = select(totals.sums[0] > 0, bits_and(1 / sqrt(size), V::infinity), 1);
    V scale = clamp(scaling.scale * to_one, V::smallest_normal, 1 / V::smallest_normal);
    next = {select(changes, scale, next.scale),
            select(changes, scaling.shift * (scale / scaling.scale), next.shift),
            select(changes, gain, scaling.gain)};
    return moves | changes;
  }
  NL_INLINE Row finish(const Totals<V>& totals) const {
    Standardized<V> z = this->standardized(totals);
    V mean_gradient = this->is_centred ? totals.sums[kGradients] * this->share : V(0);
    V covariance = fma(-this->mean(totals), mean_gradient, totals.sums[kProducts] * this->share);
    V inverse = z.inverse_deviation;
    if (__builtin_expect(any(totals.scaling.scale < 1), false)) {
      inverse = min(inverse * (z.scale / totals.scaling.scale), V::largest);
    }
    V gain = totals.scaling.gain;
    return {z, gain, mean_gradient, covariance * inverse, z.inverse_deviation / gain * z.scale};
  }
  NL_INLINE V result(Row row, Element<V> e) const {
    V g = e.other * row.gain * e.aux[0];
    return fma(-row.z.of(e.x), row.alignment, g - row.mean_gradient) * row.factor;
  }
  NL_INLINE void batch_terms(Row row, Element<V> e, V* terms) const {
    terms[0] = e.other * row.z.of(e.x);
    terms[1] = e.other;
  }
};

}  // namespace nonlin::NL_ISA
