// Short rows are turned into columns, so that each lane of a vector can take a row.
#pragma once

#include <cstdint>

namespace nonlin::cpu {

/// Up to this length, a transposition wastes no lane.
inline constexpr int kLongestTransposedRow = 8;

/// `rows` of at least one element. They are packed, and the columns `stride` apart.
template <class T>
struct TransposeKernels {
  void (*to_columns)(const T* packed, int64_t rows, int64_t length, T* columns, int64_t stride);
  void (*to_rows)(T* packed, int64_t rows, int64_t length, const T* columns, int64_t stride);
};

}  // namespace nonlin::cpu
