// How the rows of arrays of one shape are cut into tiles. That follows from the shape and the
// strides alone, so no sum depends on the threads.
#pragma once

#include <algorithm>

#include "cpu/access/elements.h"

namespace nonlin::cpu {

enum class TileKind {
  /// One row after another.
  rows,
  /// Very short rows, which the kernels get as columns.
  transposed,
  /// Some of the many rows that lie side by side in memory.
  columns,
  /// All of a few long rows that lie side by side.
  narrow,
};

/// A group of rows is one tile, or one for each block along them.
class RowLayout {
 public:
  /// What the tiles' shapes depend on, of a kernel.
  struct Needs {
    /// It takes its rows one by one, and loses nothing by short blocks.
    bool is_local;
    /// It computes so little that a copy would take as long.
    bool is_light;
    bool converts_halves;
    /// Nothing is kept for each row, so that a tile may hold several runs.
    bool takes_runs;
  };
  /// The last `row_rank` axes make a row. The strides of `lead` decide the direction of the work.
  RowLayout(const ArrayView& lead, int row_rank, Needs needs);

  /// Numbers an array's elements so that those of a tile come in one run, or for `columns` in one
  /// for each place along the rows.
  Elements flattened(const ArrayView& view) const;
  int64_t index(int64_t row, int64_t i) const {
    if (kind == TileKind::narrow) return (row / run_ * length + i) * run_ + row % run_;
    return kind == TileKind::columns ? i * rows + row : row * length + i;
  }

  int64_t first_row(int64_t group) const {
    return group / groups_per_run_ * group_runs * run_ + group % groups_per_run_ * group_rows;
  }
  int64_t rows_from(int64_t first_row) const {
    return std::min(group_rows, run_ - first_row % run_);
  }
  int64_t runs_from(int64_t first_row) const {
    return group_runs == 1 ? 1 : std::min(group_runs, (rows - first_row) / run_);
  }

  int64_t rows, length;
  TileKind kind;
  /// For how many `narrow` rows there is room from one element of a row to the next. Otherwise 0.
  int64_t line_room = 0;
  /// Whether a row runs along one axis, and so has one stride in each array.
  bool has_one_axis;
  int64_t group_rows, block_length;
  /// A group of small `narrow` rows has so many runs, each of `group_rows`.
  int64_t group_runs = 1;
  int64_t groups, blocks;

 private:
  /// Memory may jump from one run of so many rows to the next.
  int64_t run_, groups_per_run_;
  int row_rank_;
  /// How many of the other axes come before the row's, in the order of index().
  int outer_rank_;
};

}  // namespace nonlin::cpu
