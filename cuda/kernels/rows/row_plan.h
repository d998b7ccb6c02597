// How the rows of a call are shared among threads. That follows from their
// length and layout alone, so a row's bits do not depend on how many others there are.
#pragma once

#include <optional>

#include "core/rows.h"
#include "cuda/staged.h"

namespace nonlin::cuda {

struct RowArray {
  /// Numbers the rows. It has no data if there is no such array.
  Strided<> starts;
  Axes<> along;

  RowArray() = default;
  RowArray(const ArrayView& view, int row_rank)
      : starts(view, view.rank() - row_rank),
        along(merged_axes(view, view.rank() - row_rank, view.rank())) {}
};

/// A row that several blocks share takes one launch for each of the last three.
enum class Stage { all, max, sums, result };

/// The argument of a row kernel.
struct Rows {
  RowArray x, other, out, sides[kMaxSides];
  int64_t count, length;
  /// The threads of a block that share a row: a power of two, or else whole warps.
  int team;
  /// A warp's lanes have neighbouring rows, and a team is one lane of each warp.
  bool side_by_side;
  /// The blocks that share a row.
  int pieces;
  int64_t piece_length;
  Stage stage;
  /// What each piece of each row has found in the stages before.
  void* partials;
};

enum class RowAccess {
  packs,    // one type, in aligned accesses of 16 bytes
  typed,    // one type, with one stride along a row
  general,  // anything
};

/// What a kernel's threads can do.
struct RowLimits {
  /// The elements that one can keep in registers.
  int items;
  int threads;
  /// Whether several blocks may share a row.
  bool may_split;
};

/// The arrays have one shape, whose last `row_rank` axes make a row.
class RowPlan {
 public:
  RowPlan(const Queue& queue, int row_rank, const ArrayView& x, const OptionalView& other,
          const OptionalView& out, DType compute, std::span<const OptionalView> sides = {});

  Rows rows{};
  RowAccess access;
  /// A team can keep its row in registers.
  bool fits;

  /// Sets `fits`, and the team and the pieces in `rows`.
  void choose_team(RowLimits limits);
  /// For a team that combines this many numbers of this size.
  Grid grid(int numbers, int size) const;
  void commit() const {
    if (out_) out_->commit();
  }

 private:
  void choose_access(DType compute);

  std::optional<Input> x_, other_, sides_[kMaxSides];
  std::optional<Output> out_;
};

}  // namespace nonlin::cuda
