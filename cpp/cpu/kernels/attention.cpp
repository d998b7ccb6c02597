#include "cpu/kernels/attention.h"

#include "math/logistic.h"
#include "simd/lanes.h"

namespace nonlin::NL_ISA {
namespace {

using namespace cpu;

/// All ones in the lanes whose bit is set, from the bit `first` on.
template <class V>
NL_INLINE V lanes_of_bits(const uint8_t* bits, int64_t first) {
  using R = Register<typename V::Scalar>;
  using Bits = typename R::Bits;
  const Bits each = []<int... kLane>(std::integer_sequence<int, kLane...>) NL_LAMBDA {
    return Bits{(1u << kLane)...};
  }(std::make_integer_sequence<int, R::width>());
  return V::generate([&](int index) NL_LAMBDA {
    const uint64_t at = first + index * R::width;
    uint32_t word;
    memcpy(&word, bits + at / 8, sizeof word);
    if (R::width < 8) word >>= at % 8;
    return R::of(R::reg(Bits(((Bits{} + word) & each) == each)));
  });
}

template <class V>
NL_INLINE V where_bit(const uint8_t* bits, int64_t first, V values, V otherwise) {
  return bits_xor(otherwise, bits_and(bits_xor(values, otherwise), lanes_of_bits<V>(bits, first)));
}

/// Calls visit(place) in whole registers, of which the last may reach past the range.
template <class T>
NL_INLINE void for_each_whole(KeyRange keys, auto visit) {
  using V = Vec<T>;
  using R = Register<T>;
  int64_t at = keys.begin;
  for (; at + V::size - R::size < keys.end; at += V::size) visit(Place<V, false>{at, V::size});
  for (; at < keys.end; at += R::size) visit(Place<R, false>{at, R::size});
}

template <class T>
NL_INLINE void pad_with_zeros(T* row, KeyRange own, KeyRange padded) {
  using R = Register<T>;
  const int after = own.end > own.begin ? (own.end + R::size - 1) & -R::size : padded.begin;
  for (int at = padded.begin; at < own.begin; at += R::size) R(0).store(row + at);
  for (int at = after; at < padded.end; at += R::size) R(0).store(row + at);
}

/// So that zeros before or after the terms change no bit.
template <class R, class V>
NL_INLINE void add_in_order(R& sum, V terms) {
  terms.for_each_register([&](int, R part) NL_LAMBDA { sum = sum + part; });
}

template <class T>
NL_INLINE T total(Register<T> x, auto combine) {
  return across_lanes(x, combine).r[0][0];
}

template <class T>
bool hides_any(const T* bias, int64_t count) {
  using R = Register<T>;
  MaskOf<R> found = R(0) == 1;
  for_each_place<Vec<T>>(count, [&](auto at) NL_LAMBDA {
    at.load(bias).for_each_register([&](int, R part)
                                        NL_LAMBDA { found = found | (part == -R::infinity); });
  });
  return any(found);
}

template <class T>
bool are_finite(const T* first, int64_t rows, int64_t columns, int64_t pitch) {
  using R = Register<T>;
  R zeros = 0;
  for (int64_t row = 0; row < rows; ++row) {
    for_each_place<Vec<T>>(columns, [&](auto at) NL_LAMBDA {
      zeros = zeros + across_registers(at.load(first + row * pitch) * 0, kAdd);
    });
  }
  return !any(is_nan(zeros));
}

template <class T, bool kIsPlain>
NL_INLINE T score_row(QueryMasks<T> masks, Softening<T> soft, T* scores, T* tanhs) {
  using R = Register<T>;
  constexpr double kHidden = -R::infinity;
  const T slope = kIsPlain || soft.cap == 0 ? 0 : soft.rate / soft.cap;
  R highest = -R::largest;
  const auto visit = [&](auto at) NL_LAMBDA {
    using V = typename decltype(at)::Vector;
    V z = V::load(scores + at.offset), t = 0;
    if constexpr (!kIsPlain) {
      if (soft.cap != 0) {
        t = with_sign_of(tanh_of_magnitude(z * slope), z);
        z = t * soft.cap;
      } else if (!soft.is_rate_late) {
        z = z * soft.rate;
      }
      if (masks.bias) {
        V bias = at.load(masks.bias);
        z = select(bias == kHidden, bias, z + bias);
      }
      if (masks.visible) z = where_bit<V>(masks.visible, at.offset, z, kHidden);
    }
    if constexpr (at.is_ragged) {
      z = select(lane_numbers<V>(std::make_integer_sequence<int, V::size>()) < T(at.count), z,
                 kHidden);
    }
    if (!kIsPlain && tanhs) select(z == kHidden, 0, t).store(tanhs + at.offset);
    if (!kIsPlain || at.is_ragged) z.store(scores + at.offset);
    // A NaN need not arrive here, since its weight is NaN in any case.
    highest = max(highest, across_registers(z, kMax));
  };
  int64_t at = masks.keys.begin;
  const int64_t end = masks.keys.end;
  for (; at + Vec<T>::size <= end; at += Vec<T>::size) visit(Place<Vec<T>, false>{at, 0});
  for (; at < end; at += R::size) visit(Place<R, true>{at, end - at});
  return total<T>(highest, kMax);
}

template <class T>
void score(const ScoreRows<T>& given, const Softening<T>& softening, T* maxima) {
  const ScoreRows<T> s = given;
  const Softening<T> soft = softening;
  for (int64_t row = 0; row < s.rows; ++row) {
    const int64_t first = row * kScorePitch<T>;
    T *scores = s.scores + first, *tanhs = s.tanhs ? s.tanhs + first : nullptr;
    maxima[row] = soft.is_rate_late && !s.masks[row].visible
                      ? score_row<T, true>(s.masks[row], soft, scores, tanhs)
                      : score_row<T, false>(s.masks[row], soft, scores, tanhs);
  }
}

/// 2^-shift e^(rate d) for d <= 0, or 0 where that would be subnormal. It is exp_nonpositive() with
/// a shift that is not known when compiling.
template <class T>
struct Decay {
  T rate, lowest, rounding;

  NL_INLINE explicit Decay(Softening<T> soft) : rate(soft.late_rate) {
    const int bias = Register<T>::max_exponent - soft.shift;
    lowest = -bias * std::numbers::ln2;
    rounding = kRoundingShift<Register<T>> + bias;
  }
  template <class V>
  NL_INLINE V operator()(V d) const {
    V t = max(d * rate, lowest);
    V biased = fma(t, std::numbers::log2e, rounding), n = biased - rounding;
    V r = V::is_single && kFastFma ? fma(n, -std::numbers::ln2, t)
                                   : fma(n, -kLn2Low<V>, fma(n, -kLn2High<V>, t));
    return Exponential<V>(n, r).mantissa() * bits_left(biased, V::fraction_bits);
  }
};

template <bool kIsBackward, class T>
NL_INLINE void weigh_rows(ScoreRows<T> s, Decay<T> decay, const T* maxima, T* sums, T* weighted) {
  using R = Register<T>;
  for (int64_t row = 0; row < s.rows; ++row) {
    const QueryMasks<T> masks = s.masks[row];
    const T highest = maxima[row];
    T* scores = s.scores + row * kScorePitch<T>;
    T* gradients = kIsBackward ? s.gradients + row * kScorePitch<T> : nullptr;
    R sum = 0, weighted_sum = 0;
    for_each_whole<T>(masks.keys, [&](auto at) NL_LAMBDA {
      using V = typename decltype(at)::Vector;
      V p = decay(at.load(scores) - highest);
      add_in_order(sum, p);
      if constexpr (kIsBackward) {
        V dp = select(p == 0, 0, at.load(gradients));
        if (masks.kept) dp = bits_and(dp, lanes_of_bits<V>(masks.kept, at.offset));
        at.store(gradients, dp);
        add_in_order(weighted_sum, p * dp);
      }
      if (masks.kept) p = where_bit<V>(masks.kept, at.offset, p, kIsBackward ? -p : V(0));
      at.store(scores, p);
    });
    sums[row] = total<T>(sum, kAdd);
    if constexpr (kIsBackward) {
      weighted[row] = total<T>(weighted_sum, kAdd);
    } else {
      pad_with_zeros(scores, masks.keys, s.padded);
    }
  }
}

template <class T>
void weigh(const ScoreRows<T>& s, const Softening<T>& soft, const T* maxima, T* sums) {
  weigh_rows<false, T>(s, Decay<T>(soft), maxima, sums, nullptr);
}

template <class T>
void weigh_gradients(const ScoreRows<T>& s, const Softening<T>& soft, const T* maxima, T* sums,
                     T* weighted_sums) {
  weigh_rows<true, T>(s, Decay<T>(soft), maxima, sums, weighted_sums);
}

template <class T>
void differentiate(const ScoreRows<T>& given, const Normalizing<T>* normalizing) {
  const ScoreRows<T> s = given;
  for (int64_t row = 0; row < s.rows; ++row) {
    const KeyRange keys = s.masks[row].keys;
    const Normalizing<T> own = normalizing[row];
    const int64_t first = row * kScorePitch<T>;
    T *weights = s.scores + first, *gradients = s.gradients + first;
    for_each_whole<T>(keys, [&](auto at) NL_LAMBDA {
      using V = typename decltype(at)::Vector;
      V p = at.load(weights) * own.factor;
      at.store(gradients, abs(p) * (at.load(gradients) - own.mean_gradient));
      at.store(weights, max(p, 0));
    });
    if (own.dbias) {
      T* dbias = own.dbias + keys.begin;
      for_each_place<Vec<T>>(keys.end - keys.begin, [&](auto at) NL_LAMBDA {
        at.store(dbias, at.load(dbias) + at.load(gradients + keys.begin));
      });
    }
    if (s.tanhs) {
      for_each_whole<T>(keys, [&](auto at) NL_LAMBDA {
        auto t = at.load(s.tanhs + first);
        at.store(gradients, at.load(gradients) * fma(-t, t, 1));
      });
    }
    pad_with_zeros(weights, keys, s.padded);
    pad_with_zeros(gradients, keys, s.padded);
  }
}

template <class T>
constexpr AttentionKernels<T> kKernels = {hides_any, are_finite,      score,
                                          weigh,     weigh_gradients, differentiate};

}  // namespace

extern constinit const cpu::AttentionKernels<float> attention_float32 = kKernels<float>;
extern constinit const cpu::AttentionKernels<double> attention_float64 = kKernels<double>;

}  // namespace nonlin::NL_ISA
