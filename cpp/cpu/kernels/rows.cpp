// Makes the struct of a row op into the three stages of pipeline.h: the maximum, the sums and the
// result.
#include "cpu/kernels/rows.h"

#include "cpu/kernels/pipeline.h"

namespace nonlin::NL_ISA {
namespace {

using namespace cpu;

template <class Op, class T>
struct RowStages {
  using V = Vec<T>;
  using Info = RowOpInfo<Op, V>;
  using Row = typename Info::Row;
  static constexpr RowTraits kTraits = Op::traits;
  /// Without exponentials, the time goes into memory. Overlapping the stages then pays sooner, and
  /// the hardware's own prefetching is enough along a row.
  static constexpr bool kIsCheap = !kTraits.needs_max;
  /// The registers in a row of a bundle. Each costs a rounding, which longer rows compensate.
  static constexpr int kMaxBundled = kIsCheap && Info::has_result ? 4 : 12;
  static constexpr bool has_result = Info::has_result, overlaps = has_result && !Info::has_value;
  static constexpr bool may_go_along_memory = overlaps && kIsCheap && !Info::keeps;
  static constexpr bool kMasks = kTraits.neutral_x != kTraits.neutral_x;
  static constexpr double kPadding = kTraits.needs_max ? -V::infinity
                                     : kMasks          ? 0
                                                       : kTraits.neutral_x;

  const Op& op;

  static NL_INLINE Element<V> element(auto at, const RowTile<T>& tile) {
    Element<V> e{at.load(tile.x, kPadding), 0, 1};
    if (kTraits.has_other && (!kTraits.has_labels || tile.other)) e.other = at.load(tile.other);
    if (kTraits.has_weights && tile.weights) e.weight = at.load(tile.weights);
    return e;
  }

  static NL_INLINE Row finish(const Op& op, auto sweep) {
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

  static NL_INLINE void publish(Row row, auto sweep) {
    if constexpr (Info::has_value) sweep.put(kValue, row.value);
    if constexpr (kTraits.has_labels) sweep.put(kAtLabel, row.at_label);
  }

  template <class Sweep>
  struct Maximum {
    Sweep sweep;
    V so_far = -V::largest;

    NL_INLINE void visit(auto at) {
      if constexpr (kTraits.needs_max) so_far = max(element(at, sweep.tile).x, so_far);
    }
    NL_INLINE void finish() {
      if constexpr (kTraits.needs_max) sweep.put_max(kRowMax, so_far);
    }
  };

  template <class Sweep>
  struct Sums {
    const Op& op;
    Sweep sweep;
    V row_max = sweep.get(kRowMax);
    typename Sweep::Total totals[kTraits.sums] = {};

    NL_INLINE void visit(auto at) {
      const RowTile<T>& tile = sweep.tile;
      // Keeps the memory busy while the core is: with later inputs, and with this place's result.
      if ((Sweep::is_strided || !kIsCheap) && tile.ahead != 0) {
        at.prefetch(tile.x + tile.ahead);
        if (kIsCheap && kTraits.has_other) at.prefetch(tile.other + tile.ahead);
        if (tile.out && !tile.stream) at.prefetch(tile.out);
      }
      V terms[kTraits.sums];
      V kept = reduce_element(op, element(at, tile), row_max, terms);
      if (Info::keeps && tile.kept) kept.store(tile.kept + at.kept);
      for_each_sum(
          op, [&](int i) NL_LAMBDA { totals[i].add(kMasks ? at.masked(terms[i]) : terms[i]); });
    }
    NL_INLINE void finish() {
      for_each_sum(op, [&](int i) NL_LAMBDA { sweep.put_sum(kSums + i, totals[i]); });
    }
  };

  template <class Sweep>
  struct Result {
    const Op& op;
    Sweep sweep;
    Row row = RowStages::finish(op, sweep);
    V row_max = sweep.get(kRowMax);

    NL_INLINE V value(auto at) {
      const RowTile<T>& tile = sweep.tile;
      if constexpr (Info::keeps) {
        V unused[kTraits.sums];
        V kept = tile.kept ? V::load(tile.kept + at.kept)
                           : op.reduce(element(at, tile), row_max, unused);
        Element<V> e = element(at, tile);
        e.x = kept;
        return op.result(row, e);
      } else {
        return op.result(row, element(at, tile));
      }
    }
    NL_INLINE void finish() {
      if (sweep.tile.does_sums) publish(row, sweep);
    }
  };

  static void run(const Params& params, const RowTile<T>& tile) {
    Op op = make_op<Op>(params);
    // With no result to write, the rows are finished with one in each lane.
    const bool finishes_apart = tile.does_sums && !tile.out && tile.pitch % kStep == 0;
    RowTile<T> staged = tile;
    staged.does_result &= !finishes_apart;
    run_stages(RowStages{op}, staged);
    if constexpr (Info::has_value) {
      for (int64_t row = 0; finishes_apart && tile.does_result && row < tile.rows; row += V::size) {
        Columns<T, false> sweep{tile, row, 0};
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
      if constexpr (kTraits.needs_max) op.rebase(sums, row_max - sweep.get(first + kRowMax));
      for_each_sum(op, [&](int i) NL_LAMBDA { totals[i].add(sums[i]); });
    }
    sweep.put(kRowMax, row_max);
    for_each_sum(op, [&](int i) NL_LAMBDA { sweep.put(kSums + i, totals[i].value()); });
    publish(finish(op, sweep), sweep);
  }

  static void merge(const Params& params, const RowTile<T>& tile, int64_t blocks) {
    Op op = make_op<Op>(params);
    for (int64_t row = 0; row < tile.rows; row += tile.columns ? V::size : 1) {
      tile.columns ? merge_sweep(op, Columns<T, false>{tile, row, 0}, blocks)
                   : merge_sweep(op, SingleRow<T>{tile, row, 0}, blocks);
    }
  }

  static constexpr RowKernel<T> kernel() {
    return {run, merge, kTraits, Info::keeps, has_result, Info::has_value, overlaps};
  }
};

#define NL_ROW_KERNEL(name, Op) RowStages<Op<Vec<T>>, T>::kernel(),
template <class T>
constexpr RowKernels<T> kKernels = {{NL_FOR_EACH_ROW_OP(NL_ROW_KERNEL)}};

}  // namespace

extern constinit const cpu::RowKernels<float> rows_float32 = kKernels<float>;
extern constinit const cpu::RowKernels<double> rows_float64 = kKernels<double>;

}  // namespace nonlin::NL_ISA
