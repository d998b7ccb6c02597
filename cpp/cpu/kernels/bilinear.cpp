#include "cpu/kernels/bilinear.h"

#include "simd/lanes.h"

namespace nonlin::NL_ISA {
namespace {

using cpu::BilinearTile;

/// Each register takes one output, so that their reductions overlap.
template <class T>
void contract(const BilinearTile<T>& given) {
  using V = Vec<T>;
  BilinearTile<T> tile = given;
  for (int64_t row = 0; row < tile.rows; ++row) {
    const T* x1 = tile.x1 + row * tile.m;
    const T* products = tile.products + row * tile.outputs * tile.m;
    T* out = tile.per_output + row * tile.per_output_stride;
    for (int64_t first = 0; first < tile.outputs; first += V::registers) {
      const auto output = [&](int i)
                              NL_LAMBDA { return first + i < tile.outputs ? first + i : first; };
      V sum = 0;
      for_each_place<Register<T>>(tile.m, [&](auto at) NL_LAMBDA {
        V factors = V::generate([&](int) NL_LAMBDA { return at.load(x1); });
        sum = fma(
            V::generate([&](int i) NL_LAMBDA { return at.load(products + output(i) * tile.m); }),
            factors, sum);
      });
      const int64_t left = tile.outputs - first;
      store_first(out + first, left < V::registers ? left : V::registers,
                  across_lanes_of_each(sum, kAdd));
    }
  }
}

template <class T>
void add_to_dx1(const BilinearTile<T>& given, T* dx1) {
  BilinearTile<T> tile = given;
  for (int64_t row = 0; row < tile.rows; ++row, dx1 += tile.m) {
    const T* products = tile.products + row * tile.outputs * tile.m;
    const T* gradients = tile.per_output + row * tile.per_output_stride;
    for_each_place<Vec<T>>(tile.m, [&](auto at) NL_LAMBDA {
      auto sum = at.load(dx1);
      for (int64_t k = 0; k < tile.outputs; ++k) {
        sum = fma(at.load(products + k * tile.m), gradients[k], sum);
      }
      at.store(dx1, sum);
    });
  }
}

template <class T>
void expand(const BilinearTile<T>& given) {
  BilinearTile<T> tile = given;
  for (int64_t row = 0; row < tile.rows; ++row) {
    T* products = tile.products + row * tile.outputs * tile.m;
    const T* gradients = tile.per_output + row * tile.per_output_stride;
    for_each_place<Vec<T>>(tile.m, [&](auto at) NL_LAMBDA {
      auto x1 = at.load(tile.x1 + row * tile.m);
      for (int64_t k = 0; k < tile.outputs; ++k) at.store(products + k * tile.m, x1 * gradients[k]);
    });
  }
}

/// Six rows of the weight times four registers of the batch fill all but eight of 32 registers.
constexpr int kWeightRows = 6, kPanelRegisters = 4;
template <class T>
[[maybe_unused]] constexpr int64_t kPanelRows = Vec<T, kPanelRegisters>::size;

template <class T>
void to_panels(const T* x, int64_t rows, int64_t length, T* panels) {
  using R = Register<T>;
  for (int64_t row = 0; row < rows; row += R::width) {
    T* lanes = panels + row / kPanelRows<T> * kPanelRows<T> * length + row % kPanelRows<T>;
    for_each_place<R>(length, [&](auto at) NL_LAMBDA {
      R square[R::width];
#pragma GCC unroll 16
      for (int i = 0; i < R::width; ++i) {
        square[i] = row + i < rows ? at.load(x + (row + i) * length) : R(0);
      }
      transpose_registers<true>(square, std::make_integer_sequence<int, R::width>());
#pragma GCC unroll 16
      for (int i = 0; i < R::width; ++i) {
        if (i < at.count) square[i].store(lanes + (at.offset + i) * kPanelRows<T>);
      }
    });
  }
}

/// Takes the weight as one matrix, whose rows are added up m at a time.
template <class V, class T, int... kRow>
NL_INLINE void multiply_panel(const cpu::BilinearPanels<T>& panel,
                              std::integer_sequence<int, kRow...>) {
  const int64_t weight_rows = panel.outputs * panel.m;
  int64_t output = 0, i = 0;
  V sum = 0;
  for (int64_t first = 0; first < weight_rows; first += kWeightRows) {
    const T* const rows[] = {panel.weight + (first + kRow < weight_rows ? first + kRow : first) *
                                                panel.weight_pitch...};
    V products[] = {(void(kRow), V(0))...};
    for (int64_t j = 0; j < panel.n; ++j) {
      __builtin_prefetch(reinterpret_cast<const void*>(
          uintptr_t(rows[0]) + (panel.weight_pitch + j) * kWeightRows * sizeof(T)));
      V x2 = V::load(panel.x2 + j * kPanelRows<T>);
      ((products[kRow] = fma(x2, rows[kRow][j], products[kRow])), ...);
    }
    const auto add = [&](V product) NL_LAMBDA {
      if (output == panel.outputs) return;
      sum = fma(product, V::load(panel.x1 + i * kPanelRows<T>), sum);
      if (++i < panel.m) return;
      T lanes[V::size];
      sum.store(lanes);
      for (int row = 0; row < panel.rows; ++row) {
        panel.values[row * panel.outputs + output] = lanes[row];
      }
      sum = 0, i = 0, ++output;
    };
    (add(products[kRow]), ...);
  }
}

template <class T, int kRegisters = kPanelRegisters>
void multiply_in_fewest_registers(cpu::BilinearPanels<T> panel) {
  if constexpr (kRegisters > 1) {
    if (panel.rows <= Vec<T, kRegisters - 1>::size) {
      return multiply_in_fewest_registers<T, kRegisters - 1>(panel);
    }
  }
  multiply_panel<Vec<T, kRegisters>>(panel, std::make_integer_sequence<int, kWeightRows>());
}

template <class T>
void multiply_panels(const cpu::BilinearPanels<T>& all) {
  for (int64_t row = 0; row < all.rows; row += kPanelRows<T>) {
    const int64_t rows = all.rows - row < kPanelRows<T> ? all.rows - row : kPanelRows<T>;
    multiply_in_fewest_registers<T>({rows, all.outputs, all.m, all.n, all.x1 + row * all.m,
                                     all.x2 + row * all.n, all.weight, all.weight_pitch,
                                     all.values + row * all.outputs});
  }
}

template <class T>
constexpr cpu::BilinearKernels<T> kernels() {
  if constexpr (sizeof(Register<T>) == 64) {
    return {contract<T>, add_to_dx1<T>, expand<T>, to_panels<T>, multiply_panels<T>};
  } else {
    return {contract<T>, add_to_dx1<T>, expand<T>, nullptr, nullptr};
  }
}

}  // namespace

extern constinit const cpu::BilinearKernels<float> bilinear_float32 = kernels<float>();
extern constinit const cpu::BilinearKernels<double> bilinear_float64 = kernels<double>();

}  // namespace nonlin::NL_ISA
