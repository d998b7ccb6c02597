// A GPU's estimates of float functions, one instruction each. On the host, which only simulates
// them, a result that is not exact is off by the largest error that PTX documents, up or down.
#pragma once

#include <math.h>

#include <cstdint>

#include "core/attributes.h"

namespace nonlin::estimate {

#ifdef __CUDA_ARCH__
#define NL_ESTIMATE(instruction, simulation)      \
  float y;                                        \
  asm(instruction " %0, %1;" : "=f"(y) : "f"(x)); \
  return y
#else
#define NL_ESTIMATE(instruction, simulation) return simulation

inline float off_by(double relative, double exact, double least = 0) {
  const float rounded = float(exact);
  if (rounded == exact || !isfinite(rounded)) return rounded;
  // The result is then rounded, which takes part of the allowance.
  const double error = relative * fmax(fabs(exact), least) - 0x1p-24 * fabs(exact);
  return float(exact + (__builtin_bit_cast(uint32_t, rounded) & 1 ? error : -error));
}

inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
#endif

/// These take and give 0 for a subnormal number. Near 1, the error of a logarithm is absolute.
NL_INLINE float exp2(float x) {
  NL_ESTIMATE("ex2.approx.ftz.f32", flushed(off_by(0x1p-22, ::exp2(double(x)))));
}
NL_INLINE float inverse(float x) {
  NL_ESTIMATE("rcp.approx.ftz.f32", flushed(off_by(0x1p-23, 1.0 / flushed(x))));
}
NL_INLINE float log2(float x) {
  NL_ESTIMATE("lg2.approx.ftz.f32", off_by(0x1p-22, ::log2(double(flushed(x))), 1));
}
NL_INLINE float sqrt(float x) {
  NL_ESTIMATE("sqrt.approx.ftz.f32", off_by(0x1p-23, ::sqrt(double(flushed(x)))));
}
NL_INLINE float inverse_sqrt(float x) {
  NL_ESTIMATE("rsqrt.approx.ftz.f32", off_by(0x1.13p-23, 1 / ::sqrt(double(flushed(x)))));
}

/// The same over the whole range, for three more instructions.
namespace unflushed {

NL_INLINE float inverse(float x) { NL_ESTIMATE("rcp.approx.f32", off_by(0x1p-23, 1.0 / x)); }
NL_INLINE float log2(float x) {
  NL_ESTIMATE("lg2.approx.f32", off_by(0x1p-22, ::log2(double(x)), 1));
}
NL_INLINE float sqrt(float x) {
  NL_ESTIMATE("sqrt.approx.f32", off_by(0x1p-23, ::sqrt(double(x))));
}
NL_INLINE float inverse_sqrt(float x) {
  NL_ESTIMATE("rsqrt.approx.f32", off_by(0x1.13p-23, 1 / ::sqrt(double(x))));
}

}  // namespace unflushed

#undef NL_ESTIMATE

}  // namespace nonlin::estimate
