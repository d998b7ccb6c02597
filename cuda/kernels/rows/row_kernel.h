// The kernel of a function over rows, and the choice among its forms.
#pragma once

#include "cuda/kernels/rows/row_stages.h"

namespace nonlin::cuda {

template <class Op, class V>
struct RowLaunch : scalar::RowOpInfo<Op, V> {
  using T = typename V::Scalar;
  static constexpr RowTraits traits = Op::traits;
  /// Whether there are kernels that keep a row in registers.
  static constexpr bool is_held = (scalar::RowOpInfo<Op, V>::has_result || traits.needs_max) &&
                                  !traits.may_lack_other() && !traits.is_rare;
  /// What a thread holds. Element by element, the addresses take registers too.
  template <class Row>
  static constexpr int items = scalar::RowOpInfo<Op, V>::has_batch_sums ? (sizeof(T) == 8 ? 4 : 16)
                               : traits.has_other ||
                                       ((traits.aux_count > 0 || traits.has_labels) &&
                                        (sizeof(T) == 8 || Row::width == 1)) ||
                                       (traits.is_value_gradient && Row::width == 1)
                                   ? 16
                                   : 32;
  /// A block has 64 Ki registers, so that each of these threads has 128, 80 or 64.
  template <class Row, bool kHolds>
  static constexpr int threads = sizeof(T) == 8 || traits.aux_count > 0             ? 512
                                 : traits.has_labels || (kHolds && Row::width == 1) ? 768
                                                                                    : 1024;
};

// A team of threads takes a row: part of a warp, a warp, a block, or one lane of each warp where
// the rows lie side by side. A very long row is cut into pieces, and takes two launches.
template <class Op, class V, class Row, class Share, int kMostThreads>
__global__ void __launch_bounds__(kMostThreads, 1)
    run_rows(const __grid_constant__ Op given, const __grid_constant__ Rows rows,
             const __grid_constant__ RowExtras extras) {
  Op op = given;
  ClassWeights weights;
  if constexpr (Op::traits.has_labels) {
    const MeanScale scale = extras.divisor.scale();
    op.scale_by(scale.of_parameters);
    weights = {extras.weights, scale.of_weights};
  }
  const Stage stage = Share::holds ? Stage::all : rows.stage;
  const unsigned tile = Share::holds ? blockIdx.x : rows.by_blocks.quotient(blockIdx.x);
  const int piece = Share::holds ? 0 : blockIdx.x - tile * rows.blocks;
  const RowTeam<typename V::Scalar, (Row::width > 1)> team(rows, tile);
  const int64_t begin = piece * rows.piece_length;
  const int64_t end = team.has_row ? std::min(begin + rows.piece_length, rows.length) : 0;
  const RowInputs<Op> inputs(rows, weights, team.row);
  Share share(inputs, team.lane, begin, end);
  RowStages<Op, V, decltype(team), Share> stages(op, rows, extras, team, share);
  if (stage == Stage::result) {
    stages.gather_totals();
  } else {
    stages.find_totals();
  }
  if (stage == Stage::totals) return stages.store_totals(piece);
  stages.finish(team.has_row && team.lane == 0 && piece == 0, [](const auto&, int, const auto&) {});
}

/// Returns false if the rows are too long for that.
template <class V, class Row, class Op>
bool launch_held(const Queue& queue, const Op& op, RowPlan& plan, const RowExtras& extras) {
  using Launch = RowLaunch<Op, V>;
  if constexpr (Launch::is_held) {
    constexpr int kItems = Launch::template items<Row>, kMost = Launch::template threads<Row, true>;
    if (!plan.choose_holding_team(kItems, kMost)) return false;
    queue.launch(run_rows<Op, V, Row, HeldShare<Op, V, Row, kItems>, kMost>,
                 plan.grid(1 + Launch::traits.sums, sizeof(typename V::Scalar)), op, plan.rows,
                 extras);
  }
  return Launch::is_held;
}

template <class V, class Row, class Op>
void launch_streamed(const Queue& queue, const Op& op, RowPlan& plan, const RowExtras& extras) {
  using Launch = RowLaunch<Op, V>;
  using T = typename V::Scalar;
  constexpr int kNumbers = 1 + Launch::traits.sums, kMost = Launch::template threads<Row, false>;
  Rows& rows = plan.rows;
  const bool writes_last = rows.out.starts.data && !Launch::traits.is_local;
  plan.choose_streaming_team(kMost, Launch::rescales ? Splitting::never
                                    : writes_last    ? Splitting::late
                                                     : Splitting::early);
  const Scratch<T> partials(queue, rows.pieces > 1 ? rows.count * kNumbers * rows.pieces : 0);
  rows.partials = partials.data();
  const auto launch = [&](Stage stage, int blocks) {
    plan.set_stage(stage, blocks);
    queue.launch(run_rows<Op, V, Row, StreamedShare<Op, V, Row>, kMost>,
                 plan.grid(kNumbers, sizeof(T)), op, rows, extras);
  };
  if (rows.pieces == 1) return launch(Stage::all, 1);
  launch(Stage::totals, rows.pieces);
  launch(Stage::result, writes_last ? rows.pieces : 1);
}

/// For an x of the type S, unless the plan's access is general.
template <class V, class S, class Op>
void launch_rows(const Queue& queue, const Op& op, RowPlan& plan, const RowExtras& extras) {
  switch (plan.access) {
    case RowAccess::aligned_packs:
      if (launch_held<V, PackedRow<S, true>>(queue, op, plan, extras)) return;
      [[fallthrough]];
    case RowAccess::packs:
      return launch_streamed<V, PackedRow<S, false>>(queue, op, plan, extras);
    case RowAccess::typed:
      if (launch_held<V, TypedRow<S>>(queue, op, plan, extras)) return;
      return launch_streamed<V, TypedRow<S>>(queue, op, plan, extras);
    case RowAccess::general:
      if constexpr (!kIsHalf<S>) launch_streamed<V, GeneralRow<S>>(queue, op, plan, extras);
  }
}

}  // namespace nonlin::cuda
