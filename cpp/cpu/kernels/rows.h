// A function over rows works on a tile of rows at a time: their sums, and then the result. Rows
// that are too long for the cache are cut into blocks, whose sums are merged in between.
#pragma once

#include <cstdint>

#include "ops/rows/list.h"

namespace nonlin::cpu {

/// What a tile keeps for each row: the members of Totals, and what finish() gives the caller.
enum RowField {
  kRowMax,
  kSums,
  kDvalue = kSums + kMaxRowSums,
  kLabelX,
  kLabelWeight,
  kIsIgnored,
  kValue,
  kAtLabel,
  kRowFields,
};

template <class T>
struct RowTile {
  int64_t rows, length;
  /// Element i of row r is at r * stride + i, or in `columns` at i * stride + r.
  int64_t stride;
  bool columns;
  /// If not 0, the columns are packed, and are summed as if there were this many, which is no
  /// fewer.
  int64_t line_room;
  /// With both the tile holds its rows whole, and they are finished even if there is no `out`.
  bool does_sums, does_result;

  /// All but `x` may be null.
  const T *x, *other, *weights;
  /// For what reduce() returns, in an order of its own.
  T* kept;
  T* out;
  /// Write `out` past the caches. The caller fences.
  bool stream;
  /// How many elements ahead to fetch the inputs, or 0 to leave that to the hardware.
  int64_t ahead;

  /// Field f of row r is at f * pitch + r. In `columns` the pitch is a multiple of kStep.
  T* fields;
  int64_t pitch;
};

template <class T>
struct RowKernel {
  void (*run)(const Params&, const RowTile<T>&);
  /// Merges the sums of so many blocks, whose fields follow each other, and finishes their rows.
  void (*merge)(const Params&, const RowTile<T>&, int64_t blocks);
  RowTraits traits;
  bool keeps, has_result, has_value;
  /// Whether it works on three long rows at once. For a loss that was measured to be slower.
  bool overlaps;
};

template <class T>
struct RowKernels {
  RowKernel<T> ops[kRowOpCount];
};

}  // namespace nonlin::cpu
