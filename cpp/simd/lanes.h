// What a CPU's loops need beyond lane-by-lane arithmetic: ragged ends, and reductions.
#pragma once

#include "simd/vec.h"

namespace nonlin::NL_ISA {

template <class T>
using Register = Vec<T, 1>;

/// How many of the first `count` lanes fall into register `index` of a Vec.
template <class V>
NL_INLINE int lanes_in_register(int64_t count, int index) {
  const int64_t left = count - index * V::width;
  return left < 0 ? 0 : left > V::width ? V::width : int(left);
}

/// The first `count` lanes from memory, which need not go on past them, and `fill` in the others.
template <class V, class T>
NL_INLINE V load_first(const T* from, int64_t count, double fill) {
  return V::generate([&](int index) NL_LAMBDA {
    Register<T> part = fill;
    const T* start = from + index * V::width;
    const int lanes = lanes_in_register<V>(count, index);
    if constexpr (requires { Native<T>::load_first(start, lanes, part.r[0]); }) {
      part.r[0] = Native<T>::load_first(start, lanes, part.r[0]);
    } else {
      for (int i = 0; i < lanes; ++i) part.r[0][i] = start[i];
    }
    return part;
  });
}

template <class V, class T>
NL_INLINE void store_first(T* to, int64_t count, V values) {
  values.for_each_register([&](int index, Register<T> part) NL_LAMBDA {
    T* start = to + index * V::width;
    const int lanes = lanes_in_register<V>(count, index);
    if constexpr (requires { Native<T>::store_first(start, lanes, part.r[0]); }) {
      Native<T>::store_first(start, lanes, part.r[0]);
    } else {
      for (int i = 0; i < lanes; ++i) start[i] = part.r[0][i];
    }
  });
}

/// One of the structs of simd/half.h, which convert a register as they load and store it.
template <class S>
concept Half = sizeof(S) == 2;

template <class V, Half S>
NL_INLINE V load_halves(const S* from) {
  return V::generate([&](int index) NL_LAMBDA { return S::load(from + index * V::width); });
}

template <class V, Half S>
NL_INLINE void store_halves(S* to, V values) {
  values.for_each_register([&](int index, auto part)
                               NL_LAMBDA { S::store(to + index * V::width, part); });
}

template <class V, int... kLanes>
NL_INLINE V lane_numbers(std::integer_sequence<int, kLanes...>) {
  static constexpr typename V::Scalar kNumbers[] = {kLanes...};
  return V::load(kNumbers);
}

/// A vector's place in a run of elements. At the run's end only `count` lanes exist.
template <class V, bool kRagged>
struct Place {
  using Vector = V;
  using T = typename V::Scalar;
  static constexpr bool is_ragged = kRagged;
  int64_t offset, count;

  NL_INLINE V load(const T* run, double fill = 0) const {
    if constexpr (kRagged) {
      return load_first<V>(run + offset, count, fill);
    } else {
      return V::load(run + offset);
    }
  }
  template <Half S>
  NL_INLINE V load(const S* run, double fill = 0) const {
    if constexpr (!kRagged) return load_halves<V>(run + offset);
    S padded[V::size] = {};
    memcpy(padded, run + offset, (count < V::size ? count : V::size) * sizeof(S));
    return masked(load_halves<V>(padded), fill);
  }
  /// Never faults, wherever that is.
  template <class S>
  NL_INLINE void prefetch(const S* run) const {
#pragma GCC unroll 4
    for (size_t line = 0; line < V::size * sizeof(S); line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(run) + offset * sizeof(S) + line));
    }
  }
  /// With `fill` in the lanes that do not exist.
  NL_INLINE V masked(V values, double fill = 0) const {
    if constexpr (kRagged) {
      return select(lane_numbers<V>(std::make_integer_sequence<int, V::size>()) < T(count), values,
                    fill);
    } else {
      return values;
    }
  }
  NL_INLINE void store(T* run, V values) const {
    if constexpr (kRagged) {
      store_first(run + offset, count, values);
    } else {
      values.store(run + offset);
    }
  }
  template <Half S>
  NL_INLINE void store(S* run, V values) const {
    if constexpr (!kRagged) return store_halves(run + offset, values);
    S padded[V::size];
    store_halves(padded, values);
    memcpy(run + offset, padded, (count < V::size ? count : V::size) * sizeof(S));
  }
};

/// Calls visit(place) along a run: for whole Vs, and then for single registers.
template <class V, class Visit>
NL_INLINE void for_each_place(int64_t length, Visit visit) {
  using R = Register<typename V::Scalar>;
  int64_t at = 0;
  for (; at + V::size <= length; at += V::size) visit(Place<V, false>{at, V::size});
  for (; at < length; at += R::size) visit(Place<R, true>{at, length - at});
}

/// Lanes with the bit kDistance come from b and the others from a, kShift lanes away.
template <int kDistance, int kShift, class R, int... kLanes>
NL_INLINE R interleave(R a, R b, std::integer_sequence<int, kLanes...>) {
  return R::of(__builtin_shufflevector(
      a.r[0], b.r[0], ((kLanes ^ kShift) + (kLanes & kDistance ? R::width : 0))...));
}

/// The first or the second halves of a and b, lane by lane in turn.
template <int kHalf, class R, int... kLanes>
NL_INLINE R zip(R a, R b, std::integer_sequence<int, kLanes...>) {
  return R::of(__builtin_shufflevector(
      a.r[0], b.r[0], (kHalf * R::width / 2 + kLanes / 2 + kLanes % 2 * R::width)...));
}

/// The even or the odd lanes of a, and then those of b.
template <int kOdd, class R, int... kLanes>
NL_INLINE R unzip(R a, R b, std::integer_sequence<int, kLanes...>) {
  return R::of(__builtin_shufflevector(a.r[0], b.r[0], (2 * kLanes + kOdd)...));
}

/// Transposes a power of two of registers: rows of a register each into packed columns if `kZips`,
/// and otherwise back. Each round rotates the bits of an element's place by one.
template <bool kZips, int kRounds = 1, class R, int... kIndex>
NL_INLINE void transpose_registers(R (&registers)[sizeof...(kIndex)],
                                   std::integer_sequence<int, kIndex...> all) {
  constexpr int kCount = sizeof...(kIndex);
  constexpr auto kLanes = std::make_integer_sequence<int, R::width>();
  R next[] = {kZips
                  ? zip<kIndex % 2>(registers[kIndex / 2], registers[(kIndex + kCount) / 2], kLanes)
                  : unzip<2 * kIndex / kCount>(registers[2 * kIndex % kCount],
                                               registers[2 * kIndex % kCount + 1], kLanes)...};
  ((registers[kIndex] = next[kIndex]), ...);
  if constexpr (1 << kRounds < kCount) transpose_registers<kZips, kRounds + 1>(registers, all);
}

/// Combines a register's lanes as a tree, and leaves the result in all of them.
template <int kDistance = 1, class R, class Combine>
NL_INLINE R across_lanes(R x, Combine combine) {
  if constexpr (kDistance == R::width) {
    return x;
  } else {
    R swapped = interleave<0, kDistance>(x, x, std::make_integer_sequence<int, R::width>());
    return across_lanes<2 * kDistance>(combine(x, swapped), combine);
  }
}

/// Combines the lanes of each register as a tree, and leaves register i's result in lane i. The
/// registers merge as they shrink, which takes half the work of across_lanes() on each.
template <int kFirst = 0, int kCount = 0, class V, class Combine>
NL_INLINE Register<typename V::Scalar> across_lanes_of_each(V x, Combine combine) {
  using R = Register<typename V::Scalar>;
  if constexpr (kCount == 0) {
    return across_lanes<V::registers>(across_lanes_of_each<0, V::registers>(x, combine), combine);
  } else if constexpr (kCount == 1) {
    return R::of(x.r[kFirst]);
  } else {
    constexpr int kHalf = kCount / 2;
    constexpr auto kLanes = std::make_integer_sequence<int, V::width>();
    R a = across_lanes_of_each<kFirst, kHalf>(x, combine),
      b = across_lanes_of_each<kFirst + kHalf, kHalf>(x, combine);
    return combine(interleave<kHalf, 0>(a, b, kLanes), interleave<kHalf, kHalf>(a, b, kLanes));
  }
}

/// Combines a Vec's registers into one, as a tree.
template <int kFirst = 0, int kCount = 0, class V, class Combine>
NL_INLINE Register<typename V::Scalar> across_registers(V x, Combine combine) {
  constexpr int kHalf = (kCount ? kCount : V::registers) / 2;
  if constexpr (kHalf == 0) {
    return Register<typename V::Scalar>::of(x.r[kFirst]);
  } else {
    return combine(across_registers<kFirst, kHalf>(x, combine),
                   across_registers<kFirst + kHalf, kHalf>(x, combine));
  }
}

inline constexpr auto kAdd = [](auto a, auto b) NL_LAMBDA { return a + b; };
inline constexpr auto kMax = [](auto a, auto b) NL_LAMBDA { return max(a, b); };

}  // namespace nonlin::NL_ISA
