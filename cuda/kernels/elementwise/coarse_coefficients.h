// Written by tools/fit_coarse.py. Do not edit.
#pragma once

#include "math/horner.h"

namespace nonlin::cuda::coarse {

/// Past this |x|, gelu's tail and its derivative are 0.
inline constexpr double kGeluLimit = 14;
/// It keeps their exponential normal for as long as they are.
inline constexpr double kGeluLift = 16;
/// The derivative is 0 at minus this.
inline constexpr double kGeluSlopeZero = 0x1.80ead2p-1;

/// log2(kGeluLift Q(a)), where Q is the normal distribution's tail.
/// The fit costs a relative error of at most 3.4e-05.
template <class V>
NL_INLINE V gelu_gate_exponent(V x) {
  return scalar::horner(x, 0x1.7ffe68p+1, -0x1.269632p+0, -0x1.d658c6p-2, -0x1.b67aap-5,
                        0x1.1642a6p-7, -0x1.01315cp-10, 0x1.489adap-14, -0x1.1016ecp-18,
                        0x1.0515eep-23, -0x1.b717b4p-30);
}

/// log2(kGeluLift gelu'(-a) / (kGeluSlopeZero - a)).
/// The fit costs a relative error of at most 4.9e-05.
template <class V>
NL_INLINE V gelu_slope_exponent(V x) {
  return scalar::horner(x, 0x1.b4acdcp+1, -0x1.86fed4p-2, -0x1.214566p-1, -0x1.969feep-5,
                        0x1.80790ap-7, -0x1.0508b4p-9, 0x1.edfc5ap-13, -0x1.3afe26p-16,
                        0x1.00bbc8p-20, -0x1.e17f16p-26, 0x1.8a5f84p-32);
}

/// acos(a) / sqrt(1 - a) for 0 <= a <= 1. It also gives asin(a), from a = 1/8 on.
/// The fit costs a relative error of at most 2.2e-05.
template <class V>
NL_INLINE V acos_over_root(V x) {
  return scalar::horner(x, 0x1.921f88p+0, -0x1.b70c3cp-3, 0x1.60fc12p-4, -0x1.3a84f4p-5,
                        0x1.48d854p-7);
}

/// atan(t) / t in z = t^2, for |t| <= 1.
/// The fit costs a relative error of at most 3e-05.
template <class V>
NL_INLINE V atan_over_tangent(V x) {
  return scalar::horner(x, 0x1.fffc12p-1, -0x1.53a92p-2, 0x1.7b4f7cp-3, -0x1.787e7p-4,
                        0x1.86e6d4p-6);
}

}  // namespace nonlin::cuda::coarse
