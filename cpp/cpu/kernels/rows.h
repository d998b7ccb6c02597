// A function over rows works on a tile of rows at a time: their sums, and then the result. Rows
// that are too long for the cache are cut into blocks, whose sums are merged in between.
#pragma once

#include <cstdint>
#include <tuple>

#include "ops/rows/protocol.h"

namespace nonlin::cpu {

/// What a tile keeps for each row: the members of Totals, and what finish() gives the caller.
enum RowField {
  kRowMax,
  kScale,
  kShift,
  kGain,
  kSums,
  kDvalue = kSums + kMaxRowSums,
  kLabelX,
  kLabelWeight,
  kIsIgnored,
  kValue,
  kAtLabel,
  /// An op that rescales has none of the last six, and keeps up to eight members of its Row here.
  kFinished = kDvalue,
  kRowFields = kFinished + 8,
};

template <class T>
struct RowAux {
  /// Null if the call lacks it.
  const T* data;
  /// All rows share one number for each place. Otherwise it lies as x does.
  bool is_shared;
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
  /// So many tiles like this one follow each other, packed, and take turns with its fields.
  int64_t runs;
  /// With both the tile holds its rows whole, and they are finished even if there is no `out`.
  bool does_sums, does_result;
  /// The fields already hold the op's moment_sums.
  bool knows_moments;

  /// The type in which `x`, `other` and `out` really lie. It is T, unless the op `converts_halves`.
  DType storage;
  /// All but `x` may be null.
  const T *x, *other;
  RowAux<T> aux[kMaxAux];
  /// What is added to, for each place. They need `out`.
  T* batch_sums[kBatchSums];
  /// For what reduce() returns, in an order of its own.
  T* kept;
  T* out;
  /// Whether the call's whole arrays fit the last-level cache, with room to spare.
  bool fits_cache;
  /// Write `out` past the caches. The caller fences.
  bool stream;
  /// How many elements ahead to fetch the inputs, or 0 to leave that to the hardware.
  int64_t prefetch_distance;

  /// Field f of row r is at f * pitch + r. In `columns` the pitch is a multiple of kStep.
  T* fields;
  int64_t pitch;
};

template <class T>
struct RowKernel {
  void (*run)(const Params&, const RowTile<T>&);
  /// Merges the sums of so many blocks, whose fields follow each other, and finishes their rows.
  /// Or it gives the blocks new scalings, if it may, and returns false.
  bool (*merge)(const Params&, const RowTile<T>&, int64_t blocks, bool may_rescale);
  RowTraits traits;
  bool keeps, has_result, has_value, has_batch_sums, rescales;
  /// Whether it works on three long rows at once. For a loss that was measured to be slower.
  bool overlaps;
  /// Whether it goes along memory through rows that lie side by side.
  bool is_light;
  /// Whether merge() leaves each block the row's sum relative to the block's own maximum. What the
  /// block has kept then still holds.
  bool finishes_by_block;
  /// If the kernel converts halves: how many have to lie together for whole vectors. Otherwise 0.
  int least_halves;
};

struct RowKernels {
  RowKernel<float> float32;
  RowKernel<double> float64;

  template <class T>
  const RowKernel<T>& of() const {
    return std::get<const RowKernel<T>&>(std::tie(float32, float64));
  }
};

}  // namespace nonlin::cpu
