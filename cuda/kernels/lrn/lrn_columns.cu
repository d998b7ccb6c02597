// The usual LRN: across channels, with a short window that has the element in its middle. A thread
// takes a run of channels with the margins of their windows, all in registers.
#include "cuda/kernels/lrn/lrn.h"
#include "cuda/kernels/quick_divisor.h"
#include "simd/estimates.h"

namespace nonlin::cuda {
namespace {

constexpr int kMostReach = 3;
/// A thread's channels, where they are not adjacent.
constexpr int kRun = 16;
/// With fewer elements inside the channels, a warp's accesses would be scattered.
constexpr int64_t kLeastInner = 16;

struct Columns {
  LrnProblem problem;
  int channels, inner, runs;
  /// The bytes from one channel to the next.
  int step;
  unsigned threads;
  QuickDivisor by_inner, by_runs;
  LrnConstants<float> constants;
};

/// base^-beta, in two factors that are normal if the base is. In float32 beta is 3/4, and the
/// estimates cost at most 7 of the 16 ULP.
template <class S>
struct Decay {
  float first, second;

  NL_DEVICE Decay(float base, float beta) {
    if constexpr (kIsHalf<S>) {
      first = second = estimate::exp2(-0.5f * beta * estimate::log2(base));
    } else {
      first = estimate::inverse_sqrt(base), second = estimate::sqrt(first);
    }
  }
  NL_DEVICE float times(float x) const {
    return kIsHalf<S> ? x * first * second : x * (first * second);
  }
};

/// A thread's run. With `kAdjacent` it is one pack, and otherwise its channels are `inner` apart.
template <class S, bool kAdjacent>
class ColumnRun {
 public:
  static constexpr int length = kAdjacent ? kPackWidth<S> : kRun;

  NL_DEVICE ColumnRun(const Columns& columns, unsigned thread) : columns_(columns) {
    const unsigned run = kAdjacent ? thread : columns.by_inner.quotient(thread);
    const unsigned outer = columns.by_runs.quotient(run);
    channel_ = (run - outer * columns.runs) * length;
    first_ = (int64_t(outer) * columns.channels + channel_) * columns.inner +
             (thread - run * columns.inner);
  }

  /// For a place that is known at compile time, this takes one comparison or none.
  NL_DEVICE bool has(int place) const {
    return place >= 0 ? place < columns_.channels - channel_
                      : channel_ >= (length - 1 - place) / length * length;
  }

  /// With a margin on each side, which is 0 past the ends.
  template <int kCount>
  NL_DEVICE void load(const void* array, float (&values)[kCount]) const {
    constexpr int kMargin = (kCount - length) / 2;
    const S* first = static_cast<const S*>(array) + first_;
    if constexpr (kAdjacent) {
      constexpr int kAround = (kMargin + length - 1) / length;
#pragma unroll
      for (int place = -kAround * length; place <= kAround * length; place += length) {
        Vec<float> items[length];
        (has(place) ? Pack<S>::load(first + place) : Pack<S>{}).unpack(items);
#pragma unroll
        for (int i = 0; i < length; ++i) {
          if (unsigned(kMargin + place + i) < kCount) values[kMargin + place + i] = items[i].r[0];
        }
      }
    } else {
      using Bits = std::conditional_t<kIsHalf<S>, uint16_t, uint32_t>;
      Bits items[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        items[i] = has(i - kMargin) ? *reinterpret_cast<const Bits*>(at(first, i - kMargin)) : 0;
      }
      __syncwarp();  // Or the compiler would have the last loads wait for the first.
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        S item;
        memcpy(static_cast<void*>(&item), &items[i], sizeof item);
        values[i] = convert<float>(item);
      }
    }
  }

  NL_DEVICE void store(const Vec<float> (&results)[length]) const {
    S* first = static_cast<S*>(columns_.problem.out) + first_;
    if constexpr (kAdjacent) {
      Pack<S>::of(results).store(first);
    } else {
#pragma unroll
      for (int i = 0; i < length; ++i) {
        if (has(i)) *reinterpret_cast<S*>(at(first, i)) = convert<S>(results[i].r[0]);
      }
    }
    float zero = 0;
#pragma unroll
    for (int i = 0; i < length; ++i) zero = fmaf(results[i].r[0], 0, zero);
    columns_.problem.check_finite(Vec<float>::of(zero));
  }

 private:
  NL_DEVICE char* at(const S* first, int place) const {
    return const_cast<char*>(reinterpret_cast<const char*>(first)) + int64_t(place) * columns_.step;
  }

  const Columns& columns_;
  int channel_;
  int64_t first_;
};

/// Of the window that starts at `x`.
template <int kReach>
NL_DEVICE float base_of(const Columns& columns, const float* x) {
  float squares = x[0] * x[0];
#pragma unroll
  for (int tap = 1; tap <= 2 * kReach; ++tap) squares = fmaf(x[tap], x[tap], squares);
  return columns.constants.base(Vec<float>::of(squares)).r[0];
}

template <class S, int kReach, bool kAdjacent>
__global__ void __launch_bounds__(kThreads, 4)
    forward_columns(const __grid_constant__ Columns columns) {
  using Run = ColumnRun<S, kAdjacent>;
  if (first_item() >= columns.threads) return;
  const Run run(columns, unsigned(first_item()));
  float x[Run::length + 2 * kReach];
  run.load(columns.problem.x, x);
  Vec<float> y[Run::length];
#pragma unroll
  for (int i = 0; i < Run::length; ++i) {
    y[i] = Vec<float>::of(
        Decay<S>(base_of<kReach>(columns, x + i), columns.constants.beta).times(x[i + kReach]));
  }
  run.store(y);
}

template <class S, int kReach, bool kAdjacent>
__global__ void __launch_bounds__(kThreads, 2)
    backward_columns(const __grid_constant__ Columns columns) {
  using Run = ColumnRun<S, kAdjacent>;
  if (first_item() >= columns.threads) return;
  const Run run(columns, unsigned(first_item()));
  constexpr int kHolders = Run::length + 2 * kReach;
  float x[kHolders + 2 * kReach], own[kHolders], shared[kHolders];
  run.load(columns.problem.x, x);
  run.load(columns.problem.dy, own);
#pragma unroll
  for (int i = 0; i < kHolders; ++i) {
    const float base = base_of<kReach>(columns, x + i), root = estimate::inverse_sqrt(base);
    own[i] = Decay<S>(base, columns.constants.beta).times(own[i]);
    shared[i] = run.has(i - kReach)
                    ? own[i] * (float(LrnConstants<float>::lift) * root * root) * x[i + kReach]
                    : 0;
  }
  Vec<float> dx[Run::length];
#pragma unroll
  for (int i = 0; i < Run::length; ++i) {
    float sum = shared[i];
#pragma unroll
    for (int tap = 1; tap <= 2 * kReach; ++tap) sum += shared[i + tap];
    dx[i] =
        Vec<float>::of(fmaf(x[i + 2 * kReach] * sum, columns.constants.factor, own[i + kReach]));
  }
  run.store(dx);
}

template <class S, bool kAdjacent, int kReach = 1>
void launch(const Queue& queue, const Columns& columns, int64_t reach) {
  if (reach == kReach) {
    queue.launch(columns.problem.dy ? backward_columns<S, kReach, kAdjacent>
                                    : forward_columns<S, kReach, kAdjacent>,
                 grid_for(columns.threads), columns);
  } else if constexpr (kReach < kMostReach) {
    launch<S, kAdjacent, kReach + 1>(queue, columns, reach);
  }
}

}  // namespace

bool lrn_in_columns(const Queue& queue, const LrnProblem& problem) {
  const auto [channels, before, after] = problem.first;
  const int width = kPackBytes / item_size(problem.dtype);
  const bool is_adjacent =
      problem.inner == 1 && channels % width == 0 &&
      (uintptr_t(problem.x) | uintptr_t(problem.dy) | uintptr_t(problem.out)) % kPackBytes == 0;
  const int64_t runs = ceil_div(channels, is_adjacent ? width : kRun),
                threads = problem.outer * runs * problem.inner;
  const int64_t step = problem.inner * item_size(problem.dtype);
  const bool has_quick_power = is_half(problem.dtype)
                                   ? std::abs(problem.beta) <= 1 && problem.beta != 0
                                   : problem.dtype == DType::float32 && problem.beta == 0.75;
  if (!has_quick_power || problem.second.length > 1 || before != after || before < 1 ||
      before > kMostReach || !(is_adjacent || problem.inner >= kLeastInner) ||
      std::max({threads, 2 * channels, step}) > QuickDivisor::kLargest) {
    return false;
  }
  const Columns columns{problem,
                        int(channels),
                        int(problem.inner),
                        int(runs),
                        int(step),
                        unsigned(threads),
                        QuickDivisor(problem.inner),
                        QuickDivisor(runs),
                        problem.constants<float>()};
  with_float_type(problem.dtype, [&, reach = before]<class S>(S) {
    if constexpr (sizeof(S) < 8)
      (is_adjacent ? launch<S, true> : launch<S, false>)(queue, columns, reach);
  });
  return true;
}

}  // namespace nonlin::cuda
