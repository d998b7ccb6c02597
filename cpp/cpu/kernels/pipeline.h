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
        sweep.fill(sweep.tile.out, value, kNothing, kNothing);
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
        sums.sweep.tile.out, [&](auto at) NL_LAMBDA { return result.value(at); },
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

/// Many rows side by side, with little to compute: goes along memory through all the sweeps, a
/// block of places at a time. Sweep by sweep, each place would be a stream of its own, and streams
/// that are a power of two apart evict each other. The bits are the same.
template <class Function, class Make>
NL_INLINE void run_along_memory(Function f, int64_t count, Make make) {
  using S = Stages<Function, decltype(make(0, 0))>;
  constexpr int64_t kSweeps = 64;
  const auto& tile = make(0, 0).tile;
  // A narrow tile fetches its result during the sums, and the next tile during the result.
  const int64_t next = tile.line_room ? tile.length * tile.stride : 0;
  decltype(S::Sums::totals) totals[kSweeps];
  for (int64_t first = 0; first < count; first += kSweeps) {
    const auto for_each_piece = [&](int64_t places, auto visit) NL_LAMBDA {
      for (int64_t begin = 0; begin < tile.length; begin += places) {
        const int64_t end = begin + places < tile.length ? begin + places : tile.length;
        for (int64_t i = 0; i < kSweeps && first + i < count; ++i) {
          const auto sweep = make(first + i, 0);
          const auto for_each_place = [&](auto take) NL_LAMBDA {
            for (int64_t at = begin; at < end; ++at)
              take(sweep.cursor(Position<Fit::whole>{at, 1}));
          };
          visit(sweep, for_each_place, totals[i], begin == 0, end == tile.length);
        }
      }
    };
    for_each_piece(kPlainTerms, [&](auto sweep, auto for_each_place, auto& so_far, bool is_first,
                                    bool is_last) NL_LAMBDA {
      typename S::Sums sums{f.op, sweep};
      sums.start();
      for_each_place([&](auto at) NL_LAMBDA {
        if (next) at.prefetch(tile.out);
        sums.visit(at);
      });
      sums.for_each([&](int i) NL_LAMBDA {
        auto& own = sums.totals[i];
        if (!is_first) own.sum = so_far[i].sum, own.lost = so_far[i].lost;
        if (!is_last) own.carry(), so_far[i].sum = own.sum, so_far[i].lost = own.lost;
      });
      if (is_last) sums.finish();
    });
    for_each_piece(4, [&](auto sweep, auto for_each_place, auto&, bool, bool) NL_LAMBDA {
      typename S::Result result{f, sweep};
      for_each_place([&](auto at) NL_LAMBDA {
        if (next) at.prefetch(tile.x + next);
        if (next && tile.other) at.prefetch(tile.other + next);
        at.store(tile.out, result.value(at));
      });
    });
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

template <class Function, class T>
NL_INLINE void run_columns(const Params& params, const cpu::RowTile<T>& given) {
  using V = typename Function::V;
  using Tile = cpu::RowTile<T>;
  if (given.line_room && 2 * given.line_room <= V::size) {
    return out_of_line<Function>(params, given, [](Function f, Tile& tile) NL_LAMBDA {
      run_in_batches(f, 1, 1, [&](int64_t, int64_t) NL_LAMBDA {
        return FoldedColumns<V>{tile, V::size / tile.line_room};
      });
    });
  }
  // Where the inputs stay as they are, a last whole vector can take some rows a second time.
  const int64_t last = given.rows - V::size;
  const bool repeats = Function::may_repeat && last > 0 &&
                       (!given.out || (given.out != given.x && given.out != given.other));
  const int64_t whole = (given.rows + (repeats ? V::size - 1 : 0)) / V::size;
  out_of_line<Function>(params, given, [=](Function f, Tile& tile) NL_LAMBDA {
    const int64_t each = kept_room<V>(tile.length, 1);
    const auto sweep = [&](int64_t i, int64_t slot) NL_LAMBDA {
      return Columns<V, false>{tile, i * V::size < last ? i * V::size : last, slot * each};
    };
    if constexpr (Function::may_go_along_memory) {
      if (tile.length >= 6 && tile.does_sums && tile.out) {
        tile.prefetch_distance = 0;
        return run_along_memory(f, whole, sweep);
      }
    }
    run_in_batches<Function::overlaps>(f, whole, 1, sweep);
  });
  if (whole * V::size >= given.rows) return;
  out_of_line<Function>(params, given, [=](Function f, Tile& tile) NL_LAMBDA {
    run_in_batches(f, 1, 1, [&](int64_t, int64_t) NL_LAMBDA {
      return Columns<V, true>{tile, whole * V::size, 0};
    });
  });
}

template <class Function, bool kFitOne, class T>
NL_INLINE void run_bundles(const Params& params, const cpu::RowTile<T>& given) {
  using V = typename Function::V;
  out_of_line<Function>(params, given, [](Function f, cpu::RowTile<T>& tile) NL_LAMBDA {
    const int64_t whole = tile.rows / V::registers, count = whole + tile.rows % V::registers;
    const int64_t each = kFitOne ? V::size : kept_room<V>(tile.length, V::width);
    Register<T> ends[kBatchSums] = {0, 0};
    const auto sweep = [&](int64_t i, int64_t slot) NL_LAMBDA {
      const int64_t first_row = i < whole ? i * V::registers : whole * (V::registers - 1) + i;
      return RowBundle<V, kFitOne>{{ends}, tile, first_row, i < whole, slot * each};
    };
    run_in_batches(f, count, 1 + kBatchElements / each, sweep);
    if constexpr (Function::adds_to_batch) sweep(0, 0).add_ends();
  });
}

template <class Function, Fit kEnd, bool kAligns, class T>
NL_INLINE void run_single_rows(const Params& params, const cpu::RowTile<T>& given) {
  using V = typename Function::V;
  out_of_line<Function>(params, given, [](Function f, cpu::RowTile<T>& tile) NL_LAMBDA {
    const int64_t each = kept_room<V>(tile.length, V::size);
    V ends[kBatchSums] = {0, 0};
    const auto sweep = [&](int64_t i, int64_t slot) NL_LAMBDA {
      return SingleRow<V, kEnd, kAligns>{{ends}, tile, i, slot * each};
    };
    run_in_batches<Function::overlaps>(f, tile.rows, 1 + kBatchElements / (each + 1), sweep);
    if constexpr (Function::adds_to_batch) sweep(0, 0).add_ends();
  });
}

template <class Wide, class T>
NL_INLINE void run_stages(const Params& params, const cpu::RowTile<T>& given) {
  using Function = typename Wide::ForLongSweeps;
  using V = typename Function::V;
  if constexpr (Wide::has_columns) {
    if (given.columns) return run_columns<Function>(params, given);
  }
  if constexpr (!Wide::kIsTuned) {
    run_single_rows<Function, Fit::ragged, false>(params, given);
  } else if (given.length <= V::width) {
    run_bundles<Wide, true>(params, given);
  } else if (given.length <= Wide::kMaxBundled * V::width) {
    run_bundles<Wide, false>(params, given);
  } else if (!Wide::has_sums_stage && given.length < kLeastAligned && !given.stream) {
    run_single_rows<Function, Fit::overlapping, Wide::has_sums_stage>(params, given);
  } else {
    run_single_rows<Function, Fit::overlapping, true>(params, given);
  }
}

}  // namespace nonlin::NL_ISA
