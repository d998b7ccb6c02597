// For a row op that may take its sums again in another scaling. Its rescale() and finish() are
// long, so they run between the stages, with one row in each lane.
#pragma once

#include "cpu/kernels/rows.h"
#include "simd/lanes.h"

namespace nonlin::NL_ISA {

/// A struct that holds nothing but vectors, as an array.
template <class V, int kCount>
struct Members {
  V each[kCount];
};

template <template <class> class Function, class T>
struct Rescaling {
  using R = Register<T>;
  using Op = Function<R>;
  using Tile = cpu::RowTile<T>;
  /// A Row holds nothing but vectors.
  static constexpr int kMembers = sizeof(typename RowOpInfo<Op, R>::Row) / sizeof(R);
  static_assert(kMembers <= cpu::kRowFields - cpu::kFinished);
  /// So many stay in the first-level cache from their sums to their result.
  static constexpr int64_t kChunkElements = 8192 / sizeof(T);

  /// What conclude() has stored.
  template <class Row, class Sweep>
  static NL_INLINE Row finished(Sweep sweep) {
    return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) NL_LAMBDA {
      return Row{sweep.get(cpu::kFinished + kIndex)...};
    }(std::make_integer_sequence<int, kMembers>());
  }

  /// Finishes the rows from their sums. Returns false if it has given some a new scaling instead,
  /// in each block. The others keep theirs, and so get the same sums again.
  static NL_INLINE bool conclude(const Op& op, const Tile& tile, int64_t blocks, bool may_rescale) {
    const auto field = [&](int64_t which) NL_LAMBDA { return tile.fields + which * tile.pitch; };
    bool is_done = true;
    for (int64_t row = 0; row < tile.rows; row += R::size) {
      const Place<R, true> at{row, tile.rows - row};
      // The lanes past the last row get sums that are content with their scaling.
      Totals<R> totals{};
      totals.scaling = {at.load(field(cpu::kScale), 1), at.load(field(cpu::kShift)),
                        at.load(field(cpu::kGain), 1)};
      for_each_sum(
          op, [&](int i) NL_LAMBDA { totals.sums[i] = at.load(field(cpu::kSums + i), i == 0); });
      if (Scaling<R> next; may_rescale && any(op.rescale(totals, next))) {
        for (int64_t first = 0; first < blocks * cpu::kRowFields; first += cpu::kRowFields) {
          at.store(field(first + cpu::kScale), next.scale);
          at.store(field(first + cpu::kShift), next.shift);
          at.store(field(first + cpu::kGain), next.gain);
        }
        is_done = false;
        continue;
      }
      auto members = __builtin_bit_cast(Members<R, kMembers>, op.finish(totals));
#pragma GCC unroll 8
      for (int i = 0; i < kMembers; ++i) at.store(field(cpu::kFinished + i), members.each[i]);
    }
    return is_done;
  }

  /// Calls run_stages(chunk) for the sums and for the result, as the tile asks.
  static NL_INLINE void run(const Params& params, const Tile& given, auto run_stages) {
    Op op = make_op<Op>(params);
    Tile chunk = given;
    const bool does_sums = given.does_sums, does_result = given.does_result;
    const int64_t fitting = kChunkElements / (chunk.length + !chunk.length);
    const int64_t step = chunk.columns  ? chunk.rows
                         : fitting >= 4 ? fitting / 4 * 4
                                        : fitting + !fitting;
    const int64_t distance = step * chunk.stride;
    // Fetching ahead would push a long row out of that cache, which only main memory is worth.
    if (!chunk.columns)
      chunk.prefetch_distance = distance <= 2 * kChunkElements || chunk.stream ? distance : 0;
    for (int64_t left = given.rows;;) {
      chunk.rows = left < step ? left : step;
      for (int turn = 0; does_sums; ++turn) {
        chunk.does_sums = true, chunk.does_result = false;
        chunk.knows_moments = given.knows_moments && turn == 0;
        run_stages(chunk);
        if (!does_result || conclude(op, chunk, 1, turn < kMaxRescales)) break;
      }
      chunk.does_sums = false, chunk.does_result = true;
      if (does_result) run_stages(chunk);
      if ((left -= step) <= 0) return;

      chunk.fields += step, chunk.x += distance;
      if (chunk.out) chunk.out += distance;
      if (Op::traits.has_other) chunk.other += distance;
#pragma GCC unroll 3
      for (cpu::RowAux<T>& aux_input : chunk.aux) {
        if (aux_input.data && !aux_input.is_shared) aux_input.data += distance;
      }
    }
  }
};

}  // namespace nonlin::NL_ISA
