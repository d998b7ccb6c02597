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

/// `kAlongRows` is true where it is known that the lanes of a warp go along their rows.
template <class T, bool kAlongRows>
class RowTeam {
 public:
  int lane;
  /// A team past the last row keeps the others company at barriers, with no elements of its own.
  int64_t row;
  bool has_row;

  /// A tile is the rows that a block takes at a time.
  NL_DEVICE RowTeam(const Rows& rows, int64_t tile) : rows_(rows) {
    const int team = is_side_by_side() ? threadIdx.x % kWarp : rows.by_team.quotient(threadIdx.x);
    lane = is_side_by_side() ? threadIdx.x / kWarp : threadIdx.x - team * rows.team;
    row = tile * rows.tile_rows + team;
    has_row = row < rows.count;
    if (!has_row) row = rows.count - 1;
  }

  /// Turns each thread's first `count` values into the whole team's. They are the numbers from
  /// `first` on, and each number has shared memory of its own, so that one barrier is enough.
  template <int kCount, class Combine>
  NL_DEVICE void reduce(int first, int count, T (&values)[kCount], Combine combine) const {
    const bool side_by_side = is_side_by_side();
    const int size = rows_.team, in_warp = threadIdx.x % kWarp;
    const auto slots = [&](int i) {
      return shared_memory<T>() + (first + i) * (side_by_side ? size * kWarp : kWarp);
    };
    if (!side_by_side) across_lanes(values, count, size, combine);
    if (!uses_shared_memory()) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (side_by_side || in_warp == 0)
        slots(i)[side_by_side ? threadIdx.x : lane / kWarp] = values[i];
    }
    __syncthreads();
    const int warp = in_warp & (rows_.warp_slots - 1);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (side_by_side) {
        values[i] = fold(slots(i) + in_warp, size, combine);
      } else {
        values[i] = warp < size / kWarp ? slots(i)[warp] : Combine::identity;
      }
    }
    if (!side_by_side) across_lanes(values, count, rows_.warp_slots, combine);
  }

  /// Comes between two reductions of the same numbers.
  NL_DEVICE void start_over() const {
    if (uses_shared_memory()) __syncthreads();
  }

 private:
  NL_DEVICE bool is_side_by_side() const { return !kAlongRows && rows_.side_by_side; }
  NL_DEVICE bool uses_shared_memory() const { return is_side_by_side() || rows_.team > kWarp; }

  /// Combines one value of each warp, in four chains to keep a sum's digits.
  template <class Combine>
  static NL_DEVICE T fold(const T* run, int warps, Combine combine) {
    T chains[] = {Combine::identity, Combine::identity, Combine::identity, Combine::identity};
#pragma unroll 1
    for (int at = 0; at < warps; at += 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (at + i < warps) chains[i] = combine(chains[i], run[(at + i) * kWarp]);
      }
    }
    return combine(combine(chains[0], chains[1]), combine(chains[2], chains[3]));
  }

  const Rows& rows_;
};

}  // namespace nonlin::cuda
