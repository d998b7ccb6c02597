// Chooses the sweep that suits a tile's rows.
#pragma once

#include "cpu/kernels/columns.h"

namespace nonlin::NL_ISA {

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
    run_single_rows<Function, Fit::overlapping, Wide::has_sums_stage && Wide::may_align>(params,
                                                                                         given);
  } else {
    run_single_rows<Function, Fit::overlapping, Wide::may_align>(params, given);
  }
}

}  // namespace nonlin::NL_ISA
