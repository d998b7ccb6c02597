// Rectifiers, clamps and shrinks: pieces of lines, or of one parabola.
#pragma once

#include "math/wide.h"
#include "ops/linear.h"

namespace nonlin::NL_ISA {

/// Where a clamp is flat. An end at infinity is no end: even an infinite x has not reached it.
template <class V>
struct Ends {
  V low, high;

  NL_INLINE Ends(V low_, V high_)
      : low(select(low_ == -V::infinity, V::nan, low_)),
        high(select(high_ == V::infinity, V::nan, high_)) {}
  NL_INLINE MaskOf<V> reached(V x) const { return (x <= low) | (x >= high); }
};

/// For a clamp of x at -p[0] or above and at p[0], whose flat parts can be told from y.
template <class V>
struct ClampedOutput {
  static constexpr bool needs_output_ends = true;
  V y_low, y_high;

  NL_INLINE explicit ClampedOutput(const Params& p) : y_low(p.y_low), y_high(p.y_high) {}
  NL_INLINE MaskOf<V> flat_from_y(V y) const { return (y <= y_low) | (y >= y_high); }
};

/// Max error of relu: exact.
template <class V>
struct Relu {
  static constexpr bool handles_nan = true;
  NL_INLINE V value(V x) const { return max(x, 0); }
  NL_INLINE V first(V) const { return 1; }
  NL_INLINE MaskOf<V> flat(V x) const { return x <= 0; }
  NL_INLINE V first_from_y(V) const { return 1; }
  NL_INLINE MaskOf<V> flat_from_y(V y) const { return y <= 0; }
};

/// Max error of brelu(0, 24): exact.
template <class V>
struct BoundedRelu {
  static constexpr bool handles_nan = true;
  V low, high;
  Ends<V> ends;

  NL_INLINE BoundedRelu(V low_, V high_) : low(low_), high(high_), ends(low_, high_) {}
  NL_INLINE explicit BoundedRelu(const Params& p) : BoundedRelu(p[0], p[1]) {}
  NL_INLINE V value(V x) const { return clamp(x, low, high); }
  NL_INLINE V first(V) const { return 1; }
  NL_INLINE MaskOf<V> flat(V x) const { return ends.reached(x); }
};

/// Max error of relu6(6): exact.
template <class V>
struct Relu6 : BoundedRelu<V>, ClampedOutput<V> {
  NL_INLINE explicit Relu6(const Params& p) : BoundedRelu<V>(0, p[0]), ClampedOutput<V>(p) {}
  NL_INLINE V first_from_y(V) const { return 1; }
  NL_INLINE MaskOf<V> flat_from_y(V y) const { return (y <= 0) | (y >= this->y_high); }
};

/// Max error of leaky_relu(0.01): 0.5 ULP at x = -1.0800769; f' exact, f'' exact.
template <class V>
struct LeakyRelu {
  static constexpr bool handles_nan = true;
  Slope<V> alpha;

  NL_INLINE explicit LeakyRelu(const Params& p) : alpha(p[0]) {}
  NL_INLINE V value(V x) const { return select(x < 0, alpha.times(x), x); }
  NL_INLINE V first(V x) const { return select(x < 0, alpha.factor, 1); }
  NL_INLINE MaskOf<V> flat(V x) const { return x < select(alpha.factor == 0, V(0), V::nan); }
};

/// Max error of thresholded_relu(1): exact.
template <class V>
struct ThresholdedRelu {
  static constexpr bool handles_nan = true;
  Ends<V> ends;

  NL_INLINE explicit ThresholdedRelu(const Params& p) : ends(p[0], V::infinity) {}
  NL_INLINE V value(V x) const { return select(flat(x), 0, x); }
  NL_INLINE V first(V) const { return 1; }
  NL_INLINE MaskOf<V> flat(V x) const { return x <= ends.low; }
};

/// Max error of hard_sigmoid(0.2, 0.5): 0.5 ULP at x = 1.9824214; f' exact, f'' exact.
template <class V>
struct HardSigmoid {
  static constexpr bool handles_nan = true, saturates = true;
  Slope<V> slope;
  V offset;
  Wide<V> offset_less_one;

  NL_INLINE explicit HardSigmoid(const Params& p)
      : slope(p[0]), offset(p[1]), offset_less_one(exact_sum(offset, V(-1))) {}
  NL_INLINE V value(V x) const { return clamp(slope.times_plus(x, offset), 0, 1); }
  NL_INLINE V first(V) const { return slope.factor; }
  /// Decided on the exact line: its rounded value reaches 1 too early.
  NL_INLINE MaskOf<V> flat(V x) const {
    return (slope.factor == 0) | (signed_line(x, offset) <= 0) |
           (signed_line(x, offset_less_one.high) >= -offset_less_one.low);
  }
  NL_INLINE V first_from_y(V) const { return slope.factor; }
  NL_INLINE MaskOf<V> flat_from_y(V y) const { return (slope.factor == 0) | (y <= 0) | (y >= 1); }

  /// slope x + constant. With no constant only the sign counts, and that must not underflow.
  NL_INLINE V signed_line(V x, V constant) const {
    return fma(select(constant == 0, flip_sign(V(1), slope.factor), slope.factor), x, constant);
  }
};

/// PyTorch's hard sigmoid. With a rounded sixth as its slope, HardSigmoid has no digit left near
/// -3.
template <class V>
struct SixthOfRelu6 {
  static constexpr bool handles_nan = true, saturates = true;
  NL_INLINE V value(V x) const { return clamp((x + 3) * (1.0 / 6), 0, 1); }
  NL_INLINE V first(V) const { return 1.0 / 6; }
  NL_INLINE MaskOf<V> flat(V x) const { return abs(x) >= 3; }
  NL_INLINE V first_from_y(V) const { return 1.0 / 6; }
  NL_INLINE MaskOf<V> flat_from_y(V y) const { return (y <= 0) | (y >= 1); }
};

/// Max error of hard_swish: 2.48 ULP at x = 0.0019451381; f' 1.33, f'' 0.33.
template <class V>
struct HardSwish {
  static constexpr bool handles_nan = true;
  NL_INLINE V value(V x) const {
    V above = max(x, -3);
    return above * min((above + 3) * (1.0 / 6), 1);
  }
  NL_INLINE V first(V x) const { return select(x < 3, (x + 1.5) * (1.0 / 3), 1); }
  NL_INLINE MaskOf<V> flat(V x) const { return x <= -3; }
  NL_INLINE V second(V) const { return 1.0 / 3; }
  NL_INLINE MaskOf<V> straight(V x) const { return abs(x) >= 3; }
};

/// Max error of hard_shrink(0.5): exact.
template <class V>
struct HardShrink {
  static constexpr bool handles_nan = true;
  V threshold;

  NL_INLINE explicit HardShrink(const Params& p) : threshold(p[0]) {}
  NL_INLINE V value(V x) const { return select(flat(x), 0, x); }
  NL_INLINE V first(V) const { return 1; }
  NL_INLINE MaskOf<V> flat(V x) const { return abs(x) <= threshold; }
};

/// Max error of softshrink(0.5): 0.5 ULP at x = 8.388609e+06; f' exact, f'' exact.
template <class V>
struct SoftShrink : HardShrink<V> {
  using HardShrink<V>::HardShrink;
  NL_INLINE V value(V x) const {
    return select(this->flat(x), 0, x - flip_sign(this->threshold, x));
  }
};

/// Max error of abs: exact.
template <class V>
struct Abs {
  static constexpr bool handles_nan = true;
  NL_INLINE V value(V x) const { return abs(x); }
  NL_INLINE V first(V x) const { return flip_sign(V(1), x); }
  NL_INLINE MaskOf<V> flat(V x) const { return x == 0; }
};

}  // namespace nonlin::NL_ISA
