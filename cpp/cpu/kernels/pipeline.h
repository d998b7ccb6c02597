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

template <class Stage>
NL_INLINE void run_alone(Stage stage) {
  stage.sweep.for_each([&](auto position) NL_LAMBDA { stage.visit(stage.sweep.cursor(position)); });
  stage.finish();
}

template <class Function, class Sweep>
struct Stages {
  using Maximum = typename Function::template Maximum<Sweep>;
  using Sums = typename Function::template Sums<Sweep>;
  using Result = typename Function::template Result<Sweep>;

  static NL_INLINE void run_result(Function f, Sweep sweep) {
    Result result{f.op, sweep};
    result.finish();
    if constexpr (Function::has_result) {
      if (sweep.tile.out)
        sweep.fill(sweep.tile.out, [&](auto at) NL_LAMBDA { return result.value(at); });
    }
  }
};

/// From the first sweep's sums and the second's maximum, up to the last one's sums.
template <class Function, class Make>
NL_INLINE void run_overlapped(Function f, int64_t count, Make make) {
  using S = Stages<Function, decltype(make(0, 0))>;
  for (int64_t i = 1; i < count; ++i) {
    // The last time, there is no later sweep, and one is looked at again.
    typename S::Maximum maximum{f.op, make(i + 1 < count ? i + 1 : i, 0)};
    typename S::Sums sums{f.op, make(i, 0)};
    typename S::Result result{f.op, make(i - 1, 0)};
    result.finish();
    sums.sweep.for_each([&](auto position) NL_LAMBDA {
      maximum.visit(maximum.sweep.cursor(position));
      // This comes before the sums, which overwrite what was kept for it.
      auto at = result.sweep.cursor(position);
      at.store(sums.sweep.tile.out, result.value(at));
      sums.visit(sums.sweep.cursor(position));
    });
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
  // Its first and last steps are those of a batch, so that they are compiled once.
  const bool overlaps = kMayOverlap && count > 1 && tile.does_sums && tile.out;
  for (int64_t first = 0, end; first < count; first = end) {
    end = overlaps ? 1 : first + batch < count ? first + batch : count;
    if (tile.does_sums) {
      for (int64_t i = first; i < end + overlaps; ++i)
        run_alone(typename S::Maximum{f.op, make(i, i - first)});
      for (int64_t i = first; i < end; ++i) run_alone(typename S::Sums{f.op, make(i, i - first)});
    }
    if constexpr (kMayOverlap) {
      if (overlaps) run_overlapped(f, count, make), first = count - 1, end = count;
    }
    if (tile.does_result) {
      for (int64_t i = first; i < end; ++i) S::run_result(f, make(i, i - first));
    }
  }
}

/// Many short rows side by side, with little to compute: goes along memory through all the sweeps,
/// a few places of the rows at a time. Sweep by sweep, each place would be a stream of its own, and
/// streams that are a power of two apart evict each other. The bits are the same.
template <class Function, class Make>
NL_INLINE void run_along_memory(Function f, int64_t count, Make make) {
  using S = Stages<Function, decltype(make(0, 0))>;
  constexpr int64_t kSweeps = 32, kPlaces = 4;
  const auto& tile = make(0, 0).tile;
  decltype(S::Sums::totals) totals[kSweeps];
  for (int64_t first = 0; first < count; first += kSweeps) {
    const auto for_each_piece = [&](auto visit) NL_LAMBDA {
      for (int64_t begin = 0; begin < tile.length; begin += kPlaces) {
        const int64_t end = begin + kPlaces < tile.length ? begin + kPlaces : tile.length;
        for (int64_t i = 0; i < kSweeps && first + i < count; ++i) {
          visit(make(first + i, 0), totals[i], begin, end);
        }
      }
    };
    for_each_piece([&](auto sweep, auto& so_far, int64_t begin, int64_t end) NL_LAMBDA {
      typename S::Sums sums{f.op, sweep};
      if (begin > 0) for_each_sum(f.op, [&](int i) NL_LAMBDA { sums.totals[i] = so_far[i]; });
      for (int64_t at = begin; at < end; ++at) sums.visit(sweep.cursor(Position<false>{at, 1}));
      for_each_sum(f.op, [&](int i) NL_LAMBDA { so_far[i] = sums.totals[i]; });
      if (end == tile.length) sums.finish();
    });
    for_each_piece([&](auto sweep, auto&, int64_t begin, int64_t end) NL_LAMBDA {
      typename S::Result result{f.op, sweep};
      for (int64_t at = begin; at < end; ++at) {
        auto cursor = sweep.cursor(Position<false>{at, 1});
        cursor.store(tile.out, result.value(cursor));
      }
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
  run(Function{op}, tile);
}

/// The room that what a sweep keeps takes, if it moves so far along at a time.
template <class T>
NL_INLINE int64_t kept_room(const cpu::RowTile<T>& tile, int64_t step) {
  return (tile.length + step - 1) / step * Vec<T>::size;
}

template <class Function, class T>
NL_INLINE void run_columns(const Params& params, const cpu::RowTile<T>& given) {
  using V = Vec<T>;
  using Tile = cpu::RowTile<T>;
  if (given.line_room && 2 * given.line_room <= V::size) {
    return out_of_line<Function>(params, given, [](Function f, Tile& tile) NL_LAMBDA {
      run_in_batches(f, 1, 1, [&](int64_t, int64_t) NL_LAMBDA {
        return FoldedColumns<T>{tile, V::size / tile.line_room};
      });
    });
  }
  // Where the inputs stay as they are, a last whole vector can take some rows a second time.
  const int64_t last = given.rows - V::size;
  const bool repeats = Function::may_repeat && last > 0 &&
                       (!given.out || (given.out != given.x && given.out != given.other));
  const int64_t whole = (given.rows + (repeats ? V::size - 1 : 0)) / V::size;
  out_of_line<Function>(params, given, [=](Function f, Tile& tile) NL_LAMBDA {
    const int64_t each = kept_room(tile, 1);
    const auto sweep = [&](int64_t i, int64_t slot) NL_LAMBDA {
      return Columns<T, false>{tile, i * V::size < last ? i * V::size : last, slot * each};
    };
    if constexpr (Function::may_go_along_memory) {
      if (tile.stride * sizeof(T) % 2048 == 0 && tile.rows * sizeof(T) >= 512 && tile.length >= 6 &&
          tile.does_sums && tile.out) {
        tile.prefetch_distance = 0;
        return run_along_memory(f, whole, sweep);
      }
    }
    run_in_batches<Function::overlaps>(f, whole, 1, sweep);
  });
  if (whole * V::size >= given.rows) return;
  out_of_line<Function>(params, given, [=](Function f, Tile& tile) NL_LAMBDA {
    run_in_batches(f, 1, 1, [&](int64_t, int64_t) NL_LAMBDA {
      return Columns<T, true>{tile, whole * V::size, 0};
    });
  });
}

template <class Function, class T>
NL_INLINE void run_bundles(const Params& params, const cpu::RowTile<T>& given) {
  using V = Vec<T>;
  using Tile = cpu::RowTile<T>;
  const int64_t whole = given.rows / V::registers;
  if (given.length <= V::width) {
    out_of_line<Function>(params, given, [=](Function f, Tile& tile) NL_LAMBDA {
      run_in_batches(f, whole, kBatchElements / V::size, [&](int64_t i, int64_t slot) NL_LAMBDA {
        return RowBundle<T, true>{tile, i * V::registers, slot * V::size};
      });
    });
  } else {
    out_of_line<Function>(params, given, [=](Function f, Tile& tile) NL_LAMBDA {
      const int64_t each = kept_room(tile, V::width);
      run_in_batches(f, whole, 1 + kBatchElements / each, [&](int64_t i, int64_t slot) NL_LAMBDA {
        return RowBundle<T>{tile, i * V::registers, slot * each};
      });
    });
  }
  if (given.rows % V::registers == 0) return;
  out_of_line<Function>(params, given, [=](Function f, Tile& tile) NL_LAMBDA {
    run_in_batches(f, tile.rows % V::registers, 1, [&](int64_t i, int64_t) NL_LAMBDA {
      return RowBundle<T, false, 0>{tile, whole * V::registers + i, 0};
    });
  });
}

template <class Function, class T>
NL_INLINE void run_stages(const Params& params, const cpu::RowTile<T>& given) {
  using V = Vec<T>;
  if constexpr (Function::has_columns) {
    if (given.columns) return run_columns<Function>(params, given);
  }
  if constexpr (Function::kIsTuned) {
    if (given.length <= Function::kMaxBundled * V::width)
      return run_bundles<Function>(params, given);
  }
  out_of_line<Function>(params, given, [](Function f, cpu::RowTile<T>& tile) NL_LAMBDA {
    const int64_t each = kept_room(tile, V::size), batch = 1 + kBatchElements / (each + 1);
    run_in_batches<Function::overlaps>(f, tile.rows, batch, [&](int64_t i, int64_t slot) NL_LAMBDA {
      return SingleRow<T>{tile, i, slot * each};
    });
  });
}

}  // namespace nonlin::NL_ISA
