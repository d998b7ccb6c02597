// What a backend needs to know to run an activation or one of its derivatives.
#pragma once

#include "core/array_view.h"
#include "core/attributes.h"

namespace nonlin {

/// The operands are the saved array, x or y, and then the gradients that multiply the result.
enum class Pass {
  forward,        // f(x)
  first,          // dy f'(x)
  second,         // ddx dy f''(x)
  first_from_y,   // dy g(y), where g(f(x)) = f'(x)
  second_from_y,  // ddx dy g'(y)
  binary,         // f(a, b)
  ternary,        // f(a, b, c)
  partials,       // dy df/da and dy df/db, from a, b and dy
};

inline constexpr int kPassCount = 8;
inline constexpr int kMaxOperands = 3;
inline constexpr int kMaxParams = 3;

NL_INLINE constexpr bool is_second(Pass pass) {
  return pass == Pass::second || pass == Pass::second_from_y;
}
NL_INLINE constexpr bool is_from_y(Pass pass) {
  return pass == Pass::first_from_y || pass == Pass::second_from_y;
}
NL_INLINE constexpr int operand_count(Pass pass) {
  return pass == Pass::forward ? 1 : is_second(pass) || pass >= Pass::ternary ? 3 : 2;
}

struct Params {
  /// In the order of the Python declaration, and already checked.
  double values[kMaxParams];
  /// For a clamp's passes from y: the forward's results at its ends, in the type of y.
  double y_low, y_high;
  /// A result of smaller magnitude becomes 0.
  double flush_below = 0;
  /// For a row op that `has_shrunk_sum`: whether to take that sum. The backend sets it.
  bool may_overflow = false;

  NL_INLINE double operator[](int index) const { return values[index]; }
};

/// A struct of ops/list.h with its parameters.
struct ElementwiseOp {
  int index;
  Params params;
};

/// One pass of one op.
struct Kernel {
  ElementwiseOp op;
  Pass pass;
  /// Whether a chain rounds this result to a 16-bit output's type before it carries it on.
  bool rounds = true;
};

/// The kernel, with 0 for each result that would be subnormal in this type. float16 keeps its own,
/// which are normal numbers to the arithmetic.
inline Kernel flushing(Kernel kernel, DType dtype) {
  kernel.op.params.flush_below = dtype == DType::float64    ? 0x1p-1022
                                 : dtype == DType::float32  ? 0x1p-126
                                 : dtype == DType::bfloat16 ? 0x1p-126 - 0x1p-134
                                                            : 0;
  return kernel;
}

}  // namespace nonlin
