// float16 and bfloat16, to and from one register of floats. Narrowing rounds to nearest even.
#pragma once

#include "simd/vec.h"

namespace nonlin::NL_ISA {

using Floats = Vec<float, 1>;

namespace half_detail {

using Words = Floats::Bits;
using Shorts = uint16_t __attribute__((vector_size(sizeof(Words) / 2)));

template <class Isa = Native<float>>
NL_INLINE Words load_shorts(const void* from) {
  if constexpr (requires { Isa::load_shorts(from); }) {
    return Isa::load_shorts(from);
  } else {
    Shorts shorts;
    memcpy(&shorts, from, sizeof shorts);
    return __builtin_convertvector(shorts, Words);
  }
}

template <class Isa = Native<float>>
NL_INLINE Words load_high_shorts(const void* from) {
  if constexpr (requires { Isa::load_high_shorts(from); }) {
    return Isa::load_high_shorts(from);
  } else {
    return load_shorts(from) << 16;
  }
}

/// Each word is below 2^16.
template <class Isa = Native<float>>
NL_INLINE void store_shorts(void* to, Words words) {
  if constexpr (requires { Isa::store_shorts(to, words); }) {
    Isa::store_shorts(to, words);
  } else {
    const Shorts shorts = __builtin_convertvector(words, Shorts);
    memcpy(to, &shorts, sizeof shorts);
  }
}

NL_INLINE Floats as_floats(Words words) { return Floats::of(Floats::reg(words)); }

/// Rounds what is above the low bits of an integer to nearest even.
NL_INLINE Words to_nearest(Words words, int bits) {
  return words + ((1u << (bits - 1)) - 1) + ((words >> bits) & 1);
}
NL_INLINE Words round_off(Words words, int bits) { return to_nearest(words, bits) >> bits; }

}  // namespace half_detail

struct BFloat16 {
  uint16_t bits;

  static NL_INLINE Floats load(const void* from) {
    using namespace half_detail;
    return as_floats(load_high_shorts(from));
  }
  static NL_INLINE void store(void* to, Floats x) {
    using namespace half_detail;
    // Rounding could carry a NaN's low bits into its sign, so they only leave the quiet bit set.
    const Words quiet = ((x.bits(0) & 0xffff) + 0x3fffff) & 0x400000;
    const Floats nan = as_floats((x.bits(0) & 0xffff0000) | quiet);
    store_shorts(to, round_off(select(is_nan(x), nan, x).bits(0), 16));
  }
};

/// For results whose NaNs have no low bits, which holds for any that come of bfloat16 operands.
struct CleanBFloat16 : BFloat16 {
  static NL_INLINE void store(void* to, Floats x) {
    half_detail::store_shorts(to, half_detail::round_off(x.bits(0), 16));
  }
};

/// A register of bfloat16 as two of floats, its even and its odd elements, which takes no shuffle.
struct BFloat16Pairs {
  static NL_INLINE Floats widen(Floats pairs, bool odd) {
    return half_detail::as_floats(odd ? pairs.bits(0) & 0xffff0000 : pairs.bits(0) << 16);
  }
  /// As for CleanBFloat16, a NaN must have no low bits.
  static NL_INLINE Floats narrow(Floats even, Floats odd) {
    using namespace half_detail;
    return as_floats(round_off(even.bits(0), 16) | (to_nearest(odd.bits(0), 16) & 0xffff0000));
  }
};

struct Float16 {
  uint16_t bits;

  template <class Isa = Native<float>>
  static NL_INLINE Floats load(const void* from) {
    if constexpr (requires { Isa::load_float16(from); }) {
      return Floats::of(Isa::load_float16(from));
    } else {
      using namespace half_detail;
      const Words words = load_shorts(from);
      const Floats finite = as_floats((words & 0x7fff) << 13) * 0x1p112;
      const Floats magnitude = select(finite < 0x1p16, finite, bits_or(finite, Floats::infinity));
      return flip_sign(magnitude, as_floats(words << 16));
    }
  }
  template <class Isa = Native<float>>
  static NL_INLINE void stream(void* to, Floats x) {
    if constexpr (requires { Isa::stream_float16(to, x.r[0]); }) {
      Isa::stream_float16(to, x.r[0]);
    } else {
      store(to, x);
    }
  }
  template <class Isa = Native<float>>
  static NL_INLINE void store(void* to, Floats x) {
    if constexpr (requires { Isa::store_float16(to, x.r[0]); }) {
      Isa::store_float16(to, x.r[0]);
    } else {
      using namespace half_detail;
      const Floats magnitude = min(abs(x), 0x1p16);
      const Floats normal = as_floats(round_off((magnitude * 0x1p-112).bits(0), 13));
      // The last place of 0.5 is worth 2^-24, the spacing of float16's subnormals.
      const Floats subnormal = bits_sub(magnitude + 0.5, 0.5);
      const Floats number = select(magnitude < 0x1p-14, subnormal, normal);
      const Floats nan = as_floats(((x.bits(0) >> 13) & 0x7fff) | 0x7e00);
      store_shorts(to, select(is_nan(x), nan, number).bits(0) | ((x.bits(0) >> 16) & 0x8000));
    }
  }
};

}  // namespace nonlin::NL_ISA
