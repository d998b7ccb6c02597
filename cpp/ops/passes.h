// How the struct of an activation becomes its passes.
//
// The struct is a template over the vector type V. It may have a constructor from Params, and:
//
//   V value(V x)              f(x)
//   V first(V x)              f'(x); leave it out if that is a constant, which needs no x
//   V second(V x)             f''(x); leave it out if f is piecewise linear
//   MaskOf<V> flat(V x)       where dx is 0 whatever dy is
//   MaskOf<V> straight(V x)   where the second-order gradient is 0 whatever multiplies it
//
// and the last four again as first_from_y and so on, where y is enough. A NaN in the input is
// passed through here, so a struct may return anything for one, but no mask may hold for it.
// A struct whose value() gives a NaN for a NaN, with bits that depend on nothing else, can save
// that step by declaring `handles_nan`, and likewise `first_handles_nan`. One that has a second()
// but takes only an instruction or two can declare `is_cheap`.
//
// A derivative may overflow where its product with dy does not. A struct with such a one has
// `Scaled<V> scaled_first(V x)` and `scaled_second`. Or it declares its `degree`, if f' is a
// multiple of x^(degree - 1).
//
// A CPU without exponent instructions spends a quarter of its time guarding the tails. So a struct
// may have `MaskOf<V> moderate(V x)`, for where value() and first() keep the promise of Moderate.
// If first() keeps it for more inputs, that is `moderate_for_first`.
//
// A struct whose y is enough, but has lost the derivative's tail, declares `saturates`. It then has
// the checked pass, for an x that may have been overwritten. That pass computes f(x) to compare it
// with y, unless the struct has `V slope_spread(V y)`: how far first_from_y() moves for each
// relative change of y, at most, and no less than the slope. It then compares the two slopes.
//
// A struct without members that has a second(), and whose derivative cannot overflow, gets its
// 16-bit results from the tables of cpu/kernels/tabulated.h.
//
// The "Max error" line above a struct is measured: the largest float32 error of f, with an x where
// it occurs, and then those of f' and f'' from x, in ULP as docs/accuracy.md counts them. It names
// an activation and parameters that choose the struct, and covers every float32 input on AVX2,
// also with AVX-512's tables, or 2^22 inputs where it says "sampled". `./dev sweep` rewrites them.
//
// A function of two or three arrays has `V combine(V a, V b)` or `(V a, V b, V c)` instead. One of
// two may have `Partials<V> partials(V a, V b, V dy)`, and a `moderate` of its first operand.
#pragma once

#include "ops/lookup.h"
#include "ops/overflow.h"

namespace nonlin::NL_ISA {

template <class V>
struct Partials {
  V first, second;
};

template <Pass kPass, class Op, class V>
inline constexpr bool kHasPass =
    kPass == Pass::forward         ? requires(Op op, V x) { op.value(x); }
    : kPass == Pass::binary        ? requires(Op op, V x) { op.combine(x, x); }
    : kPass == Pass::ternary       ? requires(Op op, V x) { op.combine(x, x, x); }
    : kPass == Pass::partials      ? requires(Op op, V x) { op.partials(x, x, x); }
    : kPass == Pass::first_checked ? requires { Op::saturates; }
    : is_from_y(kPass)             ? requires(Op op, V y) { op.first_from_y(y); }
                                   : requires(Op op, V x) { op.first(x); };

template <class Op>
inline constexpr bool kIsMonomial = requires { Op::degree; };

/// Lets the passes from y share the code of the passes from x.
template <class Op, class V>
struct FromY {
  const Op& op;

  NL_INLINE V first(V y) const { return op.first_from_y(y); }
  NL_INLINE V second(V y) const
    requires requires { op.second_from_y(y); }
  {
    return op.second_from_y(y);
  }
  NL_INLINE MaskOf<V> flat(V y) const
    requires requires { op.flat_from_y(y); }
  {
    return op.flat_from_y(y);
  }
  NL_INLINE MaskOf<V> straight(V y) const
    requires requires { op.straight_from_y(y); }
  {
    return op.straight_from_y(y);
  }
};

/// Of a multiple of x^d, f' is a multiple of y^(1 - 1 / d).
template <class Op, class V>
  requires kIsMonomial<Op>
struct MonomialFromY : FromY<Op, V> {
  static constexpr double degree = 2 - 1 / Op::degree;
};

template <class V, class Op>
NL_INLINE auto from_y(const Op& op) {
  if constexpr (kIsMonomial<Op>) {
    return MonomialFromY<Op, V>{{op}};
  } else {
    return FromY<Op, V>{op};
  }
}

template <class Op, class V>
NL_INLINE V forward_pass(const Op& op, V x) {
  if constexpr (requires { Op::handles_nan; }) {
    return op.value(x);
  } else {
    return pass_nan(x, op.value(x));
  }
}

/// `result` of op.first(x), with a NaN where x has one.
template <class Op, class V>
NL_INLINE V with_nan_of(const Op&, V x, V result) {
  return requires { Op::first_handles_nan; } ? result : pass_nan(x, result);
}

template <int kOrder, class Op, class V>
NL_INLINE Scaled<V> scaled_derivative(const Op& op, V x) {
  if constexpr (kIsMonomial<Op>) {
    return scaled_monomial(x, Op::degree - kOrder,
                           [&](V m) NL_LAMBDA { return kOrder == 1 ? op.first(m) : op.second(m); });
  } else {
    return kOrder == 1 ? op.scaled_first(x) : op.scaled_second(x);
  }
}

template <class Op, class V>
NL_INLINE V times_slope(const Op& op, V x, V slope, V dy) {
  V dx = dy * slope;
  if constexpr (kIsMonomial<Op> || requires { op.scaled_first(x); }) {
    const auto scaled = [&]() NL_LAMBDA { return scaled_derivative<1>(op, x); };
    dx = without_overflow<kIsMonomial<Op>>(dx, x, slope, scaled, dy);
  }
  if constexpr (requires { op.flat(x); }) dx = select(op.flat(x), 0, dx);
  return with_nan_of(op, x, dx);
}

template <class Op, class V>
NL_INLINE V first_pass(const Op& op, V x, V dy) {
  return times_slope(op, x, op.first(x), dy);
}

/// Where x would have given y, as far as y's precision and the first derivative can tell.
template <class Op, class V, class T>
NL_INLINE MaskOf<V> is_intact(const Op& op, V x, [[maybe_unused]] V slope, V y,
                              const Tolerance<T>& tolerance) {
  const auto is_near = [&](V a, V b, V spread) NL_LAMBDA {
    return abs(a - b) <= fma(spread, V(tolerance.relative), V(tolerance.absolute));
  };
  if constexpr (requires { op.slope_spread(y); }) {
    return is_near(with_nan_of(op, x, slope), op.first_from_y(y), op.slope_spread(y));
  } else {
    V largest = V(tolerance.largest), value = forward_pass(op, x);
    V stored = select(y > largest, largest, y);
    return is_near(select(value > largest, largest, value), stored, abs(stored));
  }
}

/// The operands are loaded as they are needed, which keeps them out of the registers until then.
template <class V, class Op, class Load, class T>
NL_INLINE V checked_pass(const Op& op, Load operand, const Tolerance<T>& tolerance) {
  V x = operand(2), slope = op.first(x), y = operand(0);
  auto intact = is_intact(op, x, slope, y, tolerance);
  V dy = operand(1), dx = times_slope(op, x, slope, dy);
  if (__builtin_expect(all(intact), true)) return dx;
  // A moderate x makes no promise for y, which may be NaN.
  return select(intact, dx, select(y == y, first_pass(from_y<V>(op), y, dy), y));
}

template <class Op, class V>
NL_INLINE V second_pass(const Op& op, V x, V dy, V ddx) {
  V d2 = 0;
  if constexpr (requires { op.second(x); }) {
    V curvature = op.second(x);
    d2 = triple_product(ddx, dy, curvature);
    if constexpr (kIsMonomial<Op> || requires { op.scaled_second(x); }) {
      const auto scaled = [&]() NL_LAMBDA { return scaled_derivative<2>(op, x); };
      d2 = without_overflow<kIsMonomial<Op>>(d2, x, curvature, scaled, ddx, dy);
    }
  }
  if constexpr (requires { op.straight(x); }) d2 = select(op.straight(x), 0, d2);
  return pass_nan(x, d2);
}

/// With 0 of the same sign in the place of what is smaller than `least`.
template <class V>
NL_INLINE V flushed(V values, V least) {
  return select(abs(values) < least, bits_and(values, -0.0), values);
}

/// Whether the pass can skip its guards for some inputs.
template <Pass kPass, class Op, class V>
inline constexpr bool kMayBeModerate =
    (!is_from_y(kPass) || kPass == Pass::first_checked) && requires(Op op, V x) { op.moderate(x); };

template <Pass kPass, class Op, class V>
NL_INLINE MaskOf<V> is_moderate(const Op& op, V x) {
  if constexpr (kPass == Pass::first && requires { op.moderate_for_first(x); }) {
    return op.moderate_for_first(x);
  } else {
    return op.moderate(x);
  }
}

/// The operand of which `moderate` is asked: x, or a gate.
template <Pass kPass>
inline constexpr int kOperandOfX = kPass == Pass::first_checked ? 2 : 0;

/// `operand(i)` loads operand i of the pass. The checked one needs the tolerance of y's type.
template <Pass kPass, class V, class Op, class Load>
NL_INLINE auto evaluate(const Op& op, Load operand,
                        const Tolerance<typename V::Scalar>& tolerance = {}) {
  if constexpr (kPass == Pass::forward) {
    return forward_pass(op, operand(0));
  } else if constexpr (kPass == Pass::binary) {
    return op.combine(operand(0), operand(1));
  } else if constexpr (kPass == Pass::ternary) {
    return op.combine(operand(0), operand(1), operand(2));
  } else if constexpr (kPass == Pass::partials) {
    return op.partials(operand(0), operand(1), operand(2));
  } else if constexpr (kPass == Pass::first) {
    return first_pass(op, operand(0), operand(1));
  } else if constexpr (kPass == Pass::second) {
    return second_pass(op, operand(0), operand(1), operand(2));
  } else if constexpr (kPass == Pass::first_checked) {
    return checked_pass<V>(op, operand, tolerance);
  } else if constexpr (kPass == Pass::first_from_y) {
    return first_pass(from_y<V>(op), operand(0), operand(1));
  } else {
    return second_pass(from_y<V>(op), operand(0), operand(1), operand(2));
  }
}

}  // namespace nonlin::NL_ISA
