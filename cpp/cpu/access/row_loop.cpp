#include "cpu/access/row_loop.h"

#include <cstdlib>
#include <limits>

namespace nonlin::cpu {
namespace {

constexpr int64_t kTileElements = 32768;
constexpr int64_t kMaxGroupRows = 1024;
/// Up to this length a row stays in the second-level cache, with what is kept of it.
constexpr int64_t kLongestWholeRow = 65536;
static_assert(kTileElements <= kLongestWholeRow, "a tile of several rows holds them whole");
constexpr int64_t kRowBlock = 16384;
constexpr int64_t kColumnBlock = 1024;
/// With fewer rows side by side, too many lanes would idle.
constexpr int64_t kMinColumns = 8;

/// How many rows start between one element of a row and the next, or 0 if there is room for too
/// few. That goes by the strides alone, so that slicing rows away does not change the others' sums.
int64_t rows_side_by_side(const ArrayView& view, int first_row_axis) {
  int64_t step = std::numeric_limits<int64_t>::max();
  for (int axis = first_row_axis; axis < view.rank(); ++axis) {
    if (view.shape[axis] > 1) step = std::min(step, std::abs(view.strides[axis]));
  }
  int64_t count = 1;
  bool has_room = false;
  for (int axis = 0; axis < first_row_axis; ++axis) {
    const int64_t stride = std::abs(view.strides[axis]);
    if (stride == 0 || stride >= step) continue;
    count *= view.shape[axis];
    has_room |= step / stride >= kMinColumns;
  }
  return has_room ? count : 0;
}

}  // namespace

RowLayout::RowLayout(const ArrayView& lead, int row_rank) : row_rank_(row_rank) {
  const int first_row_axis = lead.rank() - row_rank;
  rows = lead.size_of_axes(0, first_row_axis);
  length = lead.size_of_axes(first_row_axis, lead.rank());
  const int64_t side_by_side = rows_side_by_side(lead, first_row_axis);
  columns = length > 1 && side_by_side > 0;
  has_one_axis = std::ranges::count(lead.shape.last(row_rank), length) == 1;
  run_ = columns && side_by_side >= kStep ? side_by_side : std::max<int64_t>(rows, 1);
  if (columns) {
    block_length = even_piece(length, kColumnBlock);
    group_rows = std::clamp(kTileElements / length / kStep * kStep, kStep, kMaxGroupRows);
  } else {
    block_length = length <= kLongestWholeRow ? std::max<int64_t>(length, 1) : kRowBlock;
    group_rows =
        std::clamp<int64_t>(kTileElements / std::max<int64_t>(length, 1), 1, kMaxGroupRows);
    if (group_rows > 4) group_rows -= group_rows % 4;
  }
  group_rows = std::min(run_, group_rows);
  groups_per_run_ = ceil_div(run_, group_rows);
  groups = rows / run_ * groups_per_run_;
  blocks = rows * length == 0 ? 1 : ceil_div(length, block_length);
}

Elements RowLayout::flattened(const ArrayView& view) const {
  if (!columns) return Elements(view);
  int64_t shape[kMaxRank], strides[kMaxRank];
  std::ranges::rotate_copy(view.shape, view.shape.end() - row_rank_, shape);
  std::ranges::rotate_copy(view.strides, view.strides.end() - row_rank_, strides);
  const size_t rank = view.rank();
  return Elements({view.data, view.dtype, {shape, rank}, {strides, rank}, view.byte_swapped});
}

}  // namespace nonlin::cpu
