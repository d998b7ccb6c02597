// A double whose exponent has no bound, for rare cases that are worked out one number at a time.
#pragma once

#include <math.h>

#include "core/attributes.h"

namespace nonlin {

/// Each operation rounds as a double's does. Infinities and NaN are kept in the mantissa.
struct Unbounded {
  double mantissa;
  int exponent;

  /// The mantissa is normalized only when it nears the range's ends, which no float makes it do.
  NL_INLINE Unbounded(double x = 0, int power = 0) : mantissa(x), exponent(power) {
    const double size = fabs(x);
    if ((size > 0x1p400 && size < HUGE_VAL) || (size < 0x1p-400 && size > 0)) *this = normalized();
  }

  NL_INLINE explicit operator double() const {
    return exponent == 0 ? mantissa : ldexp(mantissa, exponent);
  }

  friend NL_INLINE Unbounded operator*(Unbounded a, Unbounded b) {
    return {a.mantissa * b.mantissa, a.exponent + b.exponent};
  }
  friend NL_INLINE Unbounded operator/(Unbounded a, Unbounded b) {
    return {a.mantissa / b.mantissa, a.exponent - b.exponent};
  }
  friend NL_INLINE Unbounded operator+(Unbounded a, Unbounded b) {
    if (a.exponent == b.exponent) return {a.mantissa + b.mantissa, a.exponent};
    const bool b_leads = a.mantissa == 0 || (b.mantissa != 0 && b.exponent > a.exponent);
    const Unbounded lead = b_leads ? b : a, rest = b_leads ? a : b;
    return {lead.mantissa + ldexp(rest.mantissa, rest.exponent - lead.exponent), lead.exponent};
  }

  /// For a number that is not negative. The error is within 1 + |p| ULP.
  NL_INLINE Unbounded to_the(double p) const {
    if (p == 0) return 1;
    const Unbounded parts = normalized();
    const double fraction = p * log2(parts.mantissa), all = fma(p, parts.exponent, fraction);
    if (!(mantissa > 0 && mantissa < HUGE_VAL)) return exp2(fraction);
    constexpr int kFar = 1 << 20;
    if (!(fabs(all) < kFar)) return {1, (p > 0) == (parts.exponent > 0) ? kFar : -kFar};
    const double whole = rint(all);
    return {exp2(fma(p, parts.exponent, -whole) + fraction), int(whole)};
  }

 private:
  NL_INLINE Unbounded normalized() const {
    Unbounded parts = *this;
    parts.mantissa = frexp(mantissa, &parts.exponent);
    parts.exponent += exponent;
    return parts;
  }
};

}  // namespace nonlin
