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
//
// An op may also have:
//
//   V key(Element<V> e)                          what the maximum is taken of, if that is not x
//   void batch_terms(Row, Element<V>, V* terms)  the element's terms of the call's batch sums
//   MaskOf<V> rescale(Totals<V>, Scaling<V>& next)
//                                                where the sums have to be taken again, with the
//                                                scaling `next`. reduce() then gets the row's
//                                                Scaling for `max`, and Row may hold only Vs.
#pragma once

#include "core/rows.h"
#include "ops/lookup.h"

namespace nonlin {

inline constexpr int kMaxRowSums = 4;
/// How often a row's sums are taken again at most. No op asks for as many.
inline constexpr int kMaxRescales = 16;
/// The gain of a row's first scaling.
template <class T>
inline constexpr double kFirstGain = sizeof(T) == 4 ? 0x1p24 : 0x1p200;

struct RowTraits {
  int sums;
  /// Whether `max` is the row's largest x. It is never -infinity, so that x - max is not NaN.
  bool needs_max = false;
  bool has_other = false, has_labels = false;
  /// How many of the call's auxiliary inputs it reads. With labels, the weights are aux 0.
  int aux_count = 0;
  /// Aux 0 is 0 where an element is left out, as the lanes past a row's end then are.
  bool has_mask = false;
  /// The auxiliary input that is 0 if the call lacks it. The others are then 1.
  int addend = -1;
  /// An element's result does not depend on the sums, so that a long row takes one pass. A CPU
  /// is tuned for its having one row.
  bool is_local = false;
  /// To keep the build short, a CPU gives it only the general loops.
  bool is_rare = false;
  /// It computes so little that a CPU converts 16-bit arrays in its registers, and not apart. It
  /// has no inputs but x and `other`.
  bool converts_halves = false;
  /// Its finish() reads `dvalue` though the row has no value, which costs a GPU registers.
  bool is_value_gradient = false;
  /// Its last sum is a MeanOfSums's shrunk one. A CPU takes that only once a value is not finite.
  bool has_shrunk_sum = false;
  /// A bit for each of the two sums that, with the scale and the shift, are a row's moments.
  unsigned moment_sums = 0;
  /// An x whose terms are all 0 beside an `other` of 0, if there is one. A CPU fills the lanes past
  /// a row's end with it, and otherwise has to mask their terms.
  double neutral_x = std::numeric_limits<double>::quiet_NaN();

  NL_INLINE constexpr double absent(int which) const { return which == addend ? 0 : 1; }
  constexpr bool may_lack_other() const { return has_other && has_labels; }
  /// Throws unless the call has the inputs that the op reads.
  void check(const RowCall& call) const {
    require(has_other == bool(call.other) || may_lack_other(),
            "wrong number of inputs for this op");
    require(has_labels || !(call.labels || call.weights), "this op takes no labels");
    require(moment_sums || !(call.moments || call.known_moments), "this op has no moments");
    require(has_other || !call.known_moments, "only a backward takes moments");
    for (int i = has_labels ? 0 : aux_count; i < kMaxAux; ++i) {
      require(!call.aux[i], "too many inputs for this op");
    }
  }
};

}  // namespace nonlin

namespace nonlin::NL_ISA {

/// An op with labels may get no `other`, which is then 0.
template <class V>
struct Element {
  V x, other, aux[kMaxAux];
  /// For an op with a mask: false if no lane can be left out.
  bool has_mask = true;

  NL_INLINE MaskOf<V> is_left_out() const { return aux[0] == 0; }
  NL_INLINE V masked(V value, V if_left_out) const {
    return has_mask ? select(is_left_out(), if_left_out, value) : value;
  }
};

/// A change of units for one row. At first it is none for x. `gain` is a factor for `other`.
template <class V>
struct Scaling {
  V scale, shift, gain;

  NL_INLINE V of(V x) const { return fma(x, scale, -shift); }
};

template <class V>
struct Totals {
  V max, sums[kMaxRowSums];
  Scaling<V> scaling;
  /// The gradient for the row's value, over a mean's divisor.
  V dvalue;
  /// Without a label these are 0. For one that is out of range they are NaN.
  V label_x, label_weight;
  MaskOf<V> is_ignored;
};

template <class Op, class V>
struct RowOpInfo {
  using Row = decltype(std::declval<Op>().finish(Totals<V>()));
  static constexpr bool rescales =
      requires(Op op, Scaling<V> next) { op.rescale(Totals<V>(), next); };
  /// What reduce() is told about the row.
  using Known = std::conditional_t<rescales, Scaling<V>, V>;
  static constexpr bool keeps =
      !std::is_void_v<decltype(std::declval<Op>().reduce(Element<V>(), Known(), nullptr))>;
  static constexpr bool has_batch_sums =
      requires(Op op, Row row) { op.batch_terms(row, Element<V>(), nullptr); };
  static constexpr bool has_result = requires(Op op, Row row) { op.result(row, Element<V>()); };
  static constexpr bool has_value = requires(Row row) { row.value; };
};

template <class Op, class V>
NL_INLINE V key_of(const Op& op, Element<V> e) {
  if constexpr (requires { op.key(e); }) {
    return op.key(e);
  } else {
    return e.x;
  }
}

/// Sets an element's terms, and returns what result() is to find as its x.
template <class Op, class V, class Known>
NL_INLINE V reduce_element(const Op& op, Element<V> e, Known known, V* terms) {
  if constexpr (RowOpInfo<Op, V>::keeps) {
    return op.reduce(e, known, terms);
  } else {
    op.reduce(e, known, terms);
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
