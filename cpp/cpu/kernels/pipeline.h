// Takes a tile's rows through the three stages of a function over rows.
//
// A stage is built from a sweep. Maximum and Sums visit(cursor) along it, Result gives the
// value(cursor), and each then has to finish(). So that no stage waits for a reduction, short rows
// go through each stage in batches. For the others one loop works on three sweeps at once, each in
// another stage, which also overlaps the loads, the arithmetic and the stores.
#pragma once

#include "cpu/kernels/sweeps.h"

namespace nonlin::NL_ISA {

/// Enough short rows that their reductions overlap, and few enough to stay in the first-level
/// cache.
inline constexpr int64_t kBatchElements = 1024;

/// What a sweep calls between the blocks of a stage's terms.
template <class Stage>
NL_INLINE auto carry_of(Stage& stage) {
  if constexpr (requires { stage.totals[0].carry(); }) {
    return [&]() NL_LAMBDA { stage.carry(); };
  } else {
    return kNothing;
  }
}

template <class Stage>
NL_INLINE void run_alone(Stage stage) {
  stage.start();
  stage.sweep.for_each([&](auto position) NL_LAMBDA { stage.visit(stage.sweep.cursor(position)); },
                       carry_of(stage));
  stage.finish();
}

template <class Function, class Sweep>
struct Stages {
  using Maximum = typename Function::template Maximum<Sweep>;
  using Sums = typename Function::template Sums<Sweep>;
  using Result = typename Function::template Result<Sweep>;

  static NL_INLINE void run_result(Function f, Sweep sweep) {
    Result result{f, sweep};
    result.finish();
    if constexpr (Function::has_result) {
      if (!sweep.tile.out) return;
      const auto value = [&](auto at) NL_LAMBDA { return result.value(at); };
      if constexpr (requires { sweep.fill_aligned(sweep.tile.out, value, true); }) {
        sweep.fill_aligned(sweep.tile.out, value, Function::may_repeat);
      } else {
        sweep.fill(f.stored(sweep.tile.out), value, kNothing, kNothing);
      }
    }
  }
};

/// Each stage is `lag` sweeps behind the one before. It starts after the first `lag` sweeps' sums
/// and twice as many maxima, and ends with the last sweep's sums.
template <class Function, class Make>
NL_INLINE void run_overlapped(Function f, int64_t count, int64_t lag, Make make) {
  using S = Stages<Function, decltype(make(0, 0))>;
  for (int64_t i = lag; i < count; ++i) {
    // In the end there is no later sweep, and one is looked at again.
    typename S::Maximum maximum{f.op, make(i + lag < count ? i + lag : i, 0)};
    typename S::Sums sums{f.op, make(i, i & (lag - 1))};
    typename S::Result result{f, make(i - lag, i & (lag - 1))};
    result.finish(), maximum.start(), sums.start();
    // The result comes before the sums, which overwrite what was kept for it.
    result.sweep.fill(
        f.stored(sums.sweep.tile.out), [&](auto at) NL_LAMBDA { return result.value(at); },
        [&](auto position) NL_LAMBDA {
          maximum.visit(maximum.sweep.cursor(position));
          sums.visit(sums.sweep.cursor(position));
        },
        carry_of(sums));
    maximum.finish();
    sums.finish();
  }
}

/// Runs each stage over `batch` sweeps before the next, unless the stages may overlap.
/// `make(i, slot)` gives sweep i, with what it keeps in that slot.
template <bool kMayOverlap = false, class Function, class Make>
NL_INLINE void run_in_batches(Function f, int64_t count, int64_t batch, Make make) {
  using S = Stages<Function, decltype(make(0, 0))>;
  const auto& tile = make(0, 0).tile;
  // Its first and last steps are those of a batch, so that they are compiled once. A short sweep's
  // reduction has to wait behind another.
  const int64_t lag = batch > 2 ? 2 : 1;
  const bool overlaps = kMayOverlap && count >= 2 * lag && tile.does_sums && tile.out;
  for (int64_t first = 0, end; first < count; first = end) {
    end = overlaps ? lag : first + batch < count ? first + batch : count;
    if constexpr (Function::has_sums_stage) {
      const int64_t maxima_end = Function::kTraits.needs_max ? end + overlaps * lag : first;
      for (int64_t i = first; tile.does_sums && i < maxima_end; ++i)
        run_alone(typename S::Maximum{f.op, make(i, 0)});
      for (int64_t i = first; tile.does_sums && i < end; ++i)
        run_alone(typename S::Sums{f.op, make(i, i - first)});
    }
    if constexpr (kMayOverlap) {
      if (overlaps) run_overlapped(f, count, lag, make), first = count - lag, end = count;
    }
    if constexpr (Function::has_result_stage) {
      for (int64_t i = first; tile.does_result && i < end; ++i)
        S::run_result(f, make(i, overlaps ? i & (lag - 1) : i - first));
    }
  }
}

/// Each kind of sweep is a function of its own, which keeps rare ones out of the others' registers
/// and the compiler's time short. The op is made here, so that its vectors are known to be uniform.
template <class Function, class T>
__attribute__((noinline)) void out_of_line(const Params& params, const cpu::RowTile<T>& given,
                                           auto run) {
  auto op = make_op<typename Function::Op>(params);
  cpu::RowTile<T> tile = given;  // A copy, which the stores cannot alias.
  run(Function{op, params}, tile);
}

/// The room that what a sweep keeps takes, if it moves so far along at a time.
template <class V>
NL_INLINE int64_t kept_room(int64_t length, int64_t step) {
  return (length + step - 1) / step * V::size;
}

}  // namespace nonlin::NL_ISA
