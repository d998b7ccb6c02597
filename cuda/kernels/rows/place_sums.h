// The sums over all rows, for each place along them. They take a pass of their own.
#pragma once

#include <cmath>

#include "cuda/kernels/rows/row_kernel.h"
#include "cuda/operations.h"
#include "ops/rows/list.h"

namespace nonlin::cuda {

// A thread takes one place in a slab of rows, so that a warp's loads are coalesced where the rows
// are packed. `sums` gets both sums of each slab.
template <class Op, class V, class T = typename V::Scalar>
__global__ void __launch_bounds__(kThreads, 2)
    sum_slabs(const __grid_constant__ Op op, const __grid_constant__ Rows rows,
              const typename RowLaunch<Op, V>::Row* finished, int64_t slab_rows, T* sums) {
  const int64_t place = first_item() % rows.length, slab = first_item() / rows.length;
  if (slab * slab_rows >= rows.count) return;
  scalar::CompensatedSum<V> totals[kPlaceSums];
  for (int64_t row = slab * slab_rows; row < std::min((slab + 1) * slab_rows, rows.count); ++row) {
    const auto load = [&](const RowArray& array) {
      return Vec<T>::of(GeneralRow<T>(array, row).load(place).bits);
    };
    const RowElements<Op, V, GeneralRow<T>> element(rows, nullptr, row);
    V terms[kPlaceSums];
    op.place_terms(finished[row], element(load(rows.x), load(rows.other), place), terms);
#pragma unroll
    for (int i = 0; i < kPlaceSums; ++i) totals[i].add(terms[i]);
  }
#pragma unroll
  for (int i = 0; i < kPlaceSums; ++i) {
    sums[(slab * kPlaceSums + i) * rows.length + place] = totals[i].value().r[0];
  }
}

/// `launch(extras)` queues the op's kernel for the plan.
template <class V, class Op, class Launch>
void launch_with_place_sums(const Queue& queue, const Op& op, const RowCall& call, RowPlan& plan,
                            RowExtras extras, Launch launch) {
  using T = typename V::Scalar;
  const int64_t count = plan.rows.count, length = plan.rows.length;
  const Scratch<typename RowLaunch<Op, V>::Row> finished(queue, count);
  const int64_t slab_rows = std::max<int64_t>(std::sqrt(count), 16),
                slabs = ceil_div(count, slab_rows);
  const Scratch<T> sums(queue, slabs * kPlaceSums * length);

  // A result that takes the place of an input has to wait until the sums have read that.
  char* const out = plan.rows.out.starts.data;
  const bool is_in_place = out == plan.rows.x.starts.data || out == plan.rows.other.starts.data;
  extras.finished = finished.data();
  if (is_in_place) plan.rows.out.starts.data = nullptr;
  launch(extras);
  queue.launch(sum_slabs<Op, V>, grid_for(slabs * length), op, plan.rows, finished.data(),
               slab_rows, sums.data());
  plan.rows.out.starts.data = out;
  if (is_in_place) launch(extras);

  const int64_t shape[] = {length, slabs},
                strides[] = {sizeof(T), kPlaceSums * length * int64_t(sizeof(T))};
  for (int i = 0; i < kPlaceSums; ++i) {
    if (!call.place_sums[i]) continue;
    rows(queue, sum_of_last_axis({sums.data() + i * length, kTypeOf<T>, shape, strides},
                                 *call.place_sums[i]));
  }
}

}  // namespace nonlin::cuda
