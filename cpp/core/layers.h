// The plain problems to which Python reduces LRN, the bilinear layer and matrix products.
//
// Arrays may have any strides, and types that differ. The arithmetic is in the compute type of the
// result. Outputs overlap nothing, except where that is said.
#pragma once

#include <optional>

#include "core/array_view.h"
#include "core/elementwise.h"

namespace nonlin {

/// All arrays have one shape. The window runs along `window_rank` axes, 1 or 2, from `window_axis`.
struct LrnCall {
  int window_axis, window_rank;
  /// How far the window reaches on each side of an element.
  int64_t before, after;
  /// The base of the power is k + gain * (the window's sum of squares).
  double k, gain, beta;
  ArrayView x;
  OptionalView dy;
  ArrayView out;
};

/// `weight` is (K, M, N). The others have M, N or K elements for each of `batch` rows.
struct BilinearLayer {
  int64_t batch;
  ArrayView x1, x2, weight;
  OptionalView bias;
};

struct BilinearCall {
  BilinearLayer layer;
  std::optional<Kernel> activation;
  ArrayView out;
};

struct Gradient {
  ArrayView view;
  /// Add to what it holds.
  bool accumulates;
};

struct BilinearBackwardCall {
  BilinearLayer layer;
  DType compute;
  ArrayView dy;
  /// The activation's backward: a forward pass over dy, a pass from `y`, or a pass from the
  /// activation's input, which is then computed again.
  std::optional<Kernel> activation;
  OptionalView y;
  /// `dweight` has the weight's shape.
  std::optional<Gradient> dx1, dx2, dweight, dbias;
};

/// `a` is (M, K), `b` is (K, N) and `out` is (M, N). Each length is below 2^31.
struct MatmulCall {
  ArrayView a, b, out;
  /// Add to what `out` holds, which must then be packed float32 or float64.
  bool accumulates = false;
};

}  // namespace nonlin
