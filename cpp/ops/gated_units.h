// activation(gate) * value.
#pragma once

#include "ops/gated.h"
#include "ops/sigmoidal.h"

namespace nonlin::NL_ISA {

/// For the usual activations, whose derivatives are not much above 1 and have no flat part.
template <class V, template <class> class Activation>
struct GatedUnit {
  Activation<V> activation;

  NL_INLINE V combine(V gate, V value) const { return forward_pass(activation, gate) * value; }
  NL_INLINE Partials<V> partials(V gate, V value, V dy) const {
    V f = forward_pass(activation, gate);
    V slope = with_nan_of(activation, gate, activation.first(gate));
    V incoming = dy * value;
    V dgate = incoming * slope;
    if (auto overflows = abs(incoming) == V::infinity; __builtin_expect(any(overflows), false)) {
      dgate = select(overflows, dy * slope * value, dgate);
    }
    return {dgate, f * dy};
  }
  NL_INLINE MaskOf<V> moderate(V gate) const
    requires requires { activation.moderate(gate); }
  {
    return activation.moderate(gate);
  }
};

template <class V>
using GatedSilu = GatedUnit<V, Silu>;
template <class V>
using GatedGelu = GatedUnit<V, Gelu>;
template <class V>
using GatedGeluTanh = GatedUnit<V, GeluTanh>;
template <class V>
using GatedSigmoid = GatedUnit<V, Sigmoid>;

// Any other activation is a link in a chain with the following.

/// f(gate) times a factor. Where f has only overflowed, a factor of 0 gives 0. Poles lie at 0
/// and 1.
template <class V>
struct GateProduct {
  NL_INLINE V combine(V f, V factor, V gate) const {
    V size = abs(gate);
    auto is_finite = (size > 0) & (size < V::infinity) & (abs(size - 1) > 0);
    return select(is_finite & (factor == 0), clamp(f, -V::largest, V::largest), f) * factor;
  }
};

/// dy * value in two factors, one for each side of the derivative. The lead is the whole product,
/// unless that leaves the normal range.
template <class V>
struct SplitProduct {
  V lead, rest;

  NL_INLINE SplitProduct(V a, V b) {
    V product = a * b;
    auto is_lost = ((abs(product) == V::infinity) | (abs(product) < V::smallest_normal)) &
                   (abs(a) < V::infinity) & (abs(b) < V::infinity);
    lead = select(is_lost, select(abs(a) < abs(b), a, b), product);
    rest = select(is_lost, select(abs(a) < abs(b), b, a), 1);
  }
};

template <class V>
struct LeadOfProduct {
  NL_INLINE V combine(V a, V b) const { return SplitProduct<V>(a, b).lead; }
};

template <class V>
struct TimesRestOfProduct {
  NL_INLINE V combine(V x, V a, V b) const { return x * SplitProduct<V>(a, b).rest; }
};

}  // namespace nonlin::NL_ISA
