// Vec<T, N>: N registers of float or double that act as one value.
//
// Every operation works lane by lane and rounds once. Numbers convert to a Vec by broadcasting.
// Each operation is issued for all N registers before the next one, which keeps N independent
// chains in flight without any help from the compiler's scheduler.
//
// Do not declare a local Vec, or a struct of them, const: GCC 12 then keeps it in memory.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "simd/registers.h"

namespace nonlin::NL_ISA {

template <class T, int... I>
struct Masks {
  using Mask = typename Native<T>::Mask;
  Mask m[sizeof...(I)];

  friend NL_INLINE Masks operator&(Masks a, Masks b) { return {{Mask(a.m[I] & b.m[I])...}}; }
  friend NL_INLINE Masks operator|(Masks a, Masks b) { return {{Mask(a.m[I] | b.m[I])...}}; }
  friend NL_INLINE bool any(Masks a) { return Native<T>::any(Mask((a.m[I] | ...))); }
  friend NL_INLINE bool all(Masks a) {
    if constexpr (std::is_same_v<Mask, bool>) {
      return (a.m[I] && ...);
    } else {
      return !Native<T>::any(Mask(~(a.m[I] & ...)));
    }
  }
};

/// An element type that promises no NaN, and no power of two outside the normal range, in all that
/// is computed from it. The maths then leaves out its guards, and gives the same bits.
template <class T>
struct Moderate;

/// A float from which only a 16-bit result will be computed, so that a coarser way will do.
struct HalfResult;

float scalar_of(HalfResult*);
template <class T>
T scalar_of(T*);
template <class T>
T scalar_of(Moderate<T>*);

template <class Element, int... I>
struct Lanes {
  using T = decltype(scalar_of(static_cast<Element*>(nullptr)));
  using Scalar = T;
  using Isa = Native<T>;
  using Reg = typename Isa::Reg;
  using Bits = typename Isa::Bits;
  using Mask = Masks<T, I...>;

  static constexpr bool is_single = sizeof(T) == 4;
  static constexpr bool is_moderate = std::is_same_v<Element, Moderate<T>>;
  static constexpr bool has_half_result = std::is_same_v<Element, HalfResult>;
  static constexpr int registers = sizeof...(I);
  static constexpr int width = sizeof(Reg) / sizeof(T);
  static constexpr int size = registers * width;
  static constexpr int fraction_bits = std::numeric_limits<T>::digits - 1;
  static constexpr int max_exponent = std::numeric_limits<T>::max_exponent - 1;
  static constexpr double largest = std::numeric_limits<T>::max();
  static constexpr double smallest_normal = std::numeric_limits<T>::min();
  static constexpr double infinity = std::numeric_limits<double>::infinity();
  static constexpr double nan = std::numeric_limits<double>::quiet_NaN();
  static constexpr bool has_exponent_instructions = requires(Reg x) { Isa::ldexp(x, x); };
  static constexpr bool has_lookup = requires(Reg x) { Isa::look_up(nullptr, x); };
  static constexpr bool has_free_abs = requires(Reg x) { Isa::abs(x); };
  static constexpr bool has_inverse_estimate = is_single && requires(Reg x) { Isa::inverse(x); };
  static constexpr bool has_rsqrt_estimate = requires(Reg x) { Isa::rsqrt_estimate(x); };

  Reg r[sizeof...(I)];

  Lanes() = default;
  NL_INLINE Lanes(double x) : r{(void(I), Isa::broadcast(T(x)))...} {}

  template <class... Regs>
  static NL_INLINE Lanes of(Regs... regs) {
    Lanes result;
    ((result.r[I] = regs), ...);
    return result;
  }

  /// The same registers, with or without the promise of Moderate.
  template <class Other>
  NL_INLINE Other as() const {
    return Other::of(r[I]...);
  }

  /// From make(0), make(1) and so on, each one register.
  template <class Make>
  static NL_INLINE Lanes generate(Make make) {
    return of(make(I).r[0]...);
  }
  /// Calls visit(0, the first register) and so on.
  template <class Visit>
  NL_INLINE void for_each_register(Visit visit) const {
    (visit(I, Lanes<T, 0>::of(r[I])), ...);
  }

  /// Loads and stores need no alignment.
  static NL_INLINE Lanes load(const void* from) {
    Lanes result;
    (memcpy(&result.r[I], static_cast<const char*>(from) + I * sizeof(Reg), sizeof(Reg)), ...);
    return result;
  }
  NL_INLINE void store(void* to) const {
    (memcpy(static_cast<char*>(to) + I * sizeof(Reg), &r[I], sizeof(Reg)), ...);
  }
  /// Stores past the caches, to an aligned address. A fence must follow the last one.
  NL_INLINE void stream(void* to) const {
    if constexpr (requires { Isa::stream(to, r[0]); }) {
      (Isa::stream(static_cast<char*>(to) + I * sizeof(Reg), r[I]), ...);
    } else {
      store(to);
    }
  }

  friend NL_INLINE Lanes operator-(Lanes a) { return of(-a.r[I]...); }
  friend NL_INLINE Lanes operator+(Lanes a, Lanes b) { return of(a.r[I] + b.r[I]...); }
  friend NL_INLINE Lanes operator-(Lanes a, Lanes b) { return of(a.r[I] - b.r[I]...); }
  friend NL_INLINE Lanes operator*(Lanes a, Lanes b) { return of(a.r[I] * b.r[I]...); }
  friend NL_INLINE Lanes operator/(Lanes a, Lanes b) { return of(a.r[I] / b.r[I]...); }
  friend NL_INLINE Lanes fma(Lanes a, Lanes b, Lanes c) {
    return of(Isa::fma(a.r[I], b.r[I], c.r[I])...);
  }
  friend NL_INLINE Lanes sqrt(Lanes x) { return of(Isa::sqrt(x.r[I])...); }
  friend NL_INLINE Lanes floor(Lanes x) { return of(Isa::floor(x.r[I])...); }
  friend NL_INLINE Lanes ceil(Lanes x) { return of(Isa::ceil(x.r[I])...); }
  friend NL_INLINE Lanes nearest_even(Lanes x) { return of(Isa::nearest_even(x.r[I])...); }

  /// A NaN in x stays. The bound must not be NaN.
  friend NL_INLINE Lanes min(Lanes x, Lanes bound) { return of(Isa::min(x.r[I], bound.r[I])...); }
  friend NL_INLINE Lanes max(Lanes x, Lanes bound) { return of(Isa::max(x.r[I], bound.r[I])...); }
  friend NL_INLINE Lanes clamp(Lanes x, Lanes low, Lanes high) { return min(max(x, low), high); }
  /// As max, min and clamp, for bounds that change no result and only keep the extremes away.
  friend NL_INLINE Lanes clamp_low_tail(Lanes x, Lanes low) {
    return is_moderate ? x : max(x, low);
  }
  friend NL_INLINE Lanes clamp_high_tail(Lanes x, Lanes high) {
    return is_moderate ? x : min(x, high);
  }
  friend NL_INLINE Lanes clamp_tails(Lanes x, Lanes low, Lanes high) {
    return clamp_high_tail(clamp_low_tail(x, low), high);
  }
  friend NL_INLINE Lanes clamp_to_finite(Lanes x) { return clamp_tails(x, -largest, largest); }

  friend NL_INLINE Mask operator<(Lanes a, Lanes b) { return {{Isa::less(a.r[I], b.r[I])...}}; }
  friend NL_INLINE Mask operator<=(Lanes a, Lanes b) {
    return {{Isa::less_equal(a.r[I], b.r[I])...}};
  }
  friend NL_INLINE Mask operator>(Lanes a, Lanes b) { return b < a; }
  friend NL_INLINE Mask operator>=(Lanes a, Lanes b) { return b <= a; }
  friend NL_INLINE Mask operator==(Lanes a, Lanes b) { return {{Isa::equal(a.r[I], b.r[I])...}}; }
  friend NL_INLINE Mask is_nan(Lanes x) { return {{Isa::is_nan(x.r[I])...}}; }
  friend NL_INLINE Lanes select(Mask m, Lanes yes, Lanes no) {
    return of(Isa::select(m.m[I], yes.r[I], no.r[I])...);
  }
  /// x where that is NaN, and otherwise `result`.
  friend NL_INLINE Lanes pass_nan(Lanes x, Lanes result) {
    return is_moderate ? result : select(is_nan(x), x, result);
  }

  // These treat each lane's bits as an unsigned integer.
  friend NL_INLINE Lanes bits_and(Lanes a, Lanes b) { return of(reg(a.bits(I) & b.bits(I))...); }
  friend NL_INLINE Lanes bits_or(Lanes a, Lanes b) { return of(reg(a.bits(I) | b.bits(I))...); }
  friend NL_INLINE Lanes bits_xor(Lanes a, Lanes b) { return of(reg(a.bits(I) ^ b.bits(I))...); }
  friend NL_INLINE Lanes bits_add(Lanes a, Lanes b) { return of(reg(a.bits(I) + b.bits(I))...); }
  friend NL_INLINE Lanes bits_sub(Lanes a, Lanes b) { return of(reg(a.bits(I) - b.bits(I))...); }
  friend NL_INLINE Lanes bits_left(Lanes a, int by) { return of(reg(a.bits(I) << by)...); }
  friend NL_INLINE Lanes bits_right(Lanes a, int by) { return of(reg(a.bits(I) >> by)...); }

  friend NL_INLINE Lanes abs(Lanes x) {
    if constexpr (has_free_abs)
      return of(Isa::abs(x.r[I])...);
    else
      return of(reg(x.bits(I) & ~Lanes(-0.0).bits(I))...);
  }
  friend NL_INLINE Lanes minus_abs(Lanes x) { return has_free_abs ? -abs(x) : bits_or(x, -0.0); }
  /// x, negated where `sign` has its sign bit set.
  friend NL_INLINE Lanes flip_sign(Lanes x, Lanes sign) {
    return bits_xor(x, bits_and(sign, -0.0));
  }
  /// For an x that is positive or has that sign already, but for a zero that may have lost it.
  friend NL_INLINE Lanes with_sign_of(Lanes x, Lanes sign) {
    return bits_or(x, bits_and(sign, -0.0));
  }

  // Only where has_exponent_instructions. math/scaled.h has the forms that work everywhere.
  NL_INLINE Lanes native_ldexp(Lanes n) const { return of(Isa::ldexp(r[I], n.r[I])...); }
  /// But 0, with nothing computed, where t < low.
  NL_INLINE Lanes native_ldexp_unless_below(Lanes n, Lanes t, Lanes low) const {
    return of(Isa::ldexp_unless_below(r[I], n.r[I], t.r[I], low.r[I])...);
  }
  NL_INLINE Lanes native_exponent() const { return of(Isa::exponent(r[I])...); }
  NL_INLINE Lanes native_mantissa() const { return of(Isa::mantissa(r[I])...); }

  /// Only where has_half_result: 2^x within 2 ULP, or 0 for a subnormal result.
  NL_INLINE Lanes native_exp2() const { return of(Isa::exp2(r[I])...); }
  /// Only where has_inverse_estimate: 1 / x within 1 ULP, for a normal x and result.
  NL_INLINE Lanes native_inverse() const { return of(Isa::inverse(r[I])...); }

  /// Only where has_lookup: table[each lane's low five bits], from an aligned table.
  NL_INLINE Lanes look_up(const T* table) const { return of(Isa::look_up(table, r[I])...); }

  /// Only where has_rsqrt_estimate: 1 / sqrt within 2^-14.
  NL_INLINE Lanes rsqrt_estimate() const { return of(Isa::rsqrt_estimate(r[I])...); }

  NL_INLINE Bits bits(int index) const { return __builtin_bit_cast(Bits, r[index]); }
  static NL_INLINE Reg reg(Bits bits) { return __builtin_bit_cast(Reg, bits); }
};

template <class T, int... I>
Lanes<T, I...> lanes_of(std::integer_sequence<int, I...>);

template <class T, int N = kInterleave>
using Vec = decltype(lanes_of<T>(std::make_integer_sequence<int, N>()));

template <class V>
using MaskOf = typename V::Mask;

}  // namespace nonlin::NL_ISA
