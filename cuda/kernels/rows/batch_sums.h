// The sums over all rows, for each place along them. The rows are first summed in slabs.
#pragma once

#include <cmath>

#include "cuda/kernels/rows/row_kernel.h"
#include "cuda/operations.h"
#include "ops/rows/list.h"

namespace nonlin::cuda {

/// A thread that keeps sums beside its elements has twice the usual registers.
inline constexpr int kSummingThreads = 512;
/// The rows of a slab that is summed in registers. Its additions are plain, so it cannot be tall.
inline constexpr int64_t kLeastSlabRows = 4, kMostSlabRows = 256;

/// Each sum of each slab. One that is not wanted has no memory.
template <class T>
struct SlabSums {
  T* sums[kBatchSums];

  template <class V>
  NL_DEVICE void store(int sum, int64_t slab, int64_t length, int64_t place, V value) const {
    if (sums[sum]) sums[sum][slab * length + place] = value.r[0];
  }
};

// The op's own kernel, in which a team takes one row after another, and adds each to its slab.
template <class Op, class V, class S, class T = typename V::Scalar>
__global__ void __launch_bounds__(kSummingThreads, 1)
    run_rows_with_sums(const __grid_constant__ Op op, const __grid_constant__ Rows rows,
                       const __grid_constant__ RowExtras extras, const SlabSums<T> slabs) {
  using Row = PackedRow<S, true>;
  using Share = HeldShare<Op, V, Row, RowLaunch<Op, V>::template items<Row>>;
  using Team = RowTeam<T, true>;
  const int lane = Team(rows, 0).lane;
  const auto for_each_pack = [&](auto visit) {
#pragma unroll
    for (int pack = 0; pack < Share::packs; ++pack) {
      const int at = (pack * rows.team + lane) * Row::width;
      if (at < int(rows.length)) visit(pack, at);
    }
  };
  Vec<T> totals[kBatchSums][Share::packs][Row::width] = {};
  const int64_t stride = int64_t(gridDim.x) * rows.tile_rows;
#pragma unroll 1
  for (int64_t tile = blockIdx.x; tile * rows.tile_rows < rows.count; tile += gridDim.x) {
    const Team team(rows, tile);
    const RowInputs<Op> inputs(rows, {}, team.row);
    Share share(inputs, lane, 0, team.has_row ? rows.length : 0);
    // So few threads would not keep the memory busy while they compute.
    if (team.row + stride < rows.count) {
      const RowInputs<Op> next(rows, {}, team.row + stride);
      for_each_pack([&](int, int at) {
        prefetch(Row::address(next.x, at)), prefetch(Row::address(next.other, at));
      });
    }
    team.start_over();
    RowStages<Op, V, Team, Share> stages(op, rows, extras, team, share);
    stages.find_totals();
    stages.finish(false, [&](const auto& row, int pack, const auto& elements) {
#pragma unroll
      for (int i = 0; i < Row::width; ++i) {
        V terms[kBatchSums];
        op.batch_terms(row, elements[i], terms);
#pragma unroll
        for (int sum = 0; sum < kBatchSums; ++sum) totals[sum][pack][i].r[0] += terms[sum].r[0];
      }
    });
  }
  const int64_t slab = int64_t(blockIdx.x) * rows.tile_rows + rows.by_team.quotient(threadIdx.x);
  for_each_pack([&](int pack, int at) {
#pragma unroll
    for (int sum = 0; sum < kBatchSums; ++sum) {
#pragma unroll
      for (int first = 0; first < Row::width; first += kPackWidth<T>) {
        Vec<T> part[kPackWidth<T>];
#pragma unroll
        for (int i = 0; i < kPackWidth<T>; ++i) part[i] = totals[sum][pack][first + i];
        if (slabs.sums[sum])
          Pack<T>::of(part).store(slabs.sums[sum] + slab * rows.length + at + first);
      }
    }
  });
}

// A pass of its own. A thread takes one pack's places in a slab.
template <class Op, class V, class Row, class T = typename V::Scalar>
__global__ void __launch_bounds__(kThreads, 2)
    sum_slabs(const __grid_constant__ Op op, const __grid_constant__ Rows rows,
              const typename RowLaunch<Op, V>::Row* finished, int64_t slab_rows,
              const SlabSums<T> slabs) {
  const int64_t packs = rows.length / Row::width, slab = first_item() / packs;
  const int64_t place = (first_item() - slab * packs) * Row::width;
  if (slab * slab_rows >= rows.count) return;
  scalar::CompensatedSum<V> totals[kBatchSums][Row::width];
  const int64_t end = std::min((slab + 1) * slab_rows, rows.count);
#pragma unroll 1
  for (int64_t row = slab * slab_rows; row < end; ++row) {
    const RowInputs<Op> inputs(rows, {}, row);
    if constexpr (Row::width > 1) {
      const RowInputs<Op> later(rows, {}, std::min(row + 4, end - 1));
      prefetch(Row::address(later.x, place)), prefetch(Row::address(later.other, place));
    }
    scalar::Element<V> elements[Row::width];
    Batch<Op, V, Row, 1, int64_t>(inputs, place, 1, 1).unpack(0, place, elements);
#pragma unroll
    for (int i = 0; i < Row::width; ++i) {
      V terms[kBatchSums];
      op.batch_terms(finished[row], elements[i], terms);
#pragma unroll
      for (int sum = 0; sum < kBatchSums; ++sum) totals[sum][i].add(terms[sum]);
    }
  }
#pragma unroll
  for (int sum = 0; sum < kBatchSums; ++sum) {
#pragma unroll
    for (int i = 0; i < Row::width; ++i)
      slabs.store(sum, slab, rows.length, place + i, totals[sum][i].value());
  }
}

/// Calls launch(SlabSums), and then adds the slabs up.
template <class T, class Launch>
void with_slabs(const Queue& queue, const RowCall& call, int64_t count, Launch launch) {
  const int64_t length = call.length(), size = sizeof(T);
  const Scratch<T> first(queue, call.batch_sums[0] ? count * length : 0),
      second(queue, call.batch_sums[1] ? count * length : 0);
  const SlabSums<T> slabs{{first.data(), second.data()}};
  launch(slabs);
  const int64_t shape[] = {length, count}, strides[] = {size, length * size};
  for (int i = 0; i < kBatchSums; ++i) {
    if (!call.batch_sums[i]) continue;
    rows(queue, sum_of_last_axis({slabs.sums[i], kTypeOf<T>, shape, strides}, *call.batch_sums[i]));
  }
}

template <class V, class S, class Op>
void launch_with_batch_sums(const Queue& queue, const Op& op, const RowCall& call, RowPlan& plan,
                            RowExtras extras) {
  using T = typename V::Scalar;
  const Rows& rows = plan.rows;
  const bool is_aligned = plan.access == RowAccess::aligned_packs;
  constexpr int kItems = RowLaunch<Op, V>::template items<PackedRow<S, true>>;
  if (is_aligned && plan.choose_holding_team(kItems, kSummingThreads)) {
    Grid grid = plan.grid(1 + RowLaunch<Op, V>::traits.sums, sizeof(T));
    const int64_t tiles = grid.blocks;
    const int64_t at_once = multiprocessors(queue.device()) * (kSummingThreads / grid.threads);
    grid.blocks = std::min(round_up(ceil_div(tiles, kMostSlabRows), at_once),
                           ceil_div(tiles, kLeastSlabRows));
    return with_slabs<T>(queue, call, grid.blocks * rows.tile_rows, [&](SlabSums<T> slabs) {
      queue.launch(run_rows_with_sums<Op, V, S>, grid, op, rows, extras, slabs);
    });
  }

  const Scratch<typename RowLaunch<Op, V>::Row> finished(queue, rows.count);
  const int64_t slab_rows = std::max<int64_t>(std::sqrt(rows.count) / 2, 16);
  const int64_t count = ceil_div(rows.count, slab_rows);
  // A result that takes the place of an input has to wait until the sums have read that.
  const RowArray out = rows.out;
  const bool is_in_place =
      out.starts.data == rows.x.starts.data || out.starts.data == rows.other.starts.data;
  extras.finished = finished.data();
  if (is_in_place) plan.rows.out = {};  // With no strides, every row's address is null.
  launch_rows<V, S>(queue, op, plan, extras);
  with_slabs<T>(queue, call, count, [&](SlabSums<T> slabs) {
    queue.launch(
        is_aligned ? sum_slabs<Op, V, PackedRow<S, true>> : sum_slabs<Op, V, GeneralRow<T>>,
        grid_for(count * rows.length / (is_aligned ? kPackWidth<S> : 1)), op, rows, finished.data(),
        slab_rows, slabs);
  });
  plan.rows.out = out;
  if (is_in_place) launch_rows<V, S>(queue, op, plan, extras);
}

}  // namespace nonlin::cuda
