// Takes rows through a kernel of kernels/rows.h, tile by tile.
//
// The tiles follow from the shape and the strides alone, so no sum depends on the threads.
#pragma once

#include <algorithm>
#include <optional>

#include "cpu/access/elements.h"
#include "cpu/kernels/rows.h"
#include "cpu/runtime/interrupt.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/threads.h"

namespace nonlin::cpu {

/// How arrays of one shape are cut. A group of rows is one tile, or one for each block along them.
class RowLayout {
 public:
  /// The last `row_rank` axes make a row. The strides of `lead` decide the direction of the work.
  RowLayout(const ArrayView& lead, int row_rank);

  /// Numbers an array's elements so that those of a tile come in runs.
  Elements flattened(const ArrayView& view) const;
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

  RowLoop(const RowLayout& layout, const Arrays& arrays, const RowKernel<T>& kernel,
          const Params& params)
      : layout_(layout),
        arrays_(arrays),
        kernel_(kernel),
        params_(params),
        keeps_(kernel.keeps && arrays.out && layout.blocks == 1),
        pitch_(layout.columns ? round_up(layout.group_rows, kStep) : layout.group_rows),
        // An odd number of cache lines, so that the columns do not share sets of the cache.
        stride_(layout.columns ? pitch_ + kCacheLine / sizeof(T) : layout.block_length),
        parts_(int(std::min<int64_t>(part_count(layout.rows * layout.length, kMinPerThread),
                                     std::max<int64_t>(layout.groups * layout.blocks, 1)))),
        splits_groups_(layout.blocks > 1 && layout.groups < 4 * parts_),
        buffers_{buffers(true), buffers(bool(arrays.other)), buffers(bool(arrays.weights)),
                 buffers(keeps_), buffers(bool(arrays.out))},
        fields_(slots(), layout.blocks * kRowFields * pitch_) {}

  int slots() const { return splits_groups_ ? 1 : parts_; }

  /// Calls the hooks' before_finish(tile, origin) and after_finish() once for each group, and
  /// after_result() once a tile's result is in tile.out.
  template <class Hooks>
  void run(const Hooks& hooks) const {
    if (splits_groups_) {
      const int parts = int(std::min<int64_t>(parts_, layout_.blocks));
      const auto in_parallel = [&](bool backwards, auto visit) {
        parallel_for(layout_.blocks, parts, [&](int part, int64_t begin, int64_t end) {
          for_each_block(part, begin, end, backwards, visit);
          finish_streaming();
        });
      };
      for_each_index(layout_.groups, 1,
                     [&](int, int64_t group) { run_group(group, 0, in_parallel, hooks); });
    } else {
      for_each_index(layout_.groups, parts_, [&](int part, int64_t group) {
        const auto in_turn = [&](bool backwards, auto visit) {
          for_each_block(part, 0, layout_.blocks, backwards, visit);
        };
        run_group(group, part, in_turn, hooks);
      });
    }
  }

 private:
  static constexpr int64_t kMinPerThread = 16384;
  /// No instruction set bundles longer rows.
  static constexpr int64_t kShortRow = 128;
  enum Buffer { kX, kOther, kWeights, kKept, kOut, kBuffers };

  template <class Visit>
  static void for_each_index(int64_t count, int parts, Visit visit) {
    parallel_for(count, parts, [&](int part, int64_t begin, int64_t end) {
      // A broadcast input can be far larger than its memory.
      for (int64_t i = begin; i < end && !should_stop(); ++i) visit(part, i);
      finish_streaming();
    });
  }

  template <class Visit>
  static void for_each_block(int part, int64_t begin, int64_t end, bool backwards, Visit visit) {
    for (int64_t i = begin; i < end; ++i) visit(part, backwards ? end - 1 - (i - begin) : i);
  }

  /// What is kept is in whole vectors, and a last bundle's rows each take a bundle's
  /// room.
  int64_t buffer_length() const {
    if (layout_.columns) return stride_ * layout_.block_length;
    const int64_t rows = layout_.group_rows + (layout_.block_length <= kShortRow ? 12 : 0);
    return rows * round_up(layout_.block_length, kStep) + kStep;
  }

  template <class ForBlocks, class Hooks>
  void run_group(int64_t group, int slot, ForBlocks for_blocks, const Hooks& hooks) const {
    const auto origin_of = [&, row = layout_.first_row(group)](int64_t block) {
      return TileOrigin{group, row, block * layout_.block_length, slot};
    };
    const auto write_result = [&](RowTile<T>& tile, const TileOrigin& origin, int part) {
      tile.does_result = true;
      kernel_.run(params_, tile);
      if (!tile.out) return;
      hooks.after_result(tile, origin);
      if (tile.out != buffer(part, kOut)) return;
      for_each_run(tile, origin, [&](int64_t index, int64_t count, int64_t offset) {
        arrays_.out->write(index, count, tile.out + offset);
      });
    };
    if (layout_.blocks == 1) {
      RowTile<T> tile = load(origin_of(0), slot);
      // With several rows the stages overlap, which keeps the memory busy with unaligned stores.
      if (kernel_.overlaps && !tile.columns && !is_short(tile) && tile.rows > 1)
        tile.stream = false, tile.ahead = 0;
      tile.does_sums = true;
      hooks.before_finish(tile, origin_of(0));
      write_result(tile, origin_of(0), slot);
      return hooks.after_finish(tile, origin_of(0));
    }

    RowTile<T> first{};
    for_blocks(false, [&](int part, int64_t block) {
      RowTile<T> tile = load(origin_of(block), part);
      tile.fields += block * kRowFields * pitch_;
      tile.does_sums = true;
      tile.out = nullptr;
      kernel_.run(params_, tile);
      if (block == 0) first = tile;
    });
    hooks.before_finish(first, origin_of(0));
    kernel_.merge(params_, first, layout_.blocks);
    hooks.after_finish(first, origin_of(0));
    if (!arrays_.out) return;
    // Backwards, since the last blocks are the ones still in the cache.
    for_blocks(true, [&](int part, int64_t block) {
      RowTile<T> tile = load(origin_of(block), part);
      write_result(tile, origin_of(block), part);
    });
  }

  static bool is_short(const RowTile<T>& tile) { return tile.length <= kShortRow; }

  Scratch<T> buffers(bool needed) const { return {parts_, needed ? buffer_length() : 0}; }
  T* buffer(int part, Buffer which) const { return buffers_[which][part]; }

  RowTile<T> load(const TileOrigin& origin, int part) const {
    RowTile<T> tile{};
    tile.rows = layout_.rows_from(origin.row);
    tile.length = std::min(layout_.block_length, layout_.length - origin.along);
    tile.columns = layout_.columns;
    tile.fields = fields_[origin.slot];
    tile.pitch = pitch_;
    tile.ahead = tile.columns ? 2 * kStep : is_short(tile) ? 16 * kShortRow : tile.length;
    if (keeps_) tile.kept = buffer(part, kKept);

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

  const RowLayout& layout_;
  const Arrays& arrays_;
  const RowKernel<T>& kernel_;
  const Params& params_;
  const bool keeps_;
  const int64_t pitch_, stride_;
  const int parts_;
  /// Too few groups for the threads, which then share the blocks of each.
  const bool splits_groups_;
  const Scratch<T> buffers_[kBuffers], fields_;
};

}  // namespace nonlin::cpu
