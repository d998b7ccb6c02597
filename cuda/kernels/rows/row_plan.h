// How the rows of a call are shared among threads. That follows from their
// length and layout alone, so a row's bits do not depend on how many others there are.
#pragma once

#include <optional>

#include "core/rows.h"
#include "cuda/kernels/quick_divisor.h"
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

  /// The bytes from one element to the next, for a row of one axis.
  NL_INLINE int64_t step() const { return along.axes[0].stride; }
};

/// A row in several pieces takes one launch for each of the last two.
enum class Stage { all, totals, result };

/// The argument of a row kernel.
struct Rows {
  RowArray x, other, out, aux[kMaxAux];
  int64_t count, length;
  /// The threads of a block that share a row: a power of two, or else whole warps.
  int team;
  /// The rows of a block, and the warps of a team, rounded up to a power of two.
  int tile_rows, warp_slots;
  /// A warp's lanes have neighbouring rows, and a team is one lane of each warp.
  bool side_by_side;
  int pieces;
  int64_t piece_length;
  Stage stage;
  /// How many blocks this launch has for a row.
  int blocks;
  QuickDivisor by_team, by_blocks;
  /// The maximum and the sums of each piece of each row.
  void* partials;
};

enum class RowAccess {
  aligned_packs,  // one type, in whole, aligned packs of 16 bytes
  packs,          // one type, side by side
  typed,          // one type, with one stride along a row
  general,        // anything
};

/// When a row is cut into pieces. That is late if the pieces would have to be read a second time.
enum class Splitting { never, late, early };

/// The arrays have one shape, whose last `row_rank` axes make a row.
class RowPlan {
 public:
  /// With `has_mask`, the first auxiliary input is one.
  RowPlan(const Queue& queue, int row_rank, const ArrayView& x, const OptionalView& other,
          const OptionalView& out, DType compute, std::span<const OptionalView> aux = {},
          bool has_mask = false);

  Rows rows{};
  RowAccess access;

  /// Of at most `threads`, each of which holds up to `items`. Returns whether that is enough.
  bool choose_holding_team(int items, int threads);
  void choose_streaming_team(int threads, Splitting splitting);
  void set_stage(Stage stage, int blocks);
  /// For a team that combines this many numbers of this size.
  Grid grid(int numbers, int size) const;
  void commit() const {
    if (out_) out_->commit();
  }

 private:
  void choose_access(DType compute, bool has_mask);
  bool lie_side_by_side() const;
  int64_t row_bytes() const;
  void set_team(int64_t wanted, int threads);

  std::optional<Input> x_, other_, aux_[kMaxAux];
  std::optional<Output> out_;
};

}  // namespace nonlin::cuda
