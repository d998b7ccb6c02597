// The threads of a block that share a row, and how they combine what each has found.
#pragma once

#include "cuda/kernels/rows/row_plan.h"
#include "cuda/kernels/threads.h"

namespace nonlin::cuda {

/// Passes over a NaN, which then shows in the row's sums.
template <class T>
struct Max {
  /// Short of -infinity, so that a row of nothing else has exponentials of 0, and not NaN.
  static constexpr T identity = -Vec<T>::largest;
  NL_DEVICE T operator()(T a, T b) const { return ::fmax(a, b); }
};

template <class T>
struct Plus {
  static constexpr T identity = 0;
  NL_DEVICE T operator()(T a, T b) const { return a + b; }
};

/// `kMaySplit` is false where every row has one block, which then spares the arithmetic.
template <class T, bool kMaySplit>
class RowTeam {
 public:
  int lane, piece;
  /// A team past the last row keeps the others company at barriers, with no elements of its own.
  int64_t row;
  bool has_row;

  /// `numbers` counts all that the team will combine.
  NL_DEVICE RowTeam(const Rows& rows, int numbers) : rows_(rows), numbers_(numbers) {
    const unsigned pieces = kMaySplit ? rows.pieces : 1;
    const int64_t tile = blockIdx.x / pieces;
    piece = blockIdx.x % pieces;
    if (rows.side_by_side) {
      lane = threadIdx.x / kWarp;
      row = tile * kWarp + threadIdx.x % kWarp;
    } else {
      lane = threadIdx.x % rows.team;
      row = tile * (blockDim.x / rows.team) + threadIdx.x / rows.team;
    }
    has_row = row < rows.count;
    if (!has_row) row = rows.count - 1;
  }

  NL_DEVICE bool is_leader() const { return has_row && lane == 0 && piece == 0; }
  /// Whether this launch reads the row for that stage.
  NL_DEVICE bool runs(Stage stage) const {
    return !kMaySplit || rows_.stage == Stage::all || rows_.stage == stage;
  }

  /// Turns each thread's values, which are the numbers from `first` on, into the whole row's.
  /// Returns false if that has to wait for the next launch.
  template <int kCount, class Combine>
  NL_DEVICE bool reduce(Stage stage, int first, T (&values)[kCount], Combine combine) const {
    const auto partials = [&](int i) {
      return static_cast<T*>(rows_.partials) + (row * numbers_ + first + i) * rows_.pieces;
    };
    if (!runs(stage)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        values[i] = fold(partials(i) + lane, rows_.team, rows_.pieces - lane, combine);
      }
    }
    across_team(first, values, combine);
    const bool stops = kMaySplit && rows_.stage == stage;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (stops && has_row && lane == 0) partials(i)[piece] = values[i];
    }
    return !stops;
  }

 private:
  /// Combines run[0], run[step] and so on before run[end], in four chains to keep a sum's digits.
  template <class Combine>
  static NL_DEVICE T fold(const T* run, int step, int end, Combine combine) {
    T chains[] = {Combine::identity, Combine::identity, Combine::identity, Combine::identity};
#pragma unroll 1
    for (int at = 0; at < end; at += 4 * step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (at + i * step < end) chains[i] = combine(chains[i], run[at + i * step]);
      }
    }
    return combine(combine(chains[0], chains[1]), combine(chains[2], chains[3]));
  }

  /// Each number has shared memory of its own, so that one barrier is enough.
  template <int kCount, class Combine>
  NL_DEVICE void across_team(int first, T (&values)[kCount], Combine combine) const {
    const bool side_by_side = rows_.side_by_side;
    const int size = rows_.team, in_warp = threadIdx.x % kWarp;
    const auto slots = [&](int i) {
      return shared_memory<T>() + (first + i) * (side_by_side ? size * kWarp : kWarp);
    };
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (side_by_side) {
        slots(i)[threadIdx.x] = values[i];
      } else {
        values[i] = across_lanes(values[i], size, combine);
        if (size > kWarp && in_warp == 0) slots(i)[lane / kWarp] = values[i];
      }
    }
    if (!side_by_side && size <= kWarp) return;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (side_by_side) {
        values[i] = fold(slots(i) + in_warp, kWarp, size * kWarp, combine);
      } else {
        const T warps_value = in_warp < size / kWarp ? slots(i)[in_warp] : Combine::identity;
        values[i] = across_lanes(warps_value, kWarp, combine);
      }
    }
  }

  const Rows& rows_;
  const int numbers_;
};

}  // namespace nonlin::cuda
