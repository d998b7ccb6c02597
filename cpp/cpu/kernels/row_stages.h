// Makes the struct of a row op into the three stages of pipeline.h: the maximum, the sums and the
// result. The build gives each op a translation unit of its own, which calls row_kernels().
#pragma once

#include "cpu/kernels/rescaling.h"
#include "cpu/kernels/sweep_choice.h"
#include "simd/half.h"

namespace nonlin::NL_ISA {
namespace {

using namespace cpu;

/// An op that rescales runs its stages apart. Each part is compiled without the others' branches.
enum class Part { all, sums, fewer_sums, result };

template <template <class> class Function, class Vector, Part kPart = Part::all,
          class Storage = typename Vector::Scalar>
struct RowStages {
  using V = Vector;
  using T = typename V::Scalar;
  using Op = Function<V>;
  using Info = RowOpInfo<Op, V>;
  using Row = typename Info::Row;
  static constexpr RowTraits kTraits = Op::traits;
  /// Without exponentials, the time goes into memory. Overlapping the stages then pays sooner, and
  /// the hardware's own prefetching is enough along a row.
  static constexpr bool kIsCheap = !kTraits.needs_max;
  /// The registers in a row of a bundle. Each costs a rounding, which longer rows compensate.
  static constexpr int kMaxBundled = kPart == Part::result          ? 2
                                     : Info::rescales               ? kPlainTerms
                                     : kIsCheap && Info::has_result ? 4
                                                                    : 12;
  static constexpr bool has_result_stage = kPart == Part::all || kPart == Part::result;
  /// A cheap op has no long chains to interleave, and more registers than two would spill.
  using ForLongSweeps = RowStages<
      Function,
      Vec<T,
          kIsCheap && has_result_stage && !kTraits.is_local && kInterleave >= 2 ? 2 : kInterleave>,
      kPart, Storage>;
  /// With one register, the chains of an exponential would run at half the speed.
  using ForLeftovers = RowStages<Function, Vec<T, kInterleave == 1 ? 1 : 2>, kPart, Storage>;
  static constexpr bool has_sums_stage = kPart != Part::result;
  /// A bit for each sum of Part::fewer_sums: those that are not known, or else the first.
  static constexpr unsigned kFewerSums = kTraits.has_other ? ~kTraits.moment_sums : 1;
  /// To keep the build short, the others have only the general loops.
  static constexpr bool kIsTuned = kInterleave > 1 && !kTraits.is_rare;
  static constexpr bool has_columns = !kTraits.is_local;
  static constexpr bool has_result = Info::has_result;
  static constexpr bool overlaps = kIsTuned && has_result && !Info::has_value && !Info::rescales;
  static constexpr bool adds_to_batch = Info::has_batch_sums && has_result_stage;
  /// Whether taking a row twice changes nothing.
  static constexpr bool may_repeat = !Info::has_batch_sums;
  static constexpr bool may_go_along_memory = overlaps && kIsCheap && !Info::keeps && may_repeat;
  static constexpr bool kFinishesByBlock = Info::keeps && kTraits.needs_max && kTraits.sums == 1 &&
                                           !Info::has_value && !kTraits.is_value_gradient;
  static constexpr bool kConvertsHalves = kIsTuned && V::is_single && kTraits.converts_halves;
  static constexpr bool may_align = !Half<Storage>;
  static constexpr bool kMasks = kTraits.neutral_x != kTraits.neutral_x;
  static constexpr double kPadding = kTraits.needs_max ? -V::infinity
                                     : kMasks          ? 0
                                                       : kTraits.neutral_x;

  const Op& op;
  const Params& params;

  static NL_INLINE const Storage* stored(const T* array) {
    return reinterpret_cast<const Storage*>(array);
  }
  static NL_INLINE Storage* stored(T* array) { return reinterpret_cast<Storage*>(array); }

  template <int kWhich>
  static NL_INLINE V aux_input(auto sweep, auto at) {
    const RowAux<T>& given = sweep.tile.aux[kWhich];
    V absent = kTraits.absent(kWhich);
    if constexpr (kWhich >= kTraits.aux_count) {
      return absent;
    } else {
      if (given.data) [[likely]]
        return sweep.load_aux(at, given);
      return kTraits.has_mask && kWhich == 0 ? at.masked(absent) : absent;
    }
  }

  static NL_INLINE Element<V> element(auto sweep, auto at) {
    const RowTile<T>& tile = sweep.tile;
    Element<V> e{at.load(stored(tile.x), kPadding),
                 0,
                 {aux_input<0>(sweep, at), aux_input<1>(sweep, at), aux_input<2>(sweep, at)}};
    e.has_mask = tile.aux[0].data || at.is_ragged;
    if (kTraits.has_other && (!kTraits.has_labels || tile.other))
      e.other = at.load(stored(tile.other));
    return e;
  }

  static NL_INLINE typename Info::Known known(auto sweep) {
    if constexpr (Info::rescales) {
      return {sweep.get(kScale), sweep.get(kShift), sweep.get(kGain)};
    } else {
      return sweep.get(kRowMax);
    }
  }

  static NL_INLINE Row finish(const Op& op, auto sweep) {
    if constexpr (Info::rescales) {
      return Rescaling<Function, T>::template finished<Row>(sweep);
    } else {
      Totals<V> totals;
      totals.sums[kTraits.sums - 1] = 0;
      if constexpr (kTraits.needs_max) totals.max = sweep.get(kRowMax);
      for_each_sum(op, [&](int i) NL_LAMBDA { totals.sums[i] = sweep.get(kSums + i); });
      totals.dvalue = sweep.get(kDvalue);
      totals.label_x = sweep.get(kLabelX);
      totals.label_weight = sweep.get(kLabelWeight);
      totals.is_ignored = sweep.get(kIsIgnored) == 1;
      return op.finish(totals);
    }
  }

  /// A bundle's rows share one register for a finish() that has a logarithm or a division.
  NL_INLINE Row finished(auto sweep) const {
    using R = Register<T>;
    using Narrow = RowStages<Function, R>;
    constexpr int kMembers = sizeof(typename Narrow::Row) / sizeof(R);
    if constexpr (requires { sweep.in_lanes(); } && kTraits.needs_max &&
                  sizeof(Row) == kMembers * sizeof(V)) {
      auto narrow = Narrow::finish(make_op<Function<R>>(params), sweep.in_lanes());
      return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) NL_LAMBDA {
        auto members = __builtin_bit_cast(Members<R, kMembers>, narrow);
        return __builtin_bit_cast(Row, Members<V, kMembers>{sweep.spread(members.each[kIndex])...});
      }(std::make_integer_sequence<int, kMembers>());
    } else {
      return finish(op, sweep);
    }
  }

  static NL_INLINE void publish(Row row, auto sweep) {
    if constexpr (Info::has_value) sweep.put(kValue, row.value);
    if constexpr (kTraits.has_labels) sweep.put(kAtLabel, row.at_label);
  }

  template <class Sweep>
  struct Maximum {
    const Op& op;
    Sweep sweep;
    V so_far = -V::largest;

    NL_INLINE void start() {}
    NL_INLINE void visit(auto at) {
      if constexpr (kTraits.needs_max) so_far = max(key_of(op, element(sweep, at)), so_far);
    }
    NL_INLINE void finish() {
      if constexpr (kTraits.needs_max) sweep.put_max(kRowMax, so_far);
    }
  };

  template <class Sweep>
  struct Sums {
    const Op& op;
    Sweep sweep;
    typename Info::Known about_row = known(sweep);
    /// A result that goes past the caches needs no fetching, and keeps the memory busy by itself.
    const Storage* written = sweep.tile.out && !sweep.tile.stream
                                 ? stored(sweep.tile.out)
                                 : stored(sweep.tile.x) + sweep.tile.prefetch_distance;
    /// An initializer would be a loop, and keep them in memory.
    struct Totals {
      typename Sweep::Total each[kTraits.sums];
      NL_INLINE auto& operator[](int i) { return each[i]; }
    } totals;

    NL_INLINE Sums(const Op& given, Sweep along) : op(given), sweep(along) {}
    NL_INLINE void start() {
      for_each_of(~0u, [&](int i) NL_LAMBDA { totals[i].clear(); });
    }
    NL_INLINE void visit(auto at) {
      const RowTile<T>& tile = sweep.tile;
      // Keeps the memory busy while the core is: with later inputs, and with this place's result.
      if (Info::rescales) {
        at.prefetch(written);
      } else if ((Sweep::is_strided || !kIsCheap || kTraits.is_local) && tile.prefetch_distance) {
        at.prefetch(stored(tile.x) + tile.prefetch_distance);
        if (kIsCheap && kTraits.has_other) at.prefetch(stored(tile.other) + tile.prefetch_distance);
        at.prefetch(written);
      }
      V terms[kTraits.sums];
      V kept = reduce_element(op, element(sweep, at), about_row, terms);
      if (Info::keeps && tile.kept) kept.store(tile.kept + at.kept);
      for_each([&](int i)
                   NL_LAMBDA { totals[i].add(at.once(kMasks ? at.masked(terms[i]) : terms[i])); });
    }
    NL_INLINE void carry() {
      for_each([&](int i) NL_LAMBDA { totals[i].carry(); });
    }
    NL_INLINE void finish() {
      for_each([&](int i) NL_LAMBDA { sweep.put_sum(kSums + i, totals[i]); });
    }

    NL_INLINE void for_each(auto take) const {
      if constexpr (kPart == Part::all) {
        for_each_sum(op, take);
      } else {
        for_each_of(kPart == Part::sums ? ~0u : kFewerSums, take);
      }
    }
    static NL_INLINE void for_each_of(unsigned sums, auto take) {
      [&]<int... kSum>(std::integer_sequence<int, kSum...>) NL_LAMBDA {
        ((sums >> kSum & 1 ? take(kSum) : void()), ...);
      }(std::make_integer_sequence<int, kTraits.sums>());
    }
  };

  template <class Sweep>
  struct Result {
    RowStages stages;
    Sweep sweep;
    const Op& op = stages.op;
    Row row = stages.finished(sweep);
    V row_max = sweep.get(kRowMax);

    NL_INLINE V value(auto at) {
      const RowTile<T>& tile = sweep.tile;
      if (Info::rescales) {
        at.prefetch(tile.x + tile.prefetch_distance);
        if (kTraits.has_other) at.prefetch(tile.other + tile.prefetch_distance);
      }
      if constexpr (Info::keeps) {
        V unused[kTraits.sums];
        V kept = tile.kept ? V::load(tile.kept + at.kept)
                           : op.reduce(element(sweep, at), row_max, unused);
        Element<V> e = element(sweep, at);
        e.x = kept;
        return op.result(row, e);
      } else {
        Element<V> e = element(sweep, at);
        if constexpr (Info::has_batch_sums) {
          V terms[kBatchSums];
          op.batch_terms(row, e, terms);
          if (tile.batch_sums[0]) sweep.add_to_batch(at, 0, terms[0]);
          if (tile.batch_sums[1]) sweep.add_to_batch(at, 1, terms[1]);
        }
        return op.result(row, e);
      }
    }
    NL_INLINE void finish() {
      if (sweep.tile.does_sums) publish(row, sweep);
    }
  };

  static void run(const Params& params, const RowTile<T>& tile) {
    if constexpr (Info::rescales) {
      Rescaling<Function, T>::run(params, tile, [&](const RowTile<T>& chunk) NL_LAMBDA {
        if (chunk.does_result)
          return run_stages<RowStages<Function, V, Part::result>>(params, chunk);
        if (kTraits.has_other ? chunk.knows_moments : make_op<Op>(params).sums_in_use() == 1)
          return run_stages<RowStages<Function, V, Part::fewer_sums>>(params, chunk);
        run_stages<RowStages<Function, V, Part::sums>>(params, chunk);
      });
    } else {
      if constexpr (kConvertsHalves) {
        if (tile.storage == DType::float16)
          return run_stages<RowStages<Function, V, kPart, Float16>>(params, tile);
        if (tile.storage == DType::bfloat16)
          return run_stages<RowStages<Function, V, kPart, CleanBFloat16>>(params, tile);
      }
      run_once(params, tile);
    }
  }

  static NL_INLINE void run_once(const Params& params, const RowTile<T>& tile) {
    // With no result to write, the rows are finished with one in each lane.
    const bool finishes_apart = tile.does_sums && !tile.out && tile.pitch % kStep == 0;
    RowTile<T> staged = tile;
    staged.does_result &= !finishes_apart;
    run_stages<RowStages>(params, staged);
    if constexpr (Info::has_value) {
      Op op = make_op<Op>(params);
      for (int64_t row = 0; finishes_apart && tile.does_result && row < tile.rows; row += V::size) {
        Columns<V, false> sweep{tile, row, 0};
        publish(finish(op, sweep), sweep);
      }
    }
  }

  static NL_INLINE void merge_sweep(const Op& op, auto sweep, int64_t blocks) {
    V row_max = -V::largest;
    for (int64_t block = 0; block < blocks && kTraits.needs_max; ++block) {
      row_max = max(sweep.get(block * kRowFields + kRowMax), row_max);
    }
    CompensatedSum<V> totals[kTraits.sums];
    for (int64_t first = 0; first < blocks * kRowFields; first += kRowFields) {
      V sums[kTraits.sums] = {};
      for_each_sum(op, [&](int i) NL_LAMBDA { sums[i] = sweep.get(first + kSums + i); });
      if constexpr (kTraits.needs_max) {
        V own = sweep.get(first + kRowMax);
        op.rebase(sums, select(own == row_max, 0, row_max - own));
      }
      for_each_sum(op, [&](int i) NL_LAMBDA { totals[i].add(sums[i]); });
    }
    if constexpr (kFinishesByBlock) {
      for (int64_t first = 0; first < blocks * kRowFields; first += kRowFields) {
        V own = sweep.get(first + kRowMax), decay = 1;
        op.rebase(&decay, select(own == row_max, 0, row_max - own));
        sweep.put(first + kSums, totals[0].value() / decay);
      }
      return;
    }
    sweep.put(kRowMax, row_max);
    for_each_sum(op, [&](int i) NL_LAMBDA { sweep.put(kSums + i, totals[i].value()); });
    if constexpr (!Info::rescales) publish(finish(op, sweep), sweep);
  }

  static bool merge(const Params& params, const RowTile<T>& tile, int64_t blocks,
                    bool may_rescale) {
    Op op = make_op<Op>(params);
    for (int64_t row = 0; row < tile.rows; row += tile.columns ? V::size : 1) {
      tile.columns ? merge_sweep(op, Columns<V, false>{tile, row, 0}, blocks)
                   : merge_sweep(op, SingleRow<V, Fit::ragged>{{}, tile, row, 0}, blocks);
    }
    if constexpr (Info::rescales)
      return Rescaling<Function, T>::conclude(make_op<Function<Register<T>>>(params), tile, blocks,
                                              may_rescale);
    return true;
  }

  static constexpr RowKernel<T> kernel() {
    return {run,
            merge,
            kTraits,
            Info::keeps,
            has_result,
            Info::has_value,
            Info::has_batch_sums,
            Info::rescales,
            overlaps,
            may_go_along_memory,
            kFinishesByBlock,
            kConvertsHalves ? ForLongSweeps::V::size + 1 : 0};
  }
};

template <template <class> class Function>
constexpr RowKernels row_kernels() {
  return {RowStages<Function, Vec<float>>::kernel(), RowStages<Function, Vec<double>>::kernel()};
}

}  // namespace
}  // namespace nonlin::NL_ISA
