// Takes the rows of the softmax family through their kernels, tile by tile.
//
// The tiles follow from the shape and the strides alone, so no sum depends on the threads.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>

#include "cpu/access/elements.h"
#include "cpu/kernels/softmax.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/threads.h"

namespace nonlin::cpu {

/// For sums that are too few to vectorize.
template <class T>
using Precise = std::conditional_t<sizeof(T) == 4, double, long double>;

/// How arrays of one shape are cut. A group of rows is one tile, or one for each block along them.
class RowLayout {
 public:
  /// The last `row_rank` axes make a row. The strides of `lead` decide the direction of the work.
  RowLayout(const ArrayView& lead, int row_rank);

  /// Numbers an array's elements so that those of a tile come in runs.
  Elements number(const ArrayView& view) const;
  int64_t index(int64_t row, int64_t i) const {
    return columns ? i * rows + row : row * length + i;
  }

  int64_t first_row(int64_t group) const {
    return group / groups_per_run_ * run_ + group % groups_per_run_ * group_rows;
  }
  int64_t rows_from(int64_t first_row) const {
    return std::min(group_rows, run_ - first_row % run_);
  }

  int64_t rows, length;
  /// Whether the rows lie side by side in memory.
  bool columns;
  /// Whether a row runs along one axis, and so has one stride in each array.
  bool has_one_axis;
  int64_t group_rows, block_length;
  int64_t groups, blocks;

 private:
  /// No group reaches from one run of so many rows into the next, where memory may jump.
  int64_t run_, groups_per_run_;
  ArrayView lead_;
  int row_rank_;
};

/// Where a tile starts in the arrays, and whose scratch its group uses.
struct TileOrigin {
  int64_t group, row, along;
  int slot;
};

template <class T>
class RowLoop {
 public:
  struct Arrays {
    Elements x;
    std::optional<Elements> other, weights, out;
  };

  /// `settings` gives every tile its `safe`, `keep` and `spread`.
  RowLoop(const RowLayout& layout, const Arrays& arrays, RowKernel<T> kernel, bool keeps_exps,
          const RowTile<T>& settings)
      : layout_(layout),
        arrays_(arrays),
        kernel_(kernel),
        settings_(settings),
        keeps_exps_(keeps_exps && arrays.out && layout.blocks == 1),
        pitch_(layout.columns ? round_up(layout.group_rows, kStep) : layout.group_rows),
        // An odd number of cache lines, so that the columns do not share sets of the cache.
        stride_(layout.columns ? pitch_ + kCacheLine / sizeof(T) : layout.block_length),
        parts_(int(std::min<int64_t>(part_count(layout.rows * layout.length, kLeastPerThread),
                                     std::max<int64_t>(layout.groups * layout.blocks, 1)))),
        splits_groups_(layout.blocks > 1 && layout.groups < 4 * parts_),
        buffers_{buffers(true), buffers(bool(arrays.other)), buffers(bool(arrays.weights)),
                 buffers(keeps_exps_), buffers(bool(arrays.out))},
        fields_(slots(), layout.blocks * kRowFields * pitch_) {}

  int slots() const { return splits_groups_ ? 1 : parts_; }

  /// Calls between(tile, origin) once a group's sums are whole, and after(tile, origin) once a
  /// tile's result is in tile.out. Either may be nullptr.
  template <class Between, class After>
  void run(Between between, After after) const {
    if (splits_groups_) {
      const int parts = int(std::min<int64_t>(parts_, layout_.blocks));
      const auto in_parallel = [&](bool backwards, auto visit) {
        parallel_for(layout_.blocks, parts, [&](int part, int64_t begin, int64_t end) {
          for_each_block(part, begin, end, backwards, visit);
          finish_streaming();
        });
      };
      for_each_index(layout_.groups, 1,
                     [&](int, int64_t group) { run_group(group, 0, in_parallel, between, after); });
    } else {
      for_each_index(layout_.groups, parts_, [&](int part, int64_t group) {
        const auto in_turn = [&](bool backwards, auto visit) {
          for_each_block(part, 0, layout_.blocks, backwards, visit);
        };
        run_group(group, part, in_turn, between, after);
      });
    }
  }

 private:
  static constexpr int64_t kLeastPerThread = 16384;
  /// No instruction set bundles longer rows.
  static constexpr int64_t kShortRow = 128;
  enum Buffer { kX, kOther, kWeights, kExps, kOut, kBuffers };

  template <class Visit>
  static void for_each_index(int64_t count, int parts, Visit visit) {
    parallel_for(count, parts, [&](int part, int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) visit(part, i);
      finish_streaming();
    });
  }

  template <class Visit>
  static void for_each_block(int part, int64_t begin, int64_t end, bool backwards, Visit visit) {
    for (int64_t i = begin; i < end; ++i) visit(part, backwards ? end - 1 - (i - begin) : i);
  }

  /// The exponentials are kept in whole vectors, and a last bundle's rows each take a bundle's
  /// room.
  int64_t buffer_length() const {
    if (layout_.columns) return stride_ * layout_.block_length;
    const int64_t rows = layout_.group_rows + (layout_.block_length <= kShortRow ? 12 : 0);
    return rows * round_up(layout_.block_length, kStep) + kStep;
  }

  template <class ForBlocks, class Between, class After>
  void run_group(int64_t group, int slot, ForBlocks for_blocks, Between between,
                 After after) const {
    const auto origin_of = [&, row = layout_.first_row(group)](int64_t block) {
      return TileOrigin{group, row, block * layout_.block_length, slot};
    };
    const auto finish = [&](RowTile<T> tile, const TileOrigin& origin, int part, bool with_sums) {
      tile.does_sums = with_sums;
      tile.does_result = true;
      kernel_(tile);
      if constexpr (!std::is_null_pointer_v<After>) after(tile, origin);
      if (!tile.out || tile.out != buffer(part, kOut)) return;
      for_each_run(tile, origin, [&](int64_t index, int64_t count, int64_t offset) {
        arrays_.out->write(index, count, tile.out + offset);
      });
    };
    const bool whole = layout_.blocks == 1;
    if (whole && std::is_null_pointer_v<Between>) {
      RowTile<T> tile = load(origin_of(0), slot);
      // With several rows the stages overlap, which keeps the memory busy with unaligned stores.
      if (!tile.columns && !is_short(tile) && tile.rows > 1) tile.stream = false, tile.ahead = 0;
      return finish(tile, origin_of(0), slot, true);
    }

    RowTile<T> first{};
    for_blocks(false, [&](int part, int64_t block) {
      RowTile<T> tile = load(origin_of(block), part);
      tile.fields += block * kRowFields * pitch_;
      tile.does_sums = true;
      if (!whole) std::fill_n(tile.fields, kSummedFields * pitch_, 0), tile.out = nullptr;
      kernel_(tile);
      if (block == 0) first = tile;
    });
    if (!whole) merge_blocks(first.fields, first.rows);
    if constexpr (!std::is_null_pointer_v<Between>) between(first, origin_of(0));
    if (!arrays_.out) return;
    // Backwards, since the last blocks are the ones still in the cache.
    for_blocks(true, [&](int part, int64_t block) {
      finish(whole ? first : load(origin_of(block), part), origin_of(block), part, false);
    });
  }

  static bool is_short(const RowTile<T>& tile) { return tile.length <= kShortRow; }

  Scratch<T> buffers(bool needed) const { return {parts_, needed ? buffer_length() : 0}; }
  T* buffer(int part, Buffer which) const { return buffers_[which][part]; }

  RowTile<T> load(const TileOrigin& origin, int part) const {
    RowTile<T> tile = settings_;
    tile.rows = layout_.rows_from(origin.row);
    tile.length = std::min(layout_.block_length, layout_.length - origin.along);
    tile.columns = layout_.columns;
    tile.fields = fields_[origin.slot];
    tile.pitch = pitch_;
    tile.ahead = tile.columns ? 2 * kStep : is_short(tile) ? 16 * kShortRow : tile.length;
    if (keeps_exps_) tile.exps = buffer(part, kExps);

    const int64_t own_stride = tile.columns ? shared_stride(tile, origin) : stride_;
    tile.stride = own_stride ? own_stride : stride_;
    const auto find = [&](const Elements& array) {
      const int64_t count = tile.columns ? tile.rows : tile.rows * tile.length;
      return own_stride ? array.find<T>(layout_.index(origin.row, origin.along), count) : nullptr;
    };
    const auto read = [&](const Elements& array, Buffer which) {
      if (T* found = find(array)) return found;
      for_each_run(tile, origin, [&](int64_t index, int64_t count, int64_t offset) {
        array.copy_to(buffer(part, which) + offset, index, count);
      });
      return buffer(part, which);
    };
    tile.x = read(arrays_.x, kX);
    if (arrays_.other) tile.other = read(*arrays_.other, kOther);
    if (arrays_.weights) tile.weights = read(*arrays_.weights, kWeights);
    if (arrays_.out) {
      T* found = find(*arrays_.out);
      tile.out = found ? found : buffer(part, kOut);
      tile.stream = found && found != tile.x && found != tile.other && !tile.columns &&
                    !is_short(tile) &&
                    should_stream(layout_.rows * layout_.length, 2 + !!arrays_.other, kTypeOf<T>);
    }
    return tile;
  }

  /// The stride with which a tile of columns can be used where it lies in every array, or else 0.
  int64_t shared_stride(const RowTile<T>& tile, const TileOrigin& origin) const {
    if (!layout_.has_one_axis) return 0;
    const auto stride_in = [&](const Elements& array) -> int64_t {
      const T* first = array.find<T>(layout_.index(origin.row, 0), tile.rows);
      const T* second = array.find<T>(layout_.index(origin.row, 1), tile.rows);
      return first && second ? second - first : 0;
    };
    const int64_t stride = stride_in(arrays_.x);
    for (const auto* array : {&arrays_.other, &arrays_.weights, &arrays_.out}) {
      if (*array && stride_in(**array) != stride) return 0;
    }
    return stride;
  }

  /// Calls visit(index in the arrays, count, offset in the tile).
  template <class Visit>
  void for_each_run(const RowTile<T>& tile, const TileOrigin& origin, Visit visit) const {
    if (!tile.columns)
      return visit(layout_.index(origin.row, origin.along), tile.rows * tile.length, 0);
    for (int64_t i = 0; i < tile.length; ++i) {
      visit(layout_.index(origin.row, origin.along + i), tile.rows, i * stride_);
    }
  }

  /// Brings every block's sums to the row's highest x, and adds them into the first block's.
  void merge_blocks(T* fields, int64_t rows) const {
    for (int64_t row = 0; row < rows; ++row) {
      const auto field = [&](int64_t block, int which) -> T& {
        return fields[(block * kRowFields + which) * pitch_ + row];
      };
      T highest = field(0, kHighest);
      for (int64_t b = 1; b < layout_.blocks; ++b) highest = std::max(highest, field(b, kHighest));
      Precise<T> tops = 0, rest = 0, mass = 0, gap = 0;
      for (int64_t b = 0; b < layout_.blocks; ++b) {
        const Precise<T> drop = Precise<T>(highest) - field(b, kHighest);
        if (drop == 0) {
          tops += field(b, kTops);
          rest += field(b, kRest);
        } else {
          rest += (field(b, kRest) + Precise<T>(field(b, kTops)) * kRestScale) * std::exp(-drop);
        }
        mass += field(b, kMass);
        gap += field(b, kGap) + (field(b, kMass) == 0 ? 0 : field(b, kMass) * drop);
      }
      field(0, kHighest) = highest;
      field(0, kTops) = T(tops);
      field(0, kRest) = T(rest);
      field(0, kMass) = T(mass);
      field(0, kGap) = T(gap);
    }
  }

  const RowLayout& layout_;
  const Arrays& arrays_;
  const RowKernel<T> kernel_;
  const RowTile<T> settings_;
  const bool keeps_exps_;
  const int64_t pitch_, stride_;
  const int parts_;
  /// Too few groups for the threads, which then share the blocks of each.
  const bool splits_groups_;
  const Scratch<T> buffers_[kBuffers], fields_;
};

}  // namespace nonlin::cpu
