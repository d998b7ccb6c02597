// Chooses and runs the sweeps of a tile whose rows lie side by side.
#pragma once

#include "cpu/kernels/pipeline.h"

namespace nonlin::NL_ISA {

/// Fewer elements would not pay for combining the lanes of folded columns.
inline constexpr int64_t kLeastFolded = 512;

/// Many rows side by side, with little to compute: goes along memory through all the sweeps, a
/// place at a time, which the hardware's prefetching follows best. Sweep by sweep, each place would
/// be a stream of its own. The bits are the same.
template <class Function, class Make>
NL_INLINE void run_along_memory(Function f, int64_t count, Make make) {
  using S = Stages<Function, decltype(make(0, 0))>;
  constexpr int64_t kSweeps = 64;
  const auto& tile = make(0, 0).tile;
  decltype(S::Sums::totals) totals[kSweeps];
  for (int64_t first = 0; first < count; first += kSweeps) {
    const int64_t sweeps = count - first < kSweeps ? count - first : kSweeps;
    const auto for_each_total = [&](auto visit) NL_LAMBDA {
      for (int64_t i = 0; i < sweeps; ++i) {
        typename S::Sums sums{f.op, make(first + i, 0)};
        sums.for_each([&](int which) NL_LAMBDA { visit(totals[i][which], sums.sweep, which); });
      }
    };
    for_each_total([](auto& total, auto...) NL_LAMBDA { total.clear(); });
    for (int64_t place = 0; place < tile.length; ++place) {
      if (place > 0 && place % kPlainTerms == 0)
        for_each_total([](auto& total, auto...) NL_LAMBDA { total.carry(); });
      for (int64_t i = 0; i < sweeps; ++i) {
        typename S::Sums sums{f.op, make(first + i, 0)};
        auto at = sums.sweep.cursor(Position<Fit::whole>{place, 1});
        sums.for_each([&](int k) NL_LAMBDA { sums.totals[k].block = totals[i][k].block; });
        sums.visit(at);
        sums.for_each([&](int k) NL_LAMBDA { totals[i][k].block = sums.totals[k].block; });
      }
    }
    for_each_total([](auto& total, auto sweep, int which)
                       NL_LAMBDA { sweep.put_sum(cpu::kSums + which, total); });
    for (int64_t place = 0; place < tile.length; ++place) {
      for (int64_t i = 0; i < sweeps; ++i) {
        typename S::Result result{f, make(first + i, 0)};
        auto at = result.sweep.cursor(Position<Fit::whole>{place, 1});
        at.store(f.stored(tile.out), result.value(at));
      }
    }
  }
}

/// As out_of_line(), for each of the tile's packed runs in turn.
template <class Function, class T>
NL_INLINE void for_each_run(const Params& params, const cpu::RowTile<T>& given, auto run) {
  out_of_line<Function>(params, given, [=](Function f, cpu::RowTile<T>& tile) NL_LAMBDA {
    for (int64_t left = tile.runs;;) {
      run(f, tile);
      if (--left == 0) return;
      const int64_t size = tile.rows * tile.length;
      const auto advance = [&](auto*& array) NL_LAMBDA {
        if (array) array = reinterpret_cast<decltype(+array)>(f.stored(array) + size);
      };
      advance(tile.x), advance(tile.other), advance(tile.out);
      for (int i = 0; i < Function::kTraits.aux_count; ++i) advance(tile.aux[i].data);
    }
  });
}

/// Takes whole vectors of rows that lie side by side, from `first` on, and says how far it came.
/// Where the inputs stay as they are, a last one for at least `least` rows takes some others again.
template <class Function, bool kMayOverlap, class T>
NL_INLINE int64_t run_whole_columns(const Params& params, const cpu::RowTile<T>& given,
                                    int64_t first, int64_t least) {
  using V = typename Function::V;
  const int64_t last = given.rows - V::size;
  const bool repeats = Function::may_repeat && last > 0 &&
                       (!given.out || (given.out != given.x && given.out != given.other));
  const int64_t count = (given.rows - first + (repeats ? V::size - least : 0)) / V::size;
  if (count <= 0) return first;
  for_each_run<Function>(params, given, [=](Function f, cpu::RowTile<T>& tile) NL_LAMBDA {
    const int64_t each = kept_room<V>(tile.length, 1);
    const auto sweep = [&](int64_t i, int64_t slot) NL_LAMBDA {
      const int64_t row = first + i * V::size;
      return Columns<V, false>{tile, row < last ? row : last, slot * each};
    };
    if constexpr (Function::may_go_along_memory) {
      const bool is_small = tile.rows <= 64 && tile.length * tile.stride <= 4096;
      if (tile.length >= 6 && !is_small && tile.does_sums && tile.out) {
        tile.prefetch_distance = 0;
        return run_along_memory(f, count, sweep);
      }
    }
    run_in_batches<kMayOverlap>(f, count, 1, sweep);
  });
  return first + count * V::size;
}

template <class Function, class T>
NL_INLINE void run_columns(const Params& params, const cpu::RowTile<T>& given) {
  using V = typename Function::V;
  using Tile = cpu::RowTile<T>;
  if (given.line_room && 2 * given.line_room <= V::size &&
      given.length * given.line_room >= kLeastFolded) {
    return for_each_run<Function>(params, given, [](Function f, Tile& tile) NL_LAMBDA {
      run_in_batches(f, 1, 1, [&](int64_t, int64_t) NL_LAMBDA {
        return FoldedColumns<V>{tile, V::size / tile.line_room};
      });
    });
  }
  // The last rows take shorter vectors, in which fewer lanes idle.
  using Rest = typename Function::ForLeftovers;
  using Short = typename Rest::V;
  constexpr bool kIsShorter = Short::size < V::size;
  int64_t done = 0;
  if constexpr (kIsShorter)
    done = run_whole_columns<Function, Function::overlaps>(params, given, done, Short::size + 1);
  done = run_whole_columns < Rest, Rest::overlaps && !kIsShorter > (params, given, done, 1);
  if (done >= given.rows) return;
  for_each_run<Rest>(params, given, [=](Rest f, Tile& tile) NL_LAMBDA {
    run_in_batches(f, 1, 1,
                   [&](int64_t, int64_t) NL_LAMBDA { return Columns<Short, true>{tile, done, 0}; });
  });
}

}  // namespace nonlin::NL_ISA
