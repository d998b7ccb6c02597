// A 16-bit type has only 65,536 values, so a costly function of one is looked up. The float32
// kernel fills the table, which gives every result the bits that it would have had.
#pragma once

#include "ops/gated_units.h"

namespace nonlin::NL_ISA {

inline constexpr int kTableSize = 1 << 16;

/// Takes the place of a struct for one vector, whose x it reads as indices where that lies.
template <class Op, class V, class Storage>
struct Tabulated : Op {
  static constexpr bool handles_nan = true;
  const char* indices;
  const float *values, *slopes;

  NL_INLINE V value(V) const { return look_up(values); }
  NL_INLINE V first(V) const { return look_up(slopes); }

 private:
  NL_INLINE V look_up(const float* table) const {
    return V::generate([&](int index) NL_LAMBDA { return look_up(table, index); });
  }
  /// One register. Not by a gather, which is slower on AMD's cores and on many of Intel's.
  NL_INLINE Vec<float, 1> look_up(const float* table, int index) const {
    const auto entry = [&](int lane) NL_LAMBDA {
      uint16_t x;
      memcpy(&x, indices + sizeof x * Storage::element(index * V::width + lane), sizeof x);
      return table[x];
    };
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) NL_LAMBDA {
      return Vec<float, 1>::of(typename V::Reg{entry(kLane)...});
    }(std::make_integer_sequence<int, V::width>());
  }
};

/// A function without parameters that takes more than a few instructions, and whose derivative
/// cannot overflow.
template <class Op, class V>
inline constexpr bool kSuitsTable =
    std::is_empty_v<Op> && requires(Op op, V x) { op.second(x); } && !requires { Op::is_cheap; } &&
    !kIsMonomial<Op> && !requires(Op op, V x) { op.scaled_first(x); };

template <class V, template <class> class Activation>
inline constexpr bool kSuitsTable<GatedUnit<V, Activation>, V> = true;

template <class V, class Storage, class Op>
NL_INLINE auto tabulated(const Op&, const char* indices, const float* values, const float* slopes) {
  return Tabulated<Op, V, Storage>{{}, indices, values, slopes};
}

template <class Op, class Storage>
struct TabulatedGate {
  template <class V>
  using Type = Tabulated<Op, V, Storage>;
};

template <class V, class Storage, template <class> class Activation>
NL_INLINE auto tabulated(const GatedUnit<V, Activation>&, const char* indices, const float* values,
                         const float* slopes) {
  return GatedUnit<V, TabulatedGate<Activation<V>, Storage>::template Type>{
      {{}, indices, values, slopes}};
}

}  // namespace nonlin::NL_ISA
