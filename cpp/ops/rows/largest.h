// The two steps of an argmax. No sum can tell the first of several equal entries, but a maximum
// can. As in NumPy, a NaN is larger than any number.
#pragma once

#include "ops/rows/protocol.h"

namespace nonlin::NL_ISA {

/// A row's value is its largest x. With the parameter `finds_place`, aux 0 has to be that, and aux
/// 1 minus each element's place. The value is then the first place that holds it.
template <class V>
struct Largest {
  /// The sum counts the entries that equal `max`, which is neither NaN nor -infinity.
  static constexpr RowTraits traits = {
      .sums = 1, .needs_max = true, .aux_count = 2, .is_rare = true, .neutral_x = -V::infinity};
  struct Row {
    V value;
  };
  bool finds_place;

  NL_INLINE explicit Largest(const Params& p) : finds_place(p[0]) {}
  NL_INLINE V key(Element<V> e) const {
    if (finds_place) return select((e.x == e.aux[0]) | is_nan(e.x), e.aux[1], -V::infinity);
    return select(is_nan(e.x), V::infinity, e.x);
  }
  NL_INLINE void reduce(Element<V> e, V max, V* terms) const {
    terms[0] = finds_place ? V(0) : pass_nan(e.x, select(e.x == max, V(1), 0));
  }
  NL_INLINE void rebase(V* sums, V drop) const { sums[0] = sums[0] * select(drop == 0, V(1), 0); }
  NL_INLINE Row finish(Totals<V> totals) const {
    V count = totals.sums[0];
    if (finds_place) return {-totals.max};
    return {pass_nan(count, select(count == 0, -V::infinity, totals.max))};
  }
};

}  // namespace nonlin::NL_ISA
