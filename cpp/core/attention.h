// The plain problem to which Python reduces attention.
//
// The last three axes of an array are its heads, rows and columns. Those before them broadcast to
// the leading axes of y, and so does every axis of a mask. An array may lack its first axes. Arrays
// may have any strides, and types that differ. Outputs overlap nothing.
#pragma once

#include "core/array_view.h"
#include "core/fields.h"

namespace nonlin {

struct AttentionLayer {
  DType compute;
  /// (H, L, E), (G, S, E) and (G, S, F). Each run of H / G heads shares a head of k and v.
  ArrayView q, k, v;
  /// The masks, which are (H, L, S). A bias of -infinity hides its key, as `where` does.
  OptionalView where, bias, keep;
  /// Whether `keep` comes from pack_bits().
  bool is_keep_packed;
  /// Query i sees no key after i + diagonal.
  int64_t diagonal;
  /// The cap is 0 if there is none. The gain multiplies the weights that are kept.
  double scale, softcap, keep_gain;

  void fields(auto visit) {
    visit(compute, q, k, v, where, bias, keep, is_keep_packed, diagonal, scale, softcap, keep_gain);
  }
  double work() const { return double(q.size()) * double(k.size()); }
};

struct AttentionCall {
  AttentionLayer layer;
  ArrayView y;

  void fields(auto visit) { visit(layer, Written{y}); }
  double work() const { return layer.work(); }
};

struct AttentionBackwardCall {
  AttentionLayer layer;
  ArrayView dy;
  /// Each has its argument's shape, and is summed where that is broadcast. All but a `dq` of y's
  /// leading axes have the compute type and packed rows. `dbias` has S columns, and is added to.
  OptionalView dq, dk, dv, dbias;

  void fields(auto visit) {
    visit(layer, dy, Written{dq}, Written{dk}, Written{dv}, Written{dbias});
  }
  double work() const { return layer.work(); }
};

/// Booleans as bits along the last axis, the first in a byte's lowest. `bits` is in C order.
struct PackBitsCall {
  ArrayView booleans, bits;

  void fields(auto visit) { visit(booleans, Written{bits, false}); }
};

}  // namespace nonlin
