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
/// A shorter row has too many elements outside its aligned packs.
constexpr int kShortestUnaligned = 128;
/// With this much for each of its threads, what a multiprocessor reads again is still in its cache.
constexpr int kStreamedBytesEach = 256;
/// The same in elements, for the general and the typed access, which have few loads in flight.
constexpr int kStreamedItems[] = {8, 32};
/// A longer row would not stay in the second-level cache either.
constexpr int kMostUnsplitBytes = 1 << 20;
/// A multiprocessor takes this many pieces at once, so that some load while others compute.
constexpr int kPiecesAtOnce = 4;
constexpr int kMaxPieces = 1024;

/// Whether each row is adjacent elements, and starts at a multiple of `alignment` bytes.
bool is_contiguous(const RowArray& array, int alignment) {
  bool holds = array.step() == item_size(array.starts.dtype) &&
               uintptr_t(array.starts.data) % alignment == 0;
  for (const Axis& axis : array.starts.axes.axes)
    holds &= axis.length <= 1 || axis.stride % alignment == 0;
  return holds;
}

}  // namespace

RowPlan::RowPlan(const Queue& queue, int row_rank, const ArrayView& x, const OptionalView& other,
                 const OptionalView& out, DType compute, std::span<const OptionalView> aux,
                 bool has_mask) {
  rows.count = x.size_of_axes(0, x.rank() - row_rank);
  rows.length = x.size_of_axes(x.rank() - row_rank, x.rank());
  rows.x = {x_.emplace(queue, x).view(), row_rank};
  if (other) rows.other = {other_.emplace(queue, *other).view(), row_rank};
  if (out) rows.out = {out_.emplace(queue, *out).view(), row_rank};
  for (size_t i = 0; i < aux.size(); ++i) {
    if (aux[i]) rows.aux[i] = {aux_[i].emplace(queue, *aux[i]).view(), row_rank};
  }
  choose_access(compute, has_mask);
}

void RowPlan::choose_access(DType compute, bool has_mask) {
  const DType dtype = rows.x.starts.dtype;
  const int width = kPackBytes / item_size(dtype);
  bool is_typed = is_float(dtype) && compute_type(dtype) == compute;
  bool has_packs = true, is_aligned = rows.length % width == 0;
  for (const RowArray* array : {&rows.x, &rows.other, &rows.out}) {
    if (!array->starts.data) continue;
    is_typed &= array->starts.dtype == dtype && array->along.count == 1;
    has_packs &= is_contiguous(*array, 1);
    is_aligned &= is_contiguous(*array, kPackBytes);
  }
  for (const RowArray& aux_input : rows.aux) {
    const DType own = aux_input.starts.dtype;
    if (!aux_input.starts.data) continue;
    is_typed &=
        aux_input.along.count == 1 && (own == dtype || own == compute || own == DType::uint8);
    has_packs &= (own == DType::uint8) == (has_mask && &aux_input == rows.aux);
    is_aligned &= is_contiguous(aux_input, std::min(kPackBytes, width * item_size(own)));
  }
  has_packs &= is_aligned || rows.length >= kShortestUnaligned;
  access = !is_typed    ? RowAccess::general
           : !has_packs ? RowAccess::typed
           : is_aligned ? RowAccess::aligned_packs
                        : RowAccess::packs;
}

bool RowPlan::lie_side_by_side() const {
  const Axis across = rows.x.starts.axes.axes[0];
  return access >= RowAccess::typed && across.length >= kMinSideBySide &&
         std::abs(across.stride) < std::abs(rows.x.step());
}

int64_t RowPlan::row_bytes() const { return rows.length * item_size(rows.x.starts.dtype); }

void RowPlan::set_team(int64_t wanted, int threads) {
  const bool side_by_side = lie_side_by_side();
  int64_t team = std::clamp<int64_t>(wanted, 1, side_by_side ? threads / kWarp : threads);
  if (!side_by_side) {
    // Two packs are a sector, which is the least that the memory moves.
    const int64_t least = std::min<int64_t>(ceil_div(row_bytes(), kPackBytes), 2);
    team = std::max({team, least, std::min<int64_t>(ceil_div(row_bytes(), kMinBytesEach), kWarp)});
    team = team > kWarp ? round_up(team, kWarp) : std::bit_ceil(uint64_t(team));
  }
  rows.team = int(team);
  rows.by_team = QuickDivisor(team);
  rows.side_by_side = side_by_side && team > 1;
  rows.tile_rows = rows.side_by_side ? kWarp : team > kWarp ? 1 : kSmallBlock / rows.team;
  rows.warp_slots = std::bit_ceil(unsigned(team / kWarp));
  rows.pieces = 1;
  rows.piece_length = rows.length;
  set_stage(Stage::all, 1);
}

bool RowPlan::choose_holding_team(int items, int threads) {
  set_team(ceil_div(rows.length, items), threads);
  return rows.length <= rows.team * items;
}

void RowPlan::choose_streaming_team(int threads, Splitting splitting) {
  const int size = item_size(rows.x.starts.dtype) * (rows.other.starts.data ? 2 : 1);
  const bool has_packs = access <= RowAccess::packs;
  const int64_t each =
      has_packs ? kStreamedBytesEach / size : kStreamedItems[access == RowAccess::typed];
  const int rows_of_block = lie_side_by_side() ? kWarp : 1;
  int64_t longest = each * threads / rows_of_block;
  if (splitting == Splitting::late) longest = has_packs ? kMostUnsplitBytes / size : 8 * longest;
  if (splitting == Splitting::never || rows.length <= longest) {
    // Whole blocks fill a multiprocessor.
    const int64_t wanted = ceil_div(rows.length, each);
    int team = threads / rows_of_block;
    while (team / 2 >= wanted && team > 1) team /= 2;
    return set_team(team, threads);
  }
  set_team(threads, threads / kPiecesAtOnce);
  rows.piece_length = round_up(ceil_div(rows.length, kMaxPieces), each * rows.team);
  rows.pieces = int(ceil_div(rows.length, rows.piece_length));
}

void RowPlan::set_stage(Stage stage, int blocks) {
  rows.stage = stage;
  rows.blocks = blocks;
  rows.by_blocks = QuickDivisor(blocks);
}

Grid RowPlan::grid(int numbers, int size) const {
  const int threads = rows.team * rows.tile_rows;
  const int slots = rows.side_by_side ? threads : rows.team > kWarp ? kWarp : 0;
  return {ceil_div(rows.count, rows.tile_rows) * rows.blocks, threads, slots * numbers * size};
}

}  // namespace nonlin::cuda
