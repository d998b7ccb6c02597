// One kernel for every struct of cpp/ops/rows, in three stages: the maximum, the sums and the
// result.
#pragma once

#include "cuda/kernels/rows/row_share.h"
#include "cuda/kernels/rows/row_team.h"
#include "cuda/kernels/rows/rows.h"
#include "math/sum.h"
#include "ops/rows/protocol.h"

namespace nonlin::cuda {

template <class Op, class V>
struct RowLaunch : scalar::RowOpInfo<Op, V> {
  using T = typename V::Scalar;
  static constexpr RowTraits traits = Op::traits;
  static constexpr bool writes = scalar::RowOpInfo<Op, V>::has_result;
  /// Whether there are kernels that keep a row in registers.
  static constexpr bool is_held = writes && !traits.may_lack_other() && !traits.is_rare;
  static constexpr bool reads_sides = traits.sides > 0 && !traits.has_labels;
  /// A block has 64 Ki registers, which is 64 numbers for each of these threads. The sums of a loss
  /// are in double, and short, so that their time is that of one thread.
  static constexpr int threads = (sizeof(T) == 8 ? 512 : 1024) / (reads_sides ? 2 : 1);
  static constexpr int items =
      traits.has_other || traits.has_labels || traits.is_value_gradient || reads_sides ? 16
      : !writes && sizeof(T) == 8                                                      ? 8
                                                                                       : 32;
};

/// Loads what finish() needs beside the sums. Returns the row's label, or -1 if it has none.
template <class V, class T = typename V::Scalar>
NL_DEVICE int64_t load_label(const Rows& rows, const RowExtras& extras, int64_t row,
                             scalar::Totals<V>& totals) {
  if (!extras.labels.data) return -1;
  int64_t label = load_as<int64_t>(extras.labels.at(row), extras.labels.dtype);
  if (extras.labels.dtype == DType::uint64 && label < 0) label = INT64_MAX;
  if (label == extras.ignore_index) return totals.is_ignored = {true}, -1;
  if (label < 0 || label >= rows.length) return totals.label_x = totals.label_weight = V::nan, -1;
  const char* x = rows.x.starts.at(row) + rows.x.along.offset(label);
  totals.label_x = V::of(load_as<T>(x, rows.x.starts.dtype));
  totals.label_weight = V::of(extras.weights ? static_cast<const T*>(extras.weights)[label] : T(1));
  return label;
}

/// Makes the Elements of one row.
template <class Op, class V, class Row>
class RowElements {
 public:
  using T = typename V::Scalar;

  NL_DEVICE RowElements(const Rows& rows, const void* weights, int64_t row)
      : rows_(rows), weights_(static_cast<const T*>(weights)) {
#pragma unroll
    for (int i = 0; i < kSides; ++i) starts_[i] = rows.sides[i].starts.at(row);
  }
  template <class Index>
  NL_DEVICE scalar::Element<V> operator()(Vec<T> x, Vec<T> other, Index at) const {
    constexpr RowTraits kTraits = Op::traits;
    scalar::Element<V> e{V::of(x.r[0]),
                         V::of(other.r[0]),
                         {kTraits.absent(0), kTraits.absent(1), kTraits.absent(2)}};
    if (kTraits.has_labels && kTraits.sides > 0 && weights_) e.sides[0] = V::of(weights_[at]);
#pragma unroll
    for (int i = 0; i < kSides; ++i) {
      const RowArray& side = rows_.sides[i];
      if (side.starts.data) e.sides[i] = V::of(Row::load_side(side, starts_[i], at));
    }
    return e;
  }

 private:
  static constexpr int kSides = Op::traits.has_labels ? 0 : Op::traits.sides;
  const Rows& rows_;
  const T* const weights_;
  const char* starts_[kMaxSides];
};

// A team of threads takes a row: part of a warp, a warp, a block, or one lane of each warp where
// the rows lie side by side. It reads the row once if that fits its registers, and else for each
// stage.
template <class Op, class V, class Row, class Share>
__global__ void __launch_bounds__(RowLaunch<Op, V>::threads, 1)
    run_rows(const __grid_constant__ Op op, const __grid_constant__ Rows rows,
             const __grid_constant__ RowExtras extras) {
  using Launch = RowLaunch<Op, V>;
  using T = typename V::Scalar;
  constexpr RowTraits kTraits = Op::traits;
  const RowTeam<T, !Share::holds> team(rows, 1 + kTraits.sums);
  const int64_t begin = team.piece * rows.piece_length;
  const int64_t end = team.has_row ? std::min(begin + rows.piece_length, rows.length) : 0;
  Share share(rows, team.row, begin + team.lane * Row::width, end);
  share.load();
  scalar::Totals<V> totals{};
  // These loads start now, so that they overlap with the sums.
  const int64_t label = Op::traits.has_labels ? load_label(rows, extras, team.row, totals) : -1;

  const RowElements<Op, V, Row> element(rows, extras.weights, team.row);

  if constexpr (kTraits.needs_max) {
    T found[] = {Max<T>::identity};
    if (team.runs(Stage::max)) {
      share.read([&](Vec<T> x, Vec<T> other, auto at) {
        found[0] = Max<T>()(found[0], scalar::key_of(op, element(x, other, at)).r[0]);
      });
    }
    if (!team.reduce(Stage::max, 0, found, Max<T>())) return;
    totals.max = V::of(found[0]);
  }

  totals.frame = {1, 0};
  const auto known = [&] {
    if constexpr (Launch::reframes) {
      return totals.frame;
    } else {
      return totals.max;
    }
  };
  // A few plain additions are exact enough for a 16-bit result.
  using Total = std::conditional_t<Share::holds && V::has_half_result, scalar::PlainSum<V>,
                                   scalar::CompensatedSum<V>>;
  V terms[kTraits.sums];
#pragma unroll 1
  for (int turn = 0;; ++turn) {
    Total running[kTraits.sums];
    const auto add = [&](Vec<T> x, Vec<T> other, auto at) {
      V kept = scalar::reduce_element(op, element(x, other, at), known(), terms);
#pragma unroll
      for (int i = 0; i < Op::traits.sums; ++i) running[i].add(terms[i]);
      return Vec<T>::of(kept.r[0]);
    };
    if (team.runs(Stage::sums)) {
      kTraits.is_local&& rows.out.starts.data ? share.write(add) : share.keep(add);
    }
    T sums[kTraits.sums];
#pragma unroll
    for (int i = 0; i < kTraits.sums; ++i) sums[i] = running[i].value().r[0];
    if (!team.reduce(Stage::sums, 1, sums, Plus<T>())) return;
#pragma unroll
    for (int i = 0; i < kTraits.sums; ++i) totals.sums[i] = V::of(sums[i]);
    if constexpr (Launch::reframes) {
      // The whole block goes round again. A row that keeps its frame gets the same sums.
      scalar::Frame<V> next;
      if (__syncthreads_or(any(op.reframe(totals, next))) && turn < kMaxReframes) {
        totals.frame = next;
        continue;
      }
    }
    break;
  }

  if (extras.dvalues.data) {
    const T dvalue = load_as<T>(extras.dvalues.at(team.row), extras.dvalues.dtype);
    totals.dvalue = V::of(dvalue) / extras.divisor.value();
  }
  const auto row = op.finish(totals);
  if constexpr (Launch::has_value) {
    if (team.is_leader() && extras.values.data) {
      store_as(extras.values.at(team.row), extras.values.dtype, row.value.r[0]);
    }
  }
  if constexpr (Launch::has_place_sums) {
    if (extras.finished && team.is_leader()) {
      static_cast<typename Launch::Row*>(extras.finished)[team.row] = row;
    }
  }
  if constexpr (Launch::writes && !kTraits.is_local) {
    if (!rows.out.starts.data) return;
    share.write([&]<class Index>(Vec<T> x, Vec<T> other, Index at) {
      scalar::Element<V> e = element(x, other, at);
      if (!Share::holds) e.x = scalar::reduce_element(op, e, known(), terms);
      V result = op.result(row, e);
      if constexpr (Op::traits.has_labels) result = at == Index(label) ? row.at_label : result;
      return Vec<T>::of(result.r[0]);
    });
  }
}

template <class V, class Row, class Op>
void launch_rows(const Queue& queue, const Op& op, RowPlan& plan, const RowExtras& extras) {
  using Launch = RowLaunch<Op, V>;
  using T = typename V::Scalar;
  constexpr RowTraits kTraits = Op::traits;
  plan.choose_team({Launch::items, Launch::threads, !Launch::reframes});
  const Grid grid = plan.grid(1 + kTraits.sums, sizeof(T));
  Rows rows = plan.rows;
  if constexpr (Launch::is_held && !std::is_same_v<Row, GeneralRow<T>>) {
    using Held = HeldShare<Row, Launch::items / Row::width, kTraits.has_other>;
    if (plan.fits) return queue.launch(run_rows<Op, V, Row, Held>, grid, op, rows, extras);
  }
  const auto kernel = run_rows<Op, V, Row, StreamedShare<Row, kTraits.has_other>>;
  if (rows.pieces == 1) return queue.launch(kernel, grid, op, rows, extras);

  const Scratch<T> partials(queue, rows.count * (1 + kTraits.sums) * rows.pieces);
  rows.partials = partials.data();
  for (Stage stage : {Stage::max, Stage::sums, Stage::result}) {
    rows.stage = stage;
    if (stage != Stage::max || kTraits.needs_max) queue.launch(kernel, grid, op, rows, extras);
  }
}

}  // namespace nonlin::cuda
