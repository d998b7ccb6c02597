// One lane to a register, for a CUDA thread. This is also the model for the other sets.
#pragma once

#include <math.h>

#include <cstdint>
#include <type_traits>

#include "core/attributes.h"
#include "simd/estimates.h"

#define NL_ISA scalar

namespace nonlin::NL_ISA {

/// How many registers a kernel works on at a time, to hide their latency.
inline constexpr int kInterleave = 1;
/// Whether fma() is one instruction. It rounds once either way.
inline constexpr bool kFastFma = true;

template <class T>
struct Native {
  /// Has + - * /.
  using Reg = T;
  /// The same lanes as unsigned integers.
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  /// Has & and |.
  using Mask = bool;

  static NL_INLINE Reg broadcast(T x) { return x; }
  static NL_INLINE Reg fma(Reg a, Reg b, Reg c) { return ::fma(a, b, c); }
  static NL_INLINE Reg sqrt(Reg x) { return ::sqrt(x); }
  static NL_INLINE Reg exp2(Reg x) { return estimate::exp2(x); }
  static NL_INLINE Reg inverse(Reg x) { return estimate::inverse(x); }
  /// A GPU's instructions take an operand's magnitude at no cost.
  static NL_INLINE Reg abs(Reg x) { return ::fabs(x); }
  static NL_INLINE Reg floor(Reg x) { return ::floor(x); }
  static NL_INLINE Reg ceil(Reg x) { return ::ceil(x); }
  static NL_INLINE Reg nearest_even(Reg x) { return ::rint(x); }
  /// A NaN in x stays.
  static NL_INLINE Reg min(Reg x, Reg bound) { return bound < x ? bound : x; }
  static NL_INLINE Reg max(Reg x, Reg bound) { return bound > x ? bound : x; }

  static NL_INLINE Mask less(Reg a, Reg b) { return a < b; }
  static NL_INLINE Mask less_equal(Reg a, Reg b) { return a <= b; }
  static NL_INLINE Mask equal(Reg a, Reg b) { return a == b; }
  static NL_INLINE Mask is_nan(Reg x) { return x != x; }
  static NL_INLINE bool any(Mask m) { return m; }
  static NL_INLINE Reg select(Mask m, Reg yes, Reg no) { return m ? yes : no; }
};

}  // namespace nonlin::NL_ISA
