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

/// Calls visit(the length as a constant, or 0 if it is longer than any).
template <int kLength = cpu::kLongestTransposedRow>
NL_INLINE void with_length(int64_t length, auto visit) {
  if (length == kLength) return visit(std::integral_constant<int, kLength>());
  if constexpr (kLength > 2) return with_length<kLength - 1>(length, visit);
  visit(std::integral_constant<int, 0>());
}

template <class T>
void to_columns(const T* packed, int64_t rows, int64_t length, T* columns, int64_t stride) {
  using R = Register<T>;
  if (length == 1) return void(memcpy(columns, packed, rows * sizeof(T)));
  const int64_t whole = rows / R::width * R::width;
  with_length(length, [&](auto known) NL_LAMBDA {
    for (int64_t row = 0; row < whole; row += R::width) {
      if constexpr (known.value > 0) {
        Block<T, R::width, known.value>::transpose(
            [&](int i) NL_LAMBDA { return R::load(packed + row * known.value + i * R::width); },
            [&](int i, R column) NL_LAMBDA { column.store(columns + i * stride + row); });
      } else {
        for_each_place<R>(length, [&](auto at) NL_LAMBDA {
          Block<T, R::width, R::width>::transpose(
              [&](int i) NL_LAMBDA { return at.load(packed + (row + i) * length); },
              [&](int i, R column) NL_LAMBDA {
                if (i < at.count) column.store(columns + (at.offset + i) * stride + row);
              });
        });
      }
    }
  });
  for (int64_t row = whole; row < rows; ++row) {
    for (int64_t i = 0; i < length; ++i) columns[i * stride + row] = packed[row * length + i];
  }
}

template <class T>
void to_rows(T* packed, int64_t rows, int64_t length, const T* columns, int64_t stride) {
  using R = Register<T>;
  if (length == 1) return void(memcpy(packed, columns, rows * sizeof(T)));
  const int64_t whole = rows / R::width * R::width;
  with_length(length, [&](auto known) NL_LAMBDA {
    for (int64_t row = 0; row < whole; row += R::width) {
      if constexpr (known.value > 0) {
        Block<T, known.value, R::width>::transpose(
            [&](int i) NL_LAMBDA { return R::load(columns + i * stride + row); },
            [&](int i, R part)
                NL_LAMBDA { part.store(packed + row * known.value + i * R::width); });
      } else {
        for_each_place<R>(length, [&](auto at) NL_LAMBDA {
          Block<T, R::width, R::width>::transpose(
              [&](int i) NL_LAMBDA {
                return i < at.count ? R::load(columns + (at.offset + i) * stride + row) : R(0);
              },
              [&](int i, R part) NL_LAMBDA { at.store(packed + (row + i) * length, part); });
        });
      }
    }
  });
  for (int64_t row = whole; row < rows; ++row) {
    for (int64_t i = 0; i < length; ++i) packed[row * length + i] = columns[i * stride + row];
  }
}

}  // namespace

extern constinit const cpu::TransposeKernels<float> transpose_float32 = {to_columns, to_rows};
extern constinit const cpu::TransposeKernels<double> transpose_float64 = {to_columns, to_rows};

}  // namespace nonlin::NL_ISA
