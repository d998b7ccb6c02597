#include "cpu/kernels/transpose.h"

#include "simd/lanes.h"

namespace nonlin::NL_ISA {
namespace {

/// Registers that hold a matrix of so many rows and columns, in C order.
template <class T, int kRows, int kColumns>
struct Block {
  using R = Register<T>;
  static constexpr int kRegisters = kRows * kColumns / R::width;
  static constexpr auto kAllLanes = std::make_integer_sequence<int, R::width>();

  /// Where an element of the transpose comes from.
  static constexpr int source(int at) { return at % kRows * kColumns + at / kRows; }

  /// Replaces the lanes of register kTo of the transpose that come from register kFrom.
  template <int kTo, int kFrom, int... kLanes>
  static NL_INLINE R take(R so_far, R from, std::integer_sequence<int, kLanes...>) {
    return R::of(
        __builtin_shufflevector(so_far.r[0], from.r[0],
                                (source(kTo * R::width + kLanes) / R::width == kFrom
                                     ? R::width + source(kTo * R::width + kLanes) % R::width
                                     : kLanes)...));
  }

  template <int kTo, int... kFrom>
  static NL_INLINE R transposed(const R* registers, std::integer_sequence<int, kFrom...>) {
    R result = 0;
    ((result = take<kTo, kFrom>(result, registers[kFrom], kAllLanes)), ...);
    return result;
  }

  template <int... kIndex>
  static NL_INLINE void transpose(auto load, auto store,
                                  std::integer_sequence<int, kIndex...> all) {
    R registers[] = {load(kIndex)...};
    if constexpr ((kRegisters & (kRegisters - 1)) == 0) {
      transpose_registers<kColumns == R::width>(registers, all);
      (store(kIndex, registers[kIndex]), ...);
    } else {
      (store(kIndex, transposed<kIndex>(registers, all)), ...);
    }
  }
  static NL_INLINE void transpose(auto load, auto store) {
    transpose(load, store, std::make_integer_sequence<int, kRegisters>());
  }
};

template <class T, int kLength = cpu::kLongestTransposedRow>
void to_columns(const T* packed, int64_t rows, int64_t length, T* columns, int64_t stride) {
  using R = Register<T>;
  if constexpr (kLength > 2) {
    if (length < kLength) return to_columns<T, kLength - 1>(packed, rows, length, columns, stride);
  }
  int64_t row = 0;
  for (; row + R::width <= rows; row += R::width) {
    Block<T, R::width, kLength>::transpose(
        [&](int i) NL_LAMBDA { return R::load(packed + row * kLength + i * R::width); },
        [&](int i, R column) NL_LAMBDA { column.store(columns + i * stride + row); });
  }
  for (; row < rows; ++row) {
    for (int i = 0; i < kLength; ++i) columns[i * stride + row] = packed[row * kLength + i];
  }
}

template <class T, int kLength = cpu::kLongestTransposedRow>
void to_rows(T* packed, int64_t rows, int64_t length, const T* columns, int64_t stride) {
  using R = Register<T>;
  if constexpr (kLength > 2) {
    if (length < kLength) return to_rows<T, kLength - 1>(packed, rows, length, columns, stride);
  }
  int64_t row = 0;
  for (; row + R::width <= rows; row += R::width) {
    Block<T, kLength, R::width>::transpose(
        [&](int i) NL_LAMBDA { return R::load(columns + i * stride + row); },
        [&](int i, R part) NL_LAMBDA { part.store(packed + row * kLength + i * R::width); });
  }
  for (; row < rows; ++row) {
    for (int i = 0; i < kLength; ++i) packed[row * kLength + i] = columns[i * stride + row];
  }
}

}  // namespace

extern constinit const cpu::TransposeKernels<float> transpose_float32 = {to_columns, to_rows};
extern constinit const cpu::TransposeKernels<double> transpose_float64 = {to_columns, to_rows};

}  // namespace nonlin::NL_ISA
