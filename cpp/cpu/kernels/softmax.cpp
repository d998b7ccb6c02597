// Each function is three stages, as pipeline.h describes: the maximum, the sums and the result.
#include "cpu/kernels/softmax.h"

#include "cpu/kernels/pipeline.h"
#include "math/exp.h"
#include "math/log.h"

namespace nonlin::NL_ISA {
namespace {

using namespace cpu;

/// 2^kShift e^t for t <= 0. What would be subnormal may be 0.
template <int kShift = 0, class V>
NL_INLINE V decay(V t) {
  if constexpr (V::has_exponent_instructions) {
    // Masked and padded lanes must not underflow, which takes Intel's cores 300 cycles.
    Scaled<V> parts = exponential(t).scaled();
    if constexpr (kShift != 0) parts.exponent = parts.exponent + kShift;
    return parts.value_unless_below(t, -(V::max_exponent - 1 + kShift) * std::numbers::ln2);
  } else {
    // The bias rides along with the rounding, so that a shift gives 2^n, or 0 at the lowest n.
    constexpr double kBias = V::max_exponent + kShift, kRounding = kRoundingShift<V> + kBias;
    V above = max(t, -kBias * std::numbers::ln2);
    V biased = fma(above, std::numbers::log2e, kRounding), n = biased - kRounding;
    // A float is so near ln 2 that one step costs 0.03 n ULP, which the bounds have room for.
    V r = V::is_single && kFastFma ? fma(n, -std::numbers::ln2, above)
                                   : fma(n, -kLn2Low<V>, fma(n, -kLn2High<V>, above));
    return Exponential<V>(n, r).mantissa() * bits_left(biased, V::fraction_bits);
  }
}

/// Keeps the memory busy while the core is: with later inputs, and with this spot's result.
template <class At, class T>
NL_INLINE void fetch_ahead(At at, const RowTile<T>& tile) {
  if (tile.ahead == 0) return;
  at.prefetch(tile.x + tile.ahead);
  if (tile.out && !tile.stream) at.prefetch(tile.out);
}

template <class At, class T>
NL_INLINE Vec<T> exponential_at(At at, const RowTile<T>& tile, Vec<T> highest) {
  return tile.exps ? Vec<T>::load(tile.exps + at.kept) : decay(at.load(tile.x) - highest);
}

/// A class's coefficient in a loss, and 0 past the row's end.
template <class At, class T>
NL_INLINE Vec<T> coefficient_at(At at, const RowTile<T>& tile) {
  using V = Vec<T>;
  V share = tile.other ? fma(at.load(tile.other), tile.keep, tile.spread) : V(tile.spread);
  return tile.weights ? share * at.load(tile.weights) : at.cut(share);
}

template <class Sweep, class V = typename Sweep::V>
struct Highest {
  Sweep sweep;
  /// Short of -infinity, so that a row of nothing else has exponentials of 0, and not NaN.
  V highest = -V::largest;

  NL_INLINE void visit(auto at) { highest = max(at.load(sweep.tile.x, -V::infinity), highest); }
  NL_INLINE void finish() { sweep.put_max(kHighest, highest); }
};

template <class Sweep>
struct NoHighest {
  Sweep sweep;

  NL_INLINE void visit(auto) {}
  NL_INLINE void finish() {}
};

struct FromHighest {
  /// The registers in a row of a bundle. Each costs a rounding, which longer rows compensate.
  static constexpr int kMostBundled = 8;
  template <class Sweep>
  using First = Highest<Sweep>;
};

struct Softmax : FromHighest {
  template <class Sweep, class V = typename Sweep::V>
  struct Sums {
    Sweep sweep;
    V highest = sweep.get(kHighest);
    typename Sweep::Total sum{};

    NL_INLINE void visit(auto at) {
      fetch_ahead(at, sweep.tile);
      V e = decay(at.load(sweep.tile.x, -V::infinity) - highest);
      if (sweep.tile.exps) e.store(sweep.tile.exps + at.kept);
      sum.add(e);
    }
    NL_INLINE void finish() { sweep.put_sum(kRest, sum); }
  };

  template <class Sweep, class V = typename Sweep::V>
  struct Result {
    Sweep sweep;
    /// Any other row's sum is at least 1.
    V scale = 1 / max(sweep.get(kRest), sweep.tile.safe ? 0.5 : 0);

    NL_INLINE V value(auto at) {
      return exponential_at(at, sweep.tile, sweep.get(kHighest)) * scale;
    }
  };
};

/// Counts the largest entries apart, since adding their 1 would round a tiny rest away.
template <bool kWithClasses>
struct LogSums : FromHighest {
  template <class Sweep, class V = typename Sweep::V>
  struct Sums {
    Sweep sweep;
    V highest = sweep.get(kHighest);
    typename Sweep::Total tops{}, rest{}, mass{}, gap{};

    NL_INLINE void visit(auto at) {
      fetch_ahead(at, sweep.tile);
      V t = at.load(sweep.tile.x, -V::infinity) - highest;
      V e = decay<kRestShift>(t);
      if (sweep.tile.exps) (e * (1 / kRestScale)).store(sweep.tile.exps + at.kept);
      tops.add(select(t == 0, V(1), 0));
      rest.add(select(t == 0, 0, e));
      if constexpr (kWithClasses) {
        V coefficient = coefficient_at(at, sweep.tile);
        mass.add(coefficient);
        gap.add(select(coefficient == 0, 0, coefficient * -t));
      }
    }
    NL_INLINE void finish() {
      sweep.put_sum(kTops, tops);
      sweep.put_sum(kRest, rest);
      if constexpr (kWithClasses) {
        sweep.put_sum(kMass, mass);
        sweep.put_sum(kGap, gap);
      }
    }
  };
};

struct LogSoftmax : LogSums<false> {
  template <class Sweep, class V = typename Sweep::V>
  struct Result {
    Sweep sweep;
    V highest = sweep.get(kHighest);
    V others = fma(sweep.get(kRest), 1 / kRestScale, sweep.get(kTops) - 1);
    V log_sum = log1p(max(others, sweep.tile.safe ? 0 : -1));

    NL_INLINE V value(auto at) { return (at.load(sweep.tile.x) - highest) - log_sum; }
  };
};

/// The caller adds the label's own term to the gradient.
template <bool kWithClasses>
struct Loss : LogSums<kWithClasses> {
  static constexpr bool pauses_before_result = true;

  template <class Sweep, class V = typename Sweep::V>
  struct Result {
    Sweep sweep;
    V highest = sweep.get(kHighest), scale = sweep.get(kScale), slope = sweep.get(kSlope);

    NL_INLINE V value(auto at) {
      V gradient = select(scale == 0, 0, exponential_at(at, sweep.tile, highest) * scale);
      return kWithClasses ? fma(-slope, coefficient_at(at, sweep.tile), gradient) : gradient;
    }
  };
};

template <bool kLog>
struct Backward {
  /// With so little arithmetic, overlapping the loads and the stores pays sooner.
  static constexpr int kMostBundled = 4;
  template <class Sweep>
  using First = NoHighest<Sweep>;

  template <class Sweep, class V = typename Sweep::V>
  struct Sums {
    static constexpr double kDead = kLog ? -V::infinity : 0;
    Sweep sweep;
    typename Sweep::Total sum{}, live{};

    NL_INLINE void visit(auto at) {
      const auto& tile = sweep.tile;
      if (Sweep::is_strided) fetch_ahead(at, tile), at.prefetch(tile.other + tile.ahead);
      sum.add(kLog ? at.load(tile.other) : at.load(tile.other) * at.load(tile.x));
      if (tile.safe) live.add(select(at.load(tile.x, kDead) == kDead, V(0), 1));
    }
    NL_INLINE void finish() {
      sweep.put_sum(kMass, sum);
      if (sweep.tile.safe) sweep.put_sum(kTops, live);
    }
  };

  template <class Sweep, class V = typename Sweep::V>
  struct Result {
    Sweep sweep;
    V sum = sweep.get(kMass);

    NL_INLINE V value(auto at) {
      V y = at.load(sweep.tile.x), dy = at.load(sweep.tile.other);
      V dx = kLog ? fma(-exp(y), sum, dy) : y * (dy - sum);
      return sweep.tile.safe ? select(sweep.get(kTops) == 0, 0, dx) : dx;
    }
  };
};

struct Sum {
  static constexpr int kMostBundled = 8;
  static constexpr bool pauses_before_result = true;
  template <class Sweep>
  using First = NoHighest<Sweep>;

  template <class Sweep>
  struct Sums {
    Sweep sweep;
    typename Sweep::Total sum{};

    NL_INLINE void visit(auto at) { sum.add(at.load(sweep.tile.x)); }
    NL_INLINE void finish() { sweep.put_sum(kMass, sum); }
  };

  template <class Sweep>
  struct Result {
    Sweep sweep;

    NL_INLINE typename Sweep::V value(auto) { return sweep.get(kMass); }
  };
};

template <class T>
constexpr SoftmaxKernels<T> kKernels = {
    .softmax = run_stages<Softmax>,
    .log_softmax = run_stages<LogSoftmax>,
    .softmax_backward = run_stages<Backward<false>>,
    .log_softmax_backward = run_stages<Backward<true>>,
    .label_loss = run_stages<Loss<false>>,
    .class_loss = run_stages<Loss<true>>,
    .sum = run_stages<Sum>,
};

}  // namespace

extern constinit const cpu::SoftmaxKernels<float> softmax_float32 = kKernels<float>;
extern constinit const cpu::SoftmaxKernels<double> softmax_float64 = kKernels<double>;

}  // namespace nonlin::NL_ISA
