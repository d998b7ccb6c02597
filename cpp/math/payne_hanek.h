// Reduces an angle of any size, by the method of Payne and Hanek: of the bits of 1 / pi, only a
// window bears on the product's fraction.
#pragma once

#include <cstdint>

#include "math/coefficients.h"

namespace nonlin::NL_ISA {

/// An r within pi / 2 of 0 whose sine is sin(a), or cos(a). For a finite a >= 1.
template <bool kCosine>
NL_INLINE double reduced_angle(double a) {
  using Fixed = unsigned __int128;
  using Double = Vec<double>;
  const uint64_t bits = __builtin_bit_cast(uint64_t, a), leading_one = uint64_t{1} << 52;
  const uint64_t mantissa = bits % leading_one + leading_one;
  // The bits before this one only add whole turns.
  const unsigned start = unsigned(bits >> 52) - 1075 + 63;
  const auto window = [&](unsigned word) NL_LAMBDA {
    const unsigned at = start / 64 + word;
    return uint64_t((Fixed(inverse_pi_word(at)) << 64 | inverse_pi_word(at + 1)) << start % 64 >>
                    64);
  };
  // a / pi modulo 2, with 127 bits after the point. No double cancels more than 62 of them.
  const Fixed half_turns = (Fixed(mantissa * window(0) + (uint64_t{kCosine} << 62)) << 64) +
                           Fixed(mantissa) * window(1) + (Fixed(mantissa) * window(2) >> 64);
  // Its distance from the nearest integer, with 128 bits after the point.
  const uint64_t mirror = int64_t(half_turns >> 63) >> 63;
  const uint64_t high = uint64_t(half_turns >> 63) ^ mirror,
                 low = uint64_t(half_turns << 1) ^ mirror;
  const double head = double(int64_t(high >> 11)) * 0x1p-53;
  const double tail = double(int64_t(high << 53 >> 1 | low >> 12)) * 0x1p-116;
  const double r =
      __builtin_fma(head, kPiHigh<Double>, head * kPiMiddle<Double> + tail * kPiHigh<Double>);
  return __builtin_bit_cast(double, __builtin_bit_cast(uint64_t, r) | uint64_t(half_turns >> 127)
                                                                          << 63);
}

}  // namespace nonlin::NL_ISA
