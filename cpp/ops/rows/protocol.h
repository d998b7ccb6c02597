// A function over rows reduces each row to a few sums, and then maps each element with them. Its
// struct says how for one element. The loops belong to the backends, and know no op.
//
// The struct is a template over the vector type V, whose lanes may belong to one row or to several.
// It may have a constructor from Params, and has:
//
//   static constexpr RowTraits traits
//   void reduce(Element<V> e, V max, V* terms)   sets the element's term of each sum. It may return
//                                                a V that is worth keeping, for result() to find
//                                                in place of e.x.
//   Row finish(Totals<V> totals)                 what is known of the row now, in any type
//   V result(Row row, Element<V> e)              left out if the op writes no array
//
// A member `value` of Row is the row's own result, such as its loss. With labels, its member
// `at_label` is the result at the label's place.
//
// With `needs_max`, a long row may be summed in blocks that each have a maximum of their own. So
// `void rebase(V* sums, V drop)` has to turn a block's sums into those for a maximum that is `drop`
// higher. An op that needs fewer sums under some parameters can say so in `int sums_in_use()`.
#pragma once

#include "core/rows.h"
#include "ops/lookup.h"

namespace nonlin {

inline constexpr int kMaxRowSums = 4;

struct RowTraits {
  int sums;
  /// Whether `max` is the row's largest x. It is never -infinity, so that x - max is not NaN.
  bool needs_max = false;
  bool has_other = false, has_weights = false, has_labels = false;
  /// An x whose terms are all 0 beside an `other` of 0, if there is one. A CPU fills the lanes past
  /// a row's end with it, and otherwise has to mask their terms.
  double neutral_x = std::numeric_limits<double>::quiet_NaN();

  constexpr bool may_lack_other() const { return has_other && has_labels; }
  /// Throws unless the call has the inputs that the op reads.
  void check(const RowCall& call) const {
    require(has_other == bool(call.other) || may_lack_other(),
            "wrong number of inputs for this op");
    require(has_labels || !call.labels, "this op takes no labels");
  }
};

}  // namespace nonlin

namespace nonlin::NL_ISA {

/// Without weights, `weight` is 1. An op with labels may get no `other`, which is then 0.
template <class V>
struct Element {
  V x, other, weight;
};

template <class V>
struct Totals {
  V max, sums[kMaxRowSums];
  /// The gradient for the row's value, over a mean's divisor.
  V dvalue;
  /// Without a label these are 0. For one that is out of range they are NaN.
  V label_x, label_weight;
  MaskOf<V> is_ignored;
};

template <class Op, class V>
struct RowOpInfo {
  using Row = decltype(std::declval<Op>().finish(Totals<V>()));
  static constexpr bool keeps =
      !std::is_void_v<decltype(std::declval<Op>().reduce(Element<V>(), V(), nullptr))>;
  static constexpr bool has_result = requires(Op op, Row row) { op.result(row, Element<V>()); };
  static constexpr bool has_value = requires(Row row) { row.value; };
};

/// Sets an element's terms, and returns what result() is to find as its x.
template <class Op, class V>
NL_INLINE V reduce_element(const Op& op, Element<V> e, V max, V* terms) {
  if constexpr (RowOpInfo<Op, V>::keeps) {
    return op.reduce(e, max, terms);
  } else {
    op.reduce(e, max, terms);
    return e.x;
  }
}

/// Calls visit(i) for each sum in use. It is no loop, so that the sums stay in registers.
template <int kIndex = 0, class Op, class Visit>
NL_INLINE void for_each_sum(const Op& op, Visit visit) {
  if constexpr (kIndex < Op::traits.sums) {
    if constexpr (kIndex > 0 && requires { op.sums_in_use(); }) {
      if (kIndex >= op.sums_in_use()) return;
    }
    visit(kIndex);
    for_each_sum<kIndex + 1>(op, visit);
  }
}

}  // namespace nonlin::NL_ISA
