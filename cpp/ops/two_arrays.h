// prelu, logaddexp and xlogy.
#pragma once

#include "math/exp.h"
#include "ops/logarithmic.h"

namespace nonlin::NL_ISA {

template <class V>
struct Prelu {
  static constexpr bool is_cheap = true;
  NL_INLINE V combine(V x, V slope) const {
    return select(x < 0, slope * select(slope == 0, -1, x), x);
  }
  NL_INLINE Partials<V> partials(V x, V slope, V dy) const {
    return {pass_nan(x, select(x < 0, select(slope == 0, 0, dy * slope), dy)),
            select(x >= 0, 0, dy * x)};
  }
};

template <class V>
struct LogAddExp {
  NL_INLINE V combine(V a, V b) const {
    V e = ratio(a, b);
    return select(a < b, b, a) + fma(-e, log1p_shortfall(e), e);
  }
  NL_INLINE Partials<V> partials(V a, V b, V dy) const {
    V e = ratio(a, b), larger = 1 / (1 + e), smaller = e * larger;
    return {dy * select(a < b, smaller, larger), dy * select(a < b, larger, smaller)};
  }

  /// e^-|a - b|, whose difference is not rounded. Equal infinities give 1.
  static NL_INLINE V ratio(V a, V b) {
    Wide<V> t = exact_sum(select(a < b, a, b), -select(a < b, b, a));
    t = {select(a == b, 0, max(t.high, -kExpLimit<V>)), select(t.high > -kExpLimit<V>, t.low, 0)};
    return exponential(t).scaled().value();
  }
};

template <class V>
struct XLogY {
  NL_INLINE V combine(V x, V y) const {
    return pass_nan(y, select(x == 0, 0, x * Log<V>().value(y)));
  }
  NL_INLINE Partials<V> partials(V x, V y, V dy) const {
    V ratio = unless_negative(y, x / abs(y)), for_y = dy * ratio;
    auto is_lost = ((abs(ratio) == V::infinity) | (abs(ratio) < V::smallest_normal)) &
                   is_ordinary(x) & is_ordinary(y) & (abs(dy) < V::infinity);
    if (__builtin_expect(any(is_lost), false)) {
      for_y = select(is_lost, (split(dy) * split(x) / split(y)).saturated(), for_y);
    }
    V for_x = select((x == 0) & (y <= 0), 0, dy * Log<V>().value(y));
    return {select(dy == 0, 0, pass_nan(x, for_x)), pass_nan(y, select(x == 0, 0, for_y))};
  }

  static NL_INLINE MaskOf<V> is_ordinary(V x) { return (abs(x) > 0) & (abs(x) < V::infinity); }
};

}  // namespace nonlin::NL_ISA
