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

/// Their products take three quarters of the registers, of which AVX-512 has 32 and AVX2 16.
constexpr int kWeightRows = 6;
template <class T>
constexpr int kPanelRegisters = sizeof(Register<T>) / 16;
template <class T>
[[maybe_unused]] constexpr int64_t kPanelRows = kPanelRegisters<T> * Register<T>::width;

/// So many terms along n, and along m, are summed apart, which keeps the error of a long sum small.
constexpr int64_t kBlockOfN = 128, kBlockOfM = 32;

/// Takes the weight as one matrix, whose rows are added up m at a time.
template <class V, class T, int... kRow>
NL_INLINE void multiply_in(cpu::BilinearPanel<T> panel, std::integer_sequence<int, kRow...>) {
  const int64_t weight_rows = panel.outputs * panel.m;
  int64_t output = 0, i = 0;
  V sum = 0;
  for (int64_t first = 0; first < weight_rows; first += kWeightRows) {
    const T* const rows[] = {panel.weight + (first + kRow < weight_rows ? first + kRow : first) *
                                                panel.weight_pitch...};
    // The sums of the earlier blocks wait in memory, since the registers are full.
    T earlier[kWeightRows][V::size];
    V products[kWeightRows];
    for (int64_t start = 0;; start += kBlockOfN) {
      const int64_t end = start + kBlockOfN < panel.n ? start + kBlockOfN : panel.n;
      ((products[kRow] = 0), ...);
      for (int64_t j = start; j < end; ++j) {
        __builtin_prefetch(reinterpret_cast<const void*>(
            uintptr_t(rows[0]) + (panel.weight_pitch + j) * kWeightRows * sizeof(T)));
        V x2 = V::load(panel.x2 + j * kPanelRows<T>);
        ((products[kRow] = fma(x2, rows[kRow][j], products[kRow])), ...);
      }
      if (start > 0) ((products[kRow] = products[kRow] + V::load(earlier[kRow])), ...);
      if (end == panel.n) break;
      (products[kRow].store(earlier[kRow]), ...);
      asm("" : "+m"(earlier));
    }
    const auto add = [&](V product) NL_LAMBDA {
      if (output == panel.outputs) return;
      sum = fma(product, V::load(panel.x1 + i * kPanelRows<T>), sum);
      if (++i < panel.m && i % kBlockOfM != 0) return;
      T* const value = panel.values + output * kPanelRows<T>;
      if (i > kBlockOfM) sum = sum + V::load(value);
      if (i == panel.m) {
        if (panel.bias) sum = sum + panel.bias[output];
        i = 0, ++output;
      }
      sum.store(value);
      sum = 0;
    };
    (add(products[kRow]), ...);
  }
}

template <class T, int kRegisters = kPanelRegisters<T>>
void multiply_panel(const cpu::BilinearPanel<T>& panel) {
  if constexpr (kRegisters > 1) {
    if (panel.rows <= Vec<T, kRegisters - 1>::size) return multiply_panel<T, kRegisters - 1>(panel);
  }
  multiply_in<Vec<T, kRegisters>>(panel, std::make_integer_sequence<int, kWeightRows>());
}

template <class T>
constexpr cpu::BilinearKernels<T> kernels() {
  if constexpr (kPanelRegisters<T> >= 2) {
    return {contract<T>,       add_to_dx1<T>, expand<T>,
            multiply_panel<T>, kPanelRows<T>, 4096 / kPanelRegisters<T>};
  } else {
    return {contract<T>, add_to_dx1<T>, expand<T>, nullptr, 0, 0};
  }
}

}  // namespace

extern constinit const cpu::BilinearKernels<float> bilinear_float32 = kernels<float>();
extern constinit const cpu::BilinearKernels<double> bilinear_float64 = kernels<double>();

}  // namespace nonlin::NL_ISA
