// What a backend needs to know to run an activation or one of its derivatives.
#pragma once

#include <limits>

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
  first_checked,  // from y, dy and x: dy f'(x) where x still gives y, and elsewhere dy g(y)
};

inline constexpr int kPassCount = 9;
inline constexpr int kMaxOperands = 3;
inline constexpr int kMaxParams = 3;

NL_INLINE constexpr bool is_second(Pass pass) {
  return pass == Pass::second || pass == Pass::second_from_y;
}
NL_INLINE constexpr bool is_from_y(Pass pass) {
  return pass == Pass::first_from_y || pass == Pass::second_from_y || pass == Pass::first_checked;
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
  /// For the passes from y.
  DType y_type = DType::float32;
  /// For a row op that `has_shrunk_sum`: whether to take that sum. The backend sets it.
  bool may_overflow = false;

  NL_INLINE double operator[](int index) const { return values[index]; }
};

/// How far a result that was stored in some type may lie from the function's value.
template <class T>
struct Tolerance {
  T relative, absolute;
  /// A value above this may have become infinite.
  T largest;

  /// A 16-bit result has little error but its rounding, and a wider one a few ULP.
  static NL_INLINE Tolerance of(DType stored) {
    if (stored == DType::float16) return {0x1p-10, 0x1p-24, 65504};
    if (stored == DType::bfloat16) return {0x1p-7, 0x1p-126, 0x1.fep127};
    if (stored == DType::float32) return {0x1p-20, 0x1p-126, 0x1.fffffep127};
    constexpr T kLeast = std::numeric_limits<T>::min(), kLargest = std::numeric_limits<T>::max();
    return {0x1p-49, kLeast, kLargest};
  }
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
