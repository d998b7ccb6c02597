// Chooses and runs the sweeps of a tile whose rows lie side by side.
#pragma once

#include "cpu/kernels/pipeline.h"

namespace nonlin::NL_ISA {

/// Fewer elements would not pay for combining the lanes of folded columns.
inline constexpr int64_t kLeastFolded = 512;

/// Many rows side by side, with little to compute, go along memory through all their sweeps, a
/// place at a time. Sweep by sweep, each place would be a stream of its own. The bits are the same.
template <class Function, class Make>
struct AlongMemory {
  using S = Stages<Function, decltype(std::declval<Make>()(0, 0))>;
  static constexpr int64_t kMostSweeps = 64;

  Function f;
  Make make;
  int64_t first, count;
  const cpu::RowTile<typename Function::T>& tile = make(0, 0).tile;
  /// The hardware's own prefetching does not follow short lines with gaps between them.
  int64_t ahead = (tile.stride > tile.rows) && tile.rows <= 512 ? 4 * tile.stride : 0;

  NL_INLINE void add_up() const {
    decltype(S::Sums::totals) totals[kMostSweeps];
    const auto for_each_total = [&](auto visit) NL_LAMBDA {
      for (int64_t i = 0; i < count; ++i) {
        typename S::Sums sums{f.op, make(first + i, 0)};
        sums.for_each([&](int which) NL_LAMBDA { visit(totals[i][which], sums.sweep, which); });
      }
    };
    for_each_total([](auto& total, auto...) NL_LAMBDA { total.clear(); });
    for (int64_t place = 0; place < tile.length; ++place) {
      if (place > 0 && place % kPlainTerms == 0)
        for_each_total([](auto& total, auto...) NL_LAMBDA { total.carry(); });
      for (int64_t i = 0; i < count; ++i) {
        typename S::Sums sums{f.op, make(first + i, 0)};
        auto at = sums.sweep.cursor(Position<Fit::whole>{place, 1});
        if (ahead) at.prefetch(f.stored(tile.x) + ahead), at.prefetch(f.stored(tile.other) + ahead);
        sums.for_each([&](int k) NL_LAMBDA { sums.totals[k].block = totals[i][k].block; });
        sums.visit(at);
        sums.for_each([&](int k) NL_LAMBDA { totals[i][k].block = sums.totals[k].block; });
      }
    }
    for_each_total([](auto& total, auto sweep, int which)
                       NL_LAMBDA { sweep.put_sum(cpu::kSums + which, total); });
  }

  NL_INLINE void write_result() const {
    for (int64_t place = 0; place < tile.length; ++place) {
      for (int64_t i = 0; i < count; ++i) {
        typename S::Result result{f, make(first + i, 0)};
        auto at = result.sweep.cursor(Position<Fit::whole>{place, 1});
        if (ahead) at.prefetch(f.stored(tile.out) + ahead);
        at.store(f.stored(tile.out), result.value(at));
      }
    }
  }
};

template <class Function, class Make>
NL_INLINE void run_along_memory(Function f, int64_t count, Make make) {
  constexpr int64_t kMost = AlongMemory<Function, Make>::kMostSweeps;
  for (int64_t first = 0; first < count; first += kMost) {
    AlongMemory<Function, Make> some{f, make, first, count - first < kMost ? count - first : kMost};
    if (some.tile.does_sums) some.add_up();
    if (some.tile.does_result && some.tile.out) some.write_result();
  }
}

/// Whether sweeps that overlap their stages beat going along memory. The caches keep up with a few
/// dozen streams, unless those are a power of two apart. Main memory does not.
template <class T>
NL_INLINE bool has_few_streams(const cpu::RowTile<T>& tile) {
  return tile.length < 6 || (tile.rows <= 64 && tile.length * tile.stride <= 4096) ||
         (tile.fits_cache && tile.length <= 32 && tile.stride % 128 != 0);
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
      if (!has_few_streams(tile)) {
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
  done = run_whole_columns<Rest, (Rest::overlaps && !kIsShorter)>(params, given, done, 1);
  if (done >= given.rows) return;
  for_each_run<Rest>(params, given, [=](Rest f, Tile& tile) NL_LAMBDA {
    run_in_batches(f, 1, 1,
                   [&](int64_t, int64_t) NL_LAMBDA { return Columns<Short, true>{tile, done, 0}; });
  });
}

}  // namespace nonlin::NL_ISA
