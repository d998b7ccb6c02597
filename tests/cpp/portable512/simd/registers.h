// Stands in for cpp/simd/registers.h: AVX-512's width and interleave, and so its tiles, on any CPU.
// A register is four of the portable set's.
#pragma once

#include <cstring>

#include "simd/portable.h"

#undef NL_ISA
#define NL_ISA portable512

namespace nonlin::NL_ISA {

inline constexpr int kInterleave = 4;
using portable::kFastFma;

template <class T>
struct Native {
  using Quarter = portable::Native<T>;
  typedef T Reg __attribute__((vector_size(64)));
  typedef typename Quarter::Word Bits __attribute__((vector_size(64)));
  using Mask = Bits;

  static Reg broadcast(T x) { return x - Reg{}; }
  static Reg fma(Reg a, Reg b, Reg c) { return by_quarters<Quarter::fma>(a, b, c); }
  static Reg sqrt(Reg x) { return by_quarters<Quarter::sqrt>(x); }
  static Reg floor(Reg x) { return by_quarters<Quarter::floor>(x); }
  static Reg ceil(Reg x) { return by_quarters<Quarter::ceil>(x); }
  static Reg nearest_even(Reg x) { return by_quarters<Quarter::nearest_even>(x); }
  static Reg min(Reg x, Reg bound) { return by_quarters<Quarter::min>(x, bound); }
  static Reg max(Reg x, Reg bound) { return by_quarters<Quarter::max>(x, bound); }

  static Mask less(Reg a, Reg b) { return by_quarters<Quarter::less, Mask>(a, b); }
  static Mask less_equal(Reg a, Reg b) { return by_quarters<Quarter::less_equal, Mask>(a, b); }
  static Mask equal(Reg a, Reg b) { return by_quarters<Quarter::equal, Mask>(a, b); }
  static Mask is_nan(Reg x) { return by_quarters<Quarter::is_nan, Mask>(x); }
  static bool any(Mask m) {
    Mask none = {};
    return memcmp(&m, &none, sizeof m) != 0;
  }
  static Reg select(Mask m, Reg yes, Reg no) { return Reg((m & Bits(yes)) | (~m & Bits(no))); }

  /// Faults at an unaligned address, as the instruction does.
  static void stream(void* to, Reg x) {
    if (uintptr_t(to) % sizeof x != 0) __builtin_trap();
    memcpy(to, &x, sizeof x);
  }

 private:
  template <auto kFunction, class Result = Reg, class... Regs>
  static Result by_quarters(Regs... regs) {
    struct Quarters {
      typename Quarter::Reg each[4];
    } result;
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      result.each[i] =
          typename Quarter::Reg(kFunction(__builtin_bit_cast(Quarters, regs).each[i]...));
    }
    return __builtin_bit_cast(Result, result);
  }
};

}  // namespace nonlin::NL_ISA
