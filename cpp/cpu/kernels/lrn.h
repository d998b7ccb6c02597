// The kernels of local response normalization work on a rectangle of a plane at a time.
#pragma once

#include "ops/lrn.h"

namespace nonlin::cpu {

template <class T>
struct Patch {
  /// The region's first element.
  T* data;
  int64_t stride;
  Region region;

  NL_INLINE T* at(int64_t line, int64_t place) const {
    return data + (line - region.lines.begin) * stride + (place - region.places.begin);
  }
};

template <class T>
struct LrnTile {
  Window window;
  LrnConstants<T> constants;
  /// Each region is the next one grown by a window, and cut to the plane. A forward has no `dy`.
  Patch<const T> x, dy;
  Patch<T> out;
  /// Each has room for x's region, with its lines padded by the taps along them.
  T* scratch[4];
};

/// Each returns whether all its results are finite.
template <class T>
struct LrnKernels {
  bool (*forward)(const LrnTile<T>&);
  bool (*backward)(const LrnTile<T>&);
};

}  // namespace nonlin::cpu
