// How an elementwise kernel's vectors lie in memory: as they are, or in a 16-bit type.
#pragma once

#include "simd/half.h"

namespace nonlin::NL_ISA {

template <class V>
struct Plain {
  static constexpr int kItemSize = sizeof(typename V::Scalar);
  static NL_INLINE V load(const char* from) { return V::load(from); }
  static NL_INLINE void store(char* to, V values, bool streams) {
    streams ? values.stream(to) : values.store(to);
  }
};

template <class V>
struct Float16s {
  static constexpr int kItemSize = 2;
  /// The one that a lane holds.
  static constexpr int element(int lane) { return lane; }
  static NL_INLINE V load(const char* from) {
    return V::generate([&](int i) NL_LAMBDA { return Float16::load(from + i * 2 * V::width); });
  }
  static NL_INLINE void store(char* to, V values, bool streams) {
    constexpr int kBytes = 2 * V::width;
    if (streams) {
      values.for_each_register([&](int i, Floats x)
                                   NL_LAMBDA { Float16::stream(to + i * kBytes, x); });
    } else {
      values.for_each_register([&](int i, Floats x)
                                   NL_LAMBDA { Float16::store(to + i * kBytes, x); });
    }
  }
};

/// The lanes are not in the elements' order, which no elementwise function can tell.
template <class V>
struct BFloat16s {
  using Pairs = Vec<float, V::registers / 2>;
  static constexpr int kItemSize = 2;
  static constexpr int element(int lane) {
    return lane / (2 * V::width) * 2 * V::width + lane % V::width * 2 + lane / V::width % 2;
  }
  static NL_INLINE V load(const char* from) {
    Pairs pairs = Pairs::load(from);
    return V::generate(
        [&](int i) NL_LAMBDA { return BFloat16Pairs::widen(Floats::of(pairs.r[i / 2]), i % 2); });
  }
  static NL_INLINE void store(char* to, V values, bool streams) {
    Pairs pairs = Pairs::generate([&](int i) NL_LAMBDA {
      return BFloat16Pairs::narrow(Floats::of(values.r[2 * i]), Floats::of(values.r[2 * i + 1]));
    });
    Plain<Pairs>::store(to, pairs, streams);
  }
};

}  // namespace nonlin::NL_ISA
