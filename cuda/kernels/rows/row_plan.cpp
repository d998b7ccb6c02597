#include "cuda/kernels/rows/row_plan.h"

#include <bit>

#include "cuda/kernels/sizes.h"

namespace nonlin::cuda {
namespace {

/// Of a block whose teams are no larger than a warp.
constexpr int kSmallBlock = 128;
/// Where a row is short, a thread still takes this much of it, to keep the memory busy.
constexpr int kMinBytesEach = 64;
/// With fewer rows side by side, the lanes go along the rows instead.
constexpr int kMinSideBySide = 8;
/// One block takes a row up to this many times what it can hold.
constexpr int kMaxUnsplit = 8;
constexpr int kMaxPieces = 1024;

}  // namespace

RowPlan::RowPlan(const Queue& queue, int row_rank, const ArrayView& x, const OptionalView& other,
                 const OptionalView& out, DType compute, std::span<const OptionalView> sides) {
  rows.count = x.size_of_axes(0, x.rank() - row_rank);
  rows.length = x.size_of_axes(x.rank() - row_rank, x.rank());
  rows.x = {x_.emplace(queue, x).view(), row_rank};
  if (other) rows.other = {other_.emplace(queue, *other).view(), row_rank};
  if (out) rows.out = {out_.emplace(queue, *out).view(), row_rank};
  for (size_t i = 0; i < sides.size(); ++i) {
    if (sides[i]) rows.sides[i] = {sides_[i].emplace(queue, *sides[i]).view(), row_rank};
  }
  choose_access(compute);
}

void RowPlan::choose_access(DType compute) {
  const DType dtype = rows.x.starts.dtype;
  const int size = item_size(dtype);
  bool is_typed = is_float(dtype) && compute_type(dtype) == compute;
  bool has_packs = rows.length * size % kPackBytes == 0;
  for (const RowArray* array : {&rows.x, &rows.other, &rows.out}) {
    if (!array->starts.data) continue;
    is_typed &= array->starts.dtype == dtype && array->along.count == 1;
    has_packs &= array->along.axes[0].stride == size;
    has_packs &= uintptr_t(array->starts.data) % kPackBytes == 0;
    for (const Axis& axis : array->starts.axes.axes) {
      has_packs &= axis.length <= 1 || axis.stride % kPackBytes == 0;
    }
  }
  for (const RowArray& side : rows.sides) {
    const DType own = side.starts.dtype;
    if (!side.starts.data) continue;
    is_typed &= side.along.count == 1 && (own == dtype || own == compute || own == DType::uint8);
  }
  access = !is_typed ? RowAccess::general : has_packs ? RowAccess::packs : RowAccess::typed;
}

void RowPlan::choose_team(RowLimits limits) {
  const int size = item_size(rows.x.starts.dtype);
  const Axis across = rows.x.starts.axes.axes[0];
  rows.side_by_side = across.length >= kMinSideBySide &&
                      std::abs(across.stride) < std::abs(rows.x.along.axes[0].stride);

  const int64_t largest = rows.side_by_side ? limits.threads / kWarp : limits.threads;
  int64_t team = std::clamp<int64_t>(ceil_div(rows.length, limits.items), 1, largest);
  if (!rows.side_by_side) {
    team = std::max(team, std::min<int64_t>(ceil_div(rows.length * size, kMinBytesEach), kWarp));
    team = team > kWarp ? round_up(team, kWarp) : std::bit_ceil(uint64_t(team));
  }
  rows.team = int(team);

  const int64_t held = team * limits.items;
  fits = rows.length <= held;
  const bool is_split = limits.may_split && rows.length > kMaxUnsplit * held;
  rows.piece_length = is_split ? round_up(ceil_div(rows.length, kMaxPieces), held) : rows.length;
  rows.pieces = is_split ? int(ceil_div(rows.length, rows.piece_length)) : 1;
}

Grid RowPlan::grid(int numbers, int size) const {
  const int threads = rows.side_by_side   ? rows.team * kWarp
                      : rows.team > kWarp ? rows.team
                                          : kSmallBlock;
  const int slots = rows.side_by_side ? threads : rows.team > kWarp ? kWarp : 0;
  return {ceil_div(rows.count, threads / rows.team) * rows.pieces, threads, slots * numbers * size};
}

}  // namespace nonlin::cuda
