// Takes rows through a kernel of kernels/rows.h, tile by tile.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>

#include "cpu/access/row_layout.h"
#include "cpu/kernels/rows.h"
#include "cpu/runtime/interrupt.h"
#include "cpu/runtime/isa.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/threads.h"

namespace nonlin::cpu {

/// Where a tile starts in the arrays, and whose scratch its group uses.
struct TileOrigin {
  int64_t group, row, along;
  int slot;
};

template <class T>
class RowLoop {
 public:
  struct Arrays {
    /// As an aggregate, all its kilobytes would be zeroed, which a small call would notice.
    Arrays(const RowLayout& layout, const ArrayView& input) : x(layout.flattened(input)) {}

    Elements x;
    std::optional<Elements> other, out, aux[kMaxAux];
    /// In the place of an auxiliary input that all rows share: its number for each place.
    const T* shared_aux[kMaxAux] = {};
    bool has_batch_sums[kBatchSums] = {};
  };

  RowLoop(const RowLayout& layout, const Arrays& arrays, const RowKernel<T>& kernel,
          const Params& params)
      : layout_(layout),
        arrays_(arrays),
        kernel_(kernel),
        params_(params),
        has_batch_sums_(arrays.has_batch_sums[0] || arrays.has_batch_sums[1]),
        writes_(arrays.out || has_batch_sums_),
        keeps_(kernel.keeps && writes_ && (layout.blocks == 1 || kernel.traits.is_local)),
        is_large_(should_stream(layout.rows * layout.length, 2 + !!arrays.other, kTypeOf<T>)),
        fits_cache_(
            !should_stream(layout.rows * layout.length * 3 / 2, 2 + !!arrays.other, kTypeOf<T>)),
        pitch_(
            round_up(layout.group_rows,
                     layout.group_rows < kStep / 4 && layout.kind == TileKind::rows ? 1 : kStep)),
        stride_(buffer_stride()),
        parts_(int(std::min<int64_t>(part_count(layout.rows * layout.length, kMinPerThread),
                                     std::max<int64_t>(layout.groups * layout.blocks, 1)))),
        splits_groups_(layout.blocks > 1 && layout.groups < 4 * parts_),
        buffers_{buffers(true),
                 buffers(bool(arrays.other)),
                 buffers(keeps_),
                 buffers(writes_),
                 buffers(layout.kind == TileKind::transposed),
                 buffers(bool(arrays.aux[0])),
                 buffers(bool(arrays.aux[1])),
                 buffers(bool(arrays.aux[2]))},
        fields_(slots(), layout.blocks * kRowFields * pitch_),
        slab_groups_(groups_in_slab()),
        slab_sums_{{arrays.has_batch_sums[0] ? slabs() : 0, layout.length},
                   {arrays.has_batch_sums[1] ? slabs() : 0, layout.length}} {}

  int slots() const { return splits_groups_ ? 1 : parts_; }

  /// A slab is a run of groups with batch sums of its own, which one thread adds to in order.
  int64_t slabs() const { return ceil_div(layout_.groups, slab_groups_); }
  const Scratch<T>& slab_sums(int which) const { return slab_sums_[which]; }

  /// Calls the hooks' before_finish(tile, origin) and after_finish() once for each group,
  /// before_sums() before a tile is first summed, and after_result() once a tile's result is in
  /// tile.out.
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
      for_each_index(layout_.groups, 1, [&](int, int64_t group) {
        run_group(group, 0, in_parallel, hooks);
        return !should_stop();
      });
    } else {
      const int parts = int(std::clamp<int64_t>(slabs(), 1, parts_));
      for_each_index(slabs(), parts, [&](int part, int64_t slab) {
        const auto in_turn = [&](bool backwards, auto visit) {
          for_each_block(part, 0, layout_.blocks, backwards, visit);
        };
        const int64_t end = std::min(layout_.groups, (slab + 1) * slab_groups_);
        for (int64_t group = slab * slab_groups_; group < end; ++group) {
          // A broadcast input can be far larger than its memory. Asking costs a small tile much.
          if ((group % 16 == 15 || layout_.blocks > 1) && should_stop()) return false;
          run_group(group, part, in_turn, hooks);
        }
        return true;
      });
    }
  }

 private:
  static constexpr int64_t kMinPerThread = 16384;
  /// No instruction set bundles longer rows.
  static constexpr int64_t kShortRow = 192;
  static constexpr int64_t kLeastUnalignedStream = 8192;
  enum Buffer { kX, kOther, kKept, kOut, kPacked, kAux, kBuffers = kAux + kMaxAux };

  /// A thread leaves out the rest once visit() has returned false.
  template <class Visit>
  static void for_each_index(int64_t count, int parts, Visit visit) {
    parallel_for(count, parts, [&](int part, int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end && visit(part, i);) ++i;
      finish_streaming();
    });
  }

  template <class Visit>
  static void for_each_block(int part, int64_t begin, int64_t end, bool backwards, Visit visit) {
    for (int64_t i = begin; i < end; ++i) visit(part, backwards ? end - 1 - (i - begin) : i);
  }

  /// With the root of the rows in each slab, both sums stay short and their scratch small.
  int64_t groups_in_slab() const {
    if (!has_batch_sums_) return 1;
    const int64_t rows =
        std::max<int64_t>(std::sqrt(layout_.rows), std::min<int64_t>(32, layout_.rows / 2));
    return std::max<int64_t>(ceil_div(rows, layout_.group_rows), 1);
  }

  void start_group(int64_t group, int slot) const {
    for (int64_t block = 0; block < layout_.blocks && kernel_.rescales; ++block) {
      T* fields = fields_[slot] + block * kRowFields * pitch_;
      std::fill_n(fields + kScale * pitch_, pitch_, 1);
      std::fill_n(fields + kShift * pitch_, pitch_, 0);
      std::fill_n(fields + kGain * pitch_, pitch_, kFirstGain<T>);
    }
    for (int i = 0; i < kBatchSums && group % slab_groups_ == 0; ++i) {
      if (arrays_.has_batch_sums[i])
        std::fill_n(slab_sums_[i][group / slab_groups_], layout_.length, 0);
    }
  }

  int64_t buffer_stride() const {
    if (layout_.kind == TileKind::rows) return layout_.block_length;
    if (layout_.kind == TileKind::narrow) return layout_.group_rows;
    // An odd number of cache lines, so that the columns do not share sets of the cache.
    return pitch_ + kCacheLine / sizeof(T);
  }

  /// What is kept is in whole vectors, and a last bundle's rows each take a bundle's room.
  int64_t buffer_length() const {
    if (layout_.kind == TileKind::narrow)
      return std::max<int64_t>(layout_.group_runs, 2) * layout_.line_room * layout_.block_length +
             kStep;
    if (layout_.kind != TileKind::rows) return stride_ * layout_.block_length;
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
      if (!arrays_.out) return;
      hooks.after_result(tile, origin);
      if (tile.out == buffer(part, kOut)) copy_out(tile, origin, part);
    };
    start_group(group, slot);
    if (layout_.blocks == 1) {
      RowTile<T> tile = load(origin_of(0), slot);
      // With several rows the stages overlap, which keeps the memory busy with unaligned stores.
      if (kernel_.overlaps && !tile.columns && !is_short(tile) && tile.rows > 1)
        tile.stream = false, tile.prefetch_distance = 0;
      tile.does_sums = true;
      hooks.before_sums(tile, origin_of(0));
      hooks.before_finish(tile, origin_of(0));
      write_result(tile, origin_of(0), slot);
      return hooks.after_finish(tile, origin_of(0));
    }

    RowTile<T> first{};
    const bool writes_at_once = kernel_.traits.is_local && writes_;
    int turn = 0;
    do {
      for_blocks(false, [&](int part, int64_t block) {
        RowTile<T> tile = load(origin_of(block), part);
        tile.fields += block * kRowFields * pitch_;
        tile.does_sums = true;
        if (turn == 0) hooks.before_sums(tile, origin_of(block));
        if (writes_at_once) {
          write_result(tile, origin_of(block), part);
        } else {
          keep_in_out(tile, part);
          tile.out = nullptr;
          kernel_.run(params_, tile);
        }
        if (block == 0) first = tile;
      });
      hooks.before_finish(first, origin_of(0));
    } while (!kernel_.merge(params_, first, layout_.blocks, turn++ < kMaxRescales));
    hooks.after_finish(first, origin_of(0));
    if (!writes_ || writes_at_once) return;
    // Backwards, since the last blocks are the ones still in the cache.
    for_blocks(true, [&](int part, int64_t block) {
      RowTile<T> tile = load(origin_of(block), part);
      if (kernel_.finishes_by_block) tile.fields += block * kRowFields * pitch_;
      keep_in_out(tile, part);
      write_result(tile, origin_of(block), part);
    });
  }

  /// A whole block of a row that fits the last-level cache need not compute its terms twice.
  void keep_in_out(RowTile<T>& tile, int part) const {
    if (kernel_.finishes_by_block && !tile.columns && tile.length == layout_.block_length &&
        tile.out != tile.x && tile.out != buffer(part, kOut) && layout_.length <= 1 << 21) {
      tile.kept = tile.out, tile.stream = false;
    }
  }

  static int64_t size_of(const RowTile<T>& tile) { return tile.runs * tile.rows * tile.length; }
  static bool is_short(const RowTile<T>& tile) { return tile.length <= kShortRow; }

  Scratch<T> buffers(bool needed) const { return {parts_, needed ? buffer_length() : 0}; }
  T* buffer(int part, int which) const { return buffers_[which][part]; }

  RowTile<T> load(const TileOrigin& origin, int part) const {
    RowTile<T> tile{};
    tile.rows = layout_.rows_from(origin.row);
    tile.runs = layout_.runs_from(origin.row);
    tile.length = std::min(layout_.block_length, layout_.length - origin.along);
    tile.columns = layout_.kind != TileKind::rows;
    tile.fields = fields_[origin.slot];
    tile.pitch = pitch_;
    tile.fits_cache = fits_cache_;
    tile.line_room = layout_.line_room;
    tile.prefetch_distance = tile.line_room   ? tile.rows * tile.length
                             : tile.columns   ? 3 * kStep
                             : is_short(tile) ? 16 * kShortRow
                                              : tile.length;
    if (keeps_) tile.kept = buffer(part, kKept);
    if (kernel_.least_halves && find_halves(tile, origin)) return tile;

    tile.storage = kTypeOf<T>;
    const int64_t own_stride = stride_in_arrays(tile, origin, kTypeOf<T>);
    tile.stride = own_stride ? own_stride : stride_;
    const auto find = [&](const Elements& array) {
      return own_stride ? find_in(array, tile, origin, kTypeOf<T>) : nullptr;
    };
    const auto read = [&](const Elements& array, int which) {
      if (T* found = find(array)) return found;
      copy_in(array, tile, origin, part, buffer(part, which));
      return buffer(part, which);
    };
    tile.x = read(arrays_.x, kX);
    if (arrays_.other) tile.other = read(*arrays_.other, kOther);
    for (int i = 0; i < kMaxAux; ++i) {
      if (const std::optional<Elements>& aux_input = arrays_.aux[i]) {
        const int64_t first = layout_.index(origin.row, origin.along);
        // As a mask of padding does, for all the queries of one sequence.
        if (!tile.columns && tile.rows > 1 && aux_input->repeats(first, tile.length, tile.rows)) {
          aux_input->copy_to(buffer(part, kAux + i), first, tile.length);
          tile.aux[i] = {buffer(part, kAux + i), true};
        } else {
          tile.aux[i] = {read(*aux_input, kAux + i), false};
        }
      }
      if (arrays_.shared_aux[i]) tile.aux[i] = {arrays_.shared_aux[i] + origin.along, true};
    }
    for (int i = 0; i < kBatchSums; ++i) {
      if (!arrays_.has_batch_sums[i]) continue;
      tile.batch_sums[i] = slab_sums_[i][origin.group / slab_groups_] + origin.along;
    }
    if (writes_) {
      T* found = arrays_.out ? find(*arrays_.out) : nullptr;
      tile.out = found ? found : buffer(part, kOut);
      // A cache line that is written both ways takes as long as thousands of elements.
      const bool has_whole_lines = (uintptr_t(found) | tile.stride * sizeof(T)) % kCacheLine == 0;
      tile.stream = found && found != tile.x && found != tile.other && !tile.columns &&
                    (has_whole_lines ? !is_short(tile) : tile.length >= kLeastUnalignedStream) &&
                    is_large_;
    }
    return tile;
  }

  T* find_in(const Elements& array, const RowTile<T>& tile, const TileOrigin& origin,
             DType as) const {
    const int64_t count = layout_.kind == TileKind::columns ? tile.rows : size_of(tile);
    return static_cast<T*>(array.find(layout_.index(origin.row, origin.along), count, as));
  }

  /// Whether the kernel can take the tile where it lies in 16-bit arrays, without ragged vectors.
  bool find_halves(RowTile<T>& tile, const TileOrigin& origin) const {
    const DType type = arrays_.x.dtype();
    if (!is_half(type) || !arrays_.out) return false;
    if ((tile.columns ? tile.rows : tile.length) < kernel_.least_halves) return false;
    tile.storage = type;
    tile.stride = stride_in_arrays(tile, origin, type);
    T* const x = find_in(arrays_.x, tile, origin, type);
    T* const other = find_in(*arrays_.other, tile, origin, type);
    T* const out = find_in(*arrays_.out, tile, origin, type);
    if (!tile.stride || !x || !other || !out || (tile.columns && (out == x || out == other)))
      return false;
    tile.x = x, tile.other = other, tile.out = out;
    return true;
  }

  /// The stride with which a tile can be used where it lies, or 0 if it has to be copied.
  int64_t stride_in_arrays(const RowTile<T>& tile, const TileOrigin& origin, DType as) const {
    if (layout_.kind == TileKind::transposed) return 0;
    if (layout_.kind != TileKind::columns || layout_.length == 1) return stride_;
    if (!layout_.has_one_axis || (writes_ && !arrays_.out)) return 0;
    const auto stride_in = [&](const Elements& array) -> int64_t {
      const auto line = [&](int64_t i) {
        return static_cast<char*>(array.find(layout_.index(origin.row, i), tile.rows, as));
      };
      const char *first = line(0), *second = line(1);
      return first && second ? (second - first) / item_size(as) : 0;
    };
    const int64_t stride = stride_in(arrays_.x);
    for (const auto* array :
         {&arrays_.other, &arrays_.out, &arrays_.aux[0], &arrays_.aux[1], &arrays_.aux[2]}) {
      if (*array && stride_in(**array) != stride) return 0;
    }
    return stride;
  }

  void copy_in(const Elements& array, const RowTile<T>& tile, const TileOrigin& origin, int part,
               T* to) const {
    const int64_t first = layout_.index(origin.row, origin.along), count = size_of(tile);
    if (layout_.kind == TileKind::columns) {
      array.copy_lines_to(to, lines_of(tile, first));
    } else if (layout_.kind == TileKind::transposed) {
      const T* packed = array.read(first, count, buffer(part, kPacked));
      transposer().to_columns(packed, tile.rows, tile.length, to, stride_);
    } else {
      array.copy_to(to, first, count);
    }
  }

  void copy_out(const RowTile<T>& tile, const TileOrigin& origin, int part) const {
    const Elements& out = *arrays_.out;
    const int64_t first = layout_.index(origin.row, origin.along), count = size_of(tile);
    if (layout_.kind == TileKind::columns) {
      out.copy_lines_from(tile.out, lines_of(tile, first));
    } else if (layout_.kind == TileKind::transposed) {
      T* found = out.find<T>(first, count);
      T* packed = found ? found : buffer(part, kPacked);
      transposer().to_rows(packed, tile.rows, tile.length, tile.out, stride_);
      out.write(first, count, packed);
    } else {
      out.write(first, count, tile.out);
    }
  }

  Elements::Lines lines_of(const RowTile<T>& tile, int64_t first) const {
    return {first, tile.rows, layout_.rows, tile.length, stride_, layout_.has_one_axis};
  }
  static const TransposeKernels<T>& transposer() { return selected_kernels().transpose.of<T>(); }

  const RowLayout& layout_;
  const Arrays& arrays_;
  const RowKernel<T>& kernel_;
  const Params& params_;
  const bool has_batch_sums_, writes_, keeps_, is_large_, fits_cache_;
  const int64_t pitch_, stride_;
  const int parts_;
  /// Too few groups for the threads, which then share the blocks of each.
  const bool splits_groups_;
  const Scratch<T> buffers_[kBuffers], fields_;
  const int64_t slab_groups_;
  const Scratch<T> slab_sums_[kBatchSums];
};

}  // namespace nonlin::cpu
