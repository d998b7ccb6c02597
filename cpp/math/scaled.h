// Numbers with their power of two held apart. Applying it last keeps every intermediate normal,
// whatever the size of the result or of a parameter.
#pragma once

#include "simd/vec.h"

namespace nonlin::NL_ISA {

/// From here on, the last place is worth 1.
template <class V>
inline constexpr double kIntegers = double(uint64_t{1} << V::fraction_bits);

/// Adding this rounds to an integer, and leaves that integer in the sum's low bits.
template <class V>
inline constexpr double kRoundingShift = 1.5 * kIntegers<V>;

template <int kExponent>
inline constexpr double kPowerOfTwo = __builtin_bit_cast(double, uint64_t(1023 + kExponent) << 52);

/// 2^(n + kShift) for an integer n, where that is a normal number. One power lower it is 0.
template <int kShift = 0, class V>
NL_INLINE V pow2(V n) {
  return bits_left(n + (kRoundingShift<V> + V::max_exponent + kShift), V::fraction_bits);
}

/// ldexp() takes exponents up to this size.
template <class V>
inline constexpr double kLdexpReach = 2 * (V::max_exponent - 1);

/// Two normal numbers whose product is 2^n, for an integer |n| <= kLdexpReach.
template <class V>
struct PowerInHalves {
  V first, second;

  NL_INLINE explicit PowerInHalves(V n) {
    V both = n + (kRoundingShift<V> + 2 * V::max_exponent);
    V half = bits_right(both, 1);
    first = bits_left(half, V::fraction_bits);
    second = bits_left(bits_sub(both, half), V::fraction_bits);
  }
};

/// x 2^n for an integer |n| <= kLdexpReach.
template <class V>
NL_INLINE V ldexp(V x, V n) {
  if constexpr (V::has_exponent_instructions) {
    return x.native_ldexp(n);
  } else if constexpr (V::is_moderate) {
    return x * pow2(n);
  } else {
    PowerInHalves<V> power(n);
    return x * power.first * power.second;
  }
}

/// A thousand times this power of two still rounds to zero.
template <class V>
inline constexpr double kVanishingExponent = -(V::max_exponent + V::fraction_bits + 10);

/// Where everyday inputs give subnormal results, they are first computed so many powers higher.
template <class V>
inline constexpr int kTailLift = V::is_moderate ? 0 : 3 * (V::max_exponent + 1) / 4;

/// x 2^-kTailLift for an x >= 0, and a number for a NaN. It rounds a subnormal result by an
/// addition, which unlike a product is not slow on Intel's cores.
template <class V>
NL_INLINE V lowered(V x) {
  if constexpr (V::is_moderate) return x;
  V least = kPowerOfTwo<kTailLift<V> + 1 - V::max_exponent>;
  // The sum doubles what will be normal, and leaves the digits of the rest in its low bits.
  return bits_sub(x + max(x, least), least);
}

template <class V>
NL_INLINE V lowered_with_sign(V x) {
  return V::is_moderate ? x : flip_sign(lowered(abs(x)), x);
}

/// mantissa 2^exponent, with an integer exponent.
template <class V>
struct Scaled {
  V mantissa, exponent;

  /// For |exponent| <= kLdexpReach, and a mantissa below 2^30.
  NL_INLINE V value() const {
    if constexpr (V::has_exponent_instructions) {
      // Intel's cores take 300 cycles over an underflow, unless it is by a very long way.
      return ldexp(mantissa, select(exponent < kVanishingExponent<V>, V(-1e5), exponent));
    } else if constexpr (V::is_moderate || V::size == 1) {
      return ldexp(mantissa, exponent);
    } else {
      // A product that underflows is slow on many cores, and a product with 0 is not.
      PowerInHalves<V> power(exponent);
      return mantissa * select(exponent <= kVanishingExponent<V>, 0, power.first) * power.second;
    }
  }

  /// The same, for a term that is added to 1 or so.
  NL_INLINE V beside_one() const { return ldexp(mantissa, clamp_low_tail(exponent, -100)); }

  /// For lowered(), with a mantissa below 2^30 and an exponent from 0 down to -1.7 max_exponent.
  NL_INLINE V lifted() const {
    if constexpr (V::has_exponent_instructions) {
      return ldexp(mantissa, exponent + kTailLift<V>);
    } else {
      return mantissa * pow2<kTailLift<V>>(exponent);
    }
  }

  /// For any exponent, and a mantissa that is far from overflow and underflow.
  NL_INLINE V saturated() const {
    if constexpr (V::has_exponent_instructions) {
      return value();
    } else {
      return Scaled{mantissa, clamp_tails(exponent, -kLdexpReach<V>, kLdexpReach<V>)}.value();
    }
  }

  /// Only where has_exponent_instructions: 0 where t < low, and there nothing can underflow.
  NL_INLINE V value_unless_below(V t, V low) const {
    return mantissa.native_ldexp_unless_below(exponent, t, low);
  }

  friend NL_INLINE Scaled select(MaskOf<V> m, Scaled yes, Scaled no) {
    return {select(m, yes.mantissa, no.mantissa), select(m, yes.exponent, no.exponent)};
  }
  friend NL_INLINE Scaled operator*(Scaled a, V b) { return {a.mantissa * b, a.exponent}; }
  friend NL_INLINE Scaled operator*(Scaled a, Scaled b) {
    return {a.mantissa * b.mantissa, a.exponent + b.exponent};
  }
  friend NL_INLINE Scaled operator/(Scaled a, Scaled b) {
    return {a.mantissa / b.mantissa, a.exponent - b.exponent};
  }
};

template <class V>
NL_INLINE Scaled<V> split_normal(V x) {
  V biased = bits_right(bits_add(abs(x), bits_sub(V(1), 0.75)), V::fraction_bits);
  return {bits_add(bits_sub(x, bits_left(biased, V::fraction_bits)), 1),
          bits_or(biased, kIntegers<V>) - (kIntegers<V> + V::max_exponent)};
}

/// x, exactly, with 0.75 <= |mantissa| < 1.5. Zero and infinity get an infinite exponent.
template <class V>
NL_INLINE Scaled<V> split(V x) {
  if constexpr (V::has_exponent_instructions) {
    V mantissa = x.native_mantissa();
    return {mantissa, x.native_exponent() - mantissa.native_exponent()};
  } else if constexpr (V::is_moderate) {
    return split_normal(x);
  } else {
    if (__builtin_expect(all((abs(x) >= V::smallest_normal) & (abs(x) < V::infinity)), true)) {
      return split_normal(x);
    }
    auto subnormal = abs(x) < V::smallest_normal;
    Scaled<V> parts = split_normal(select(subnormal, x * kIntegers<V>, x));
    V exponent = parts.exponent - select(subnormal, V(V::fraction_bits), 0);
    return {parts.mantissa,
            select(x == 0, -V::infinity, select(abs(x) < V::infinity, exponent, abs(x)))};
  }
}

/// As split(), for a finite x, with zero as 0 2^n for an n that is very low but finite.
template <class V>
NL_INLINE Scaled<V> split_finite(V x) {
  Scaled<V> parts = split(x);
  return {select(x == 0, x, parts.mantissa), max(parts.exponent, -1e5)};
}

}  // namespace nonlin::NL_ISA
