// One kernel for all that works on rows in three stages: the maximum, some sums and the result.
//
// An op is a struct of arguments, with these members:
//
//   T                                    its compute type
//   sums, needs_highest, has_other       what it adds up and reads
//   items                                a thread's elements, where a block has threads enough
//   is_held                              whether it has kernels that keep a row in registers
//   Row(op, row)                         what a thread knows of its row, with the next three
//   V add<kHalf>(totals, x, other, highest, at)
//                                        adds an element's terms, and returns what result() needs
//   finish(highest, sums, is_leader)     one thread of the row is its leader
//   V result(kept, other, at)            left out if the op writes no rows
#pragma once

#include "cuda/kernels/rows/row_share.h"
#include "cuda/kernels/rows/row_team.h"
#include "math/sum.h"

namespace nonlin::cuda {

/// A block has 64 Ki registers, which is 64 numbers for each of these threads.
template <class Op>
inline constexpr RowLimits kRowLimits = {Op::items, sizeof(typename Op::T) == 8 ? 512 : 1024};

// A team of threads takes a row: part of a warp, a warp, a block, or one lane of each warp where
// the rows lie side by side. It reads the row once if that fits its registers, and else for each
// stage.
template <class Op, class Row, class Share>
__global__ void __launch_bounds__(kRowLimits<Op>.threads, 1)
    run_rows(const __grid_constant__ Op op, const __grid_constant__ Rows rows) {
  using T = typename Op::T;
  using V = Vec<T>;
  const RowTeam<T, !Share::holds> team(rows, 1 + Op::sums);
  const int64_t begin = team.piece * rows.piece_length;
  const int64_t end = team.has_row ? std::min(begin + rows.piece_length, rows.length) : 0;
  Share share(rows, team.row, begin + team.lane * Row::width, end);
  share.load();
  typename Op::Row row(op, team.row);

  T found[] = {Larger<T>::nothing};
  if constexpr (Op::needs_highest) {
    if (team.runs(Stage::highest)) {
      share.read([&](V x, V, auto) { found[0] = Larger<T>()(found[0], x.r[0]); });
    }
    if (!team.settle(Stage::highest, 0, found, Larger<T>())) return;
  }
  V highest = V::of(found[0]);

  // A few plain additions are exact enough for a 16-bit result.
  using Total = std::conditional_t<Share::holds && Row::is_half, scalar::PlainSum<V>,
                                   scalar::CompensatedSum<V>>;
  Total totals[Op::sums];
  const auto add = [&](V x, V other, auto at) {
    return row.template add<Row::is_half>(totals, x, other, highest, at);
  };
  if (team.runs(Stage::sums)) share.keep(add);
  T sums[Op::sums];
#pragma unroll
  for (int i = 0; i < Op::sums; ++i) sums[i] = totals[i].value().r[0];
  if (!team.settle(Stage::sums, 1, sums, Plus<T>())) return;
  row.finish(highest, sums, team.is_leader());

  if constexpr (requires { row.result(highest, highest, 0); }) {
    if (!rows.out.starts.data) return;
    // Nothing reads the totals any more, so add() is left with only what it returns.
    share.write([&](V x, V other, auto at) {
      return row.result(Share::holds ? x : add(x, other, at), other, at);
    });
  }
}

template <class Op, class Row>
void launch_rows(const Queue& queue, const Op& op, const RowPlan& plan) {
  using T = typename Op::T;
  const Grid grid = plan.grid(1 + Op::sums, sizeof(T));
  Rows rows = plan.rows;
  if constexpr (Op::is_held && !std::is_same_v<Row, GeneralRow<T>>) {
    using Held = HeldShare<Row, kRowLimits<Op>.items / Row::width, Op::has_other>;
    if (plan.fits) return queue.launch(run_rows<Op, Row, Held>, grid, op, rows);
  }
  const auto kernel = run_rows<Op, Row, StreamedShare<Row, Op::has_other>>;
  if (rows.pieces == 1) return queue.launch(kernel, grid, op, rows);

  const Scratch<T> partials(queue, rows.count * (1 + Op::sums) * rows.pieces);
  rows.partials = partials.data();
  for (Stage stage : {Stage::highest, Stage::sums, Stage::result}) {
    rows.stage = stage;
    if (stage != Stage::highest || Op::needs_highest) queue.launch(kernel, grid, op, rows);
  }
}

template <class Op>
void for_each_row(const Queue& queue, const Op& op, int row_rank, const ArrayView& x,
                  const OptionalView& other, const OptionalView& out) {
  using T = typename Op::T;
  const RowPlan plan(queue, row_rank, x, other, out, kTypeOf<T>, kRowLimits<Op>);
  if (plan.access == RowAccess::general) {
    launch_rows<Op, GeneralRow<T>>(queue, op, plan);
  } else {
    with_float_type(x.dtype, [&]<class S>(S) {
      if constexpr (std::is_same_v<Compute<S>, T>) {
        (plan.access == RowAccess::packs ? launch_rows<Op, TypedRow<S, kPackWidth<S>>>
                                         : launch_rows<Op, TypedRow<S, 1>>)(queue, op, plan);
      }
    });
  }
  plan.commit();
}

}  // namespace nonlin::cuda
