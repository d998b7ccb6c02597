#include "cpu/access/row_layout.h"

#include <cstdlib>
#include <limits>

#include "cpu/kernels/transpose.h"
#include "cpu/sizes.h"

namespace nonlin::cpu {
namespace {

constexpr int64_t kTileElements = 32768;
/// Longer runs along memory gain a light op more than staying in the second-level cache does.
constexpr int64_t kLightTileElements = 8 * kTileElements;
constexpr int64_t kMaxGroupRows = 1024;
/// Up to this length a row stays in the second-level cache, with what is kept of it.
constexpr int64_t kLongestWholeRow = 65536;
static_assert(kTileElements <= kLongestWholeRow, "a tile of several rows holds them whole");
constexpr int64_t kRowBlock = 16384;
constexpr int64_t kColumnBlock = 1024;
/// With fewer rows side by side, too many lanes would idle.
constexpr int64_t kMinColumns = 8;

/// Fewer elements would not pay for a tile of their own.
constexpr int64_t kLeastNarrowTile = 1024;
/// But from this width on they share a tile, since copies would gain them few lanes.
constexpr int64_t kLeastSharedRoom = 16;
constexpr int64_t kWidestNarrowTile = 256;
/// A tile that goes through buffers stays in the first-level cache with them.
constexpr int64_t kBufferedTileElements = 4096;

/// In bytes, from one element of a row to the nearest other.
int64_t step_along(const ArrayView& view, int first_row_axis) {
  int64_t step = std::numeric_limits<int64_t>::max();
  for (int axis = first_row_axis; axis < view.rank(); ++axis) {
    if (view.shape[axis] > 1) step = std::min(step, std::abs(view.strides[axis]));
  }
  return step;
}

/// The first of the last axes before the row's that lie within one step along it.
int first_inner_axis(const ArrayView& view, int first_row_axis, int64_t step) {
  int first = first_row_axis;
  for (int axis = first_row_axis - 1; axis >= 0; --axis) {
    const int64_t stride = std::abs(view.strides[axis]);
    // A slice may have left one of a few rows, with a stride that says nothing.
    const bool is_lone = view.shape[axis] == 1 && stride == step && step > item_size(view.dtype);
    if ((stride > 0 && stride < step) || is_lone) {
      first = axis;
    } else if (view.shape[axis] != 1) {
      break;
    }
  }
  return first;
}

/// How many rows start between one element of a row and the next, or 0 if there is room for too
/// few. That goes by the strides alone, so that slicing rows away does not change the others' sums.
int64_t rows_side_by_side(const ArrayView& view, int first_row_axis, int64_t step) {
  int64_t count = 1;
  bool has_room = false;
  const int64_t room = step / item_size(view.dtype);
  for (int axis = 0; axis < first_row_axis; ++axis) {
    const int64_t stride = std::abs(view.strides[axis]);
    if (stride == 0 || stride >= step) continue;
    count *= view.shape[axis];
    has_room = room >= kMinColumns;
  }
  return has_room ? count : 0;
}

}  // namespace

RowLayout::RowLayout(const ArrayView& lead, int row_rank, Needs needs) : row_rank_(row_rank) {
  const int first_row_axis = lead.rank() - row_rank;
  rows = lead.size_of_axes(0, first_row_axis);
  length = lead.size_of_axes(first_row_axis, lead.rank());
  const int64_t step = step_along(lead, first_row_axis), room = step / item_size(lead.dtype);
  const int64_t side_by_side = rows_side_by_side(lead, first_row_axis, step);
  const int inner_axis = first_inner_axis(lead, first_row_axis, step);
  const int64_t inner_rows = lead.size_of_axes(inner_axis, first_row_axis);
  has_one_axis = std::ranges::count(lead.shape.last(row_rank), length) == 1;
  run_ = std::max<int64_t>(rows, 1);
  outer_rank_ = first_row_axis;
  const auto whole_vectors = [&](int64_t elements) {
    return std::clamp(elements / length / kStep * kStep, kStep, kMaxGroupRows);
  };
  const bool is_converted_apart = is_half(lead.dtype) && !needs.converts_halves;
  const bool shuns_copies = needs.is_light && !is_converted_apart && first_row_axis > 0 &&
                            lead.strides[first_row_axis - 1] == item_size(lead.dtype);
  const int64_t least_narrow = needs.takes_runs && room >= kLeastSharedRoom ? 0 : kLeastNarrowTile;
  if (needs.is_local) {
    kind = TileKind::rows;
    block_length = std::clamp<int64_t>(length, 1, kBufferedTileElements);
    group_rows = 1;
  } else if (length > kLongestTransposedRow && inner_axis < first_row_axis && 0 < inner_rows &&
             inner_rows <= room && room < kWidestNarrowTile && length >= least_narrow / room) {
    kind = TileKind::narrow;
    line_room = room;
    outer_rank_ = inner_axis;
    block_length = length <= kLongestWholeRow / room ? length : kRowBlock / room / kStep * kStep;
    group_rows = run_ = inner_rows;
    if (needs.takes_runs) group_runs = std::max<int64_t>(kBufferedTileElements / room / length, 1);
  } else if (length == 1 || (length > 1 && side_by_side > 0)) {
    kind = TileKind::columns;
    outer_rank_ = 0;
    if (length > 1 && side_by_side >= kStep) run_ = side_by_side;
    block_length = even_piece(length, kColumnBlock);
    group_rows = whole_vectors(shuns_copies ? kLightTileElements : kTileElements);
  } else if (length > 1 && length <= (needs.is_light ? 4 : kLongestTransposedRow)) {
    kind = TileKind::transposed;
    block_length = length;
    group_rows = whole_vectors(kBufferedTileElements);
  } else {
    kind = TileKind::rows;
    block_length = length <= kLongestWholeRow ? std::max<int64_t>(length, 1) : kRowBlock;
    const int64_t elements = is_converted_apart ? kBufferedTileElements : kTileElements;
    group_rows = std::clamp<int64_t>(elements / std::max<int64_t>(length, 1), 1, kMaxGroupRows);
    if (group_rows > 4) group_rows -= group_rows % 4;
  }
  group_rows = std::min(run_, group_rows);
  groups_per_run_ = ceil_div(run_, group_rows);
  groups = ceil_div(rows / run_, group_runs) * groups_per_run_;
  blocks = rows * length == 0 ? 1 : ceil_div(length, block_length);
}

Elements RowLayout::flattened(const ArrayView& view) const {
  if (outer_rank_ + row_rank_ == view.rank()) return Elements(view);
  int64_t shape[kMaxRank], strides[kMaxRank];
  const auto reorder = [&](std::span<const int64_t> from, int64_t* to) {
    std::ranges::copy(from, to);
    std::rotate(to + outer_rank_, to + from.size() - row_rank_, to + from.size());
  };
  reorder(view.shape, shape);
  reorder(view.strides, strides);
  const size_t rank = view.rank();
  return Elements({view.data, view.dtype, {shape, rank}, {strides, rank}, view.byte_swapped});
}

}  // namespace nonlin::cpu
