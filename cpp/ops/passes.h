// How the struct of an activation becomes its five passes.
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
// A CPU without exponent instructions spends a quarter of its time guarding the tails. So a struct
// may have `MaskOf<V> moderate(V x)`, for where value() and first() keep the promise of Moderate.
//
// The "Max error" line above a struct is measured: the largest float32 error of f, with an x where
// it occurs, and then those of f' and f'' from x, in ULP as docs/accuracy.md counts them. It names
// an activation and parameters that choose the struct, and covers every float32 input on AVX-512
// and AVX2, or 2^22 inputs where it says "sampled". `./dev sweep` rewrites the figures.
//
// The structs of arithmetic.h have only the binary pass, `V combine(V a, V b)`.
#pragma once

#include "ops/lookup.h"

namespace nonlin::NL_ISA {

template <Pass kPass, class Op, class V>
inline constexpr bool kHasPass =
    kPass == Pass::forward  ? requires(Op op, V x) { op.value(x); }
    : kPass == Pass::binary ? requires(Op op, V x) { op.combine(x, x); }
    : is_from_y(kPass)      ? requires(Op op, V y) { op.first_from_y(y); }
                            : requires(Op op, V x) { op.first(x); };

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

template <class Op, class V>
NL_INLINE V forward_pass(const Op& op, V x) {
  if constexpr (requires { Op::handles_nan; }) {
    return op.value(x);
  } else {
    return pass_nan(x, op.value(x));
  }
}

template <class Op, class V>
NL_INLINE V first_pass(const Op& op, V x, V dy) {
  V dx = dy * op.first(x);
  if constexpr (requires { op.flat(x); }) dx = select(op.flat(x), 0, dx);
  if constexpr (requires { Op::first_handles_nan; }) return dx;
  return pass_nan(x, dx);
}

template <class Op, class V>
NL_INLINE V second_pass(const Op& op, V x, V dy, V ddx) {
  V d2 = 0;
  if constexpr (requires { op.second(x); }) d2 = ddx * dy * op.second(x);
  if constexpr (requires { op.straight(x); }) d2 = select(op.straight(x), 0, d2);
  return pass_nan(x, d2);
}

/// `operand(i)` loads operand i of the pass.
template <Pass kPass, class V, class Op, class Load>
NL_INLINE V evaluate(const Op& op, Load operand) {
  if constexpr (kPass == Pass::forward) {
    return forward_pass(op, operand(0));
  } else if constexpr (kPass == Pass::binary) {
    return op.combine(operand(0), operand(1));
  } else if constexpr (kPass == Pass::first) {
    return first_pass(op, operand(0), operand(1));
  } else if constexpr (kPass == Pass::second) {
    return second_pass(op, operand(0), operand(1), operand(2));
  } else if constexpr (kPass == Pass::first_from_y) {
    return first_pass(FromY<Op, V>{op}, operand(0), operand(1));
  } else {
    return second_pass(FromY<Op, V>{op}, operand(0), operand(1), operand(2));
  }
}

}  // namespace nonlin::NL_ISA
