#include "cpu/kernels/panels.h"

#include "simd/lanes.h"

namespace nonlin::NL_ISA {
namespace {

using cpu::Packing;
using cpu::PanelProduct;

/// The sums take three quarters of the registers, of which AVX-512 and NEON have 32.
#if defined(NL_TARGET_AVX512) || defined(NL_TARGET_NEON) || defined(NL_TARGET_PORTABLE512)
constexpr int kRegisters = 4;
#else
constexpr int kRegisters = 2;
#endif

template <class T>
constexpr int kWidth = Vec<T, kRegisters>::size;

constexpr int64_t kRowsAhead = 16;

template <class V>
NL_INLINE V product_sum(V a, V b, V c) {
  return kFastFma ? fma(a, b, c) : a * b + c;
}

template <class T>
void pack(const Packing<T>& given) {
  using V = Vec<T, kRegisters>;
  const Packing<T> p = given;
  for (int64_t row = 0; row < p.rows; ++row) {
    const T* from = p.from + row * p.pitch;
    T* to = p.to + row * V::size;
    int64_t left = p.columns;
    for (; left >= V::size; left -= V::size, from += V::size, to += p.panel_size) {
      Place<V, false>{kRowsAhead * p.pitch, 0}.prefetch(from);
      V::load(from).store(to);
    }
    if (left > 0) load_first<V>(from, left, 0).store(to);
  }
}

/// Exchanges the bit kBit of an element's lane with that of its register.
template <int kBit, bool kIsUpper, class R, int... kLanes>
NL_INLINE R exchanged(R lower, R upper, std::integer_sequence<int, kLanes...>) {
  return R::of(__builtin_shufflevector(
      lower.r[0], upper.r[0],
      ((kLanes & ~kBit) + (kIsUpper ? kBit : 0) + (kLanes & kBit ? R::width : 0))...));
}

template <int kBit = 1, class R, int... kIndex>
NL_INLINE void transpose_square(R (&rows)[R::width], std::integer_sequence<int, kIndex...> all) {
  R next[] = {
      exchanged<kBit, bool(kIndex & kBit)>(rows[kIndex & ~kBit], rows[kIndex | kBit], all)...};
  ((rows[kIndex] = next[kIndex]), ...);
  if constexpr (2 * kBit < R::width) transpose_square<2 * kBit>(rows, all);
}

template <class T, int... kIndex>
NL_INLINE void pack_squares(Packing<T> p, std::integer_sequence<int, kIndex...> all) {
  using R = Register<T>;
  for (int64_t row = 0; row < p.rows; row += R::width) {
    const T* from = p.from + row * p.pitch;
    T* to = p.to + row / kWidth<T> * p.panel_size + row % kWidth<T>;
    const auto pack_square = [&](int64_t column, auto load) NL_LAMBDA {
      R square[] = {load(kIndex)...};
      transpose_square(square, all);
      (square[kIndex].store(to + (column + kIndex) * kWidth<T>), ...);
    };
    int64_t column = 0;
    for (; row + R::width <= p.rows && column + R::width <= p.columns; column += R::width) {
      pack_square(column, [&](int i) NL_LAMBDA {
        Place<R, false>{(i + kRowsAhead) * p.pitch, 0}.prefetch(from + column);
        return R::load(from + i * p.pitch + column);
      });
    }
    for (; column < p.columns; column += R::width) {
      pack_square(column, [&](int i) NL_LAMBDA {
        if (row + i >= p.rows) return R(0);
        return load_first<R>(from + i * p.pitch + column, p.columns - column, 0);
      });
    }
  }
}

template <class T>
void pack_transposed(const Packing<T>& p) {
  pack_squares(p, std::make_integer_sequence<int, Register<T>::width>());
}

template <class V, bool kRagged, class T, int... kRow>
NL_INLINE void multiply_panel(const PanelProduct<T>& p, std::integer_sequence<int, kRow...>) {
  V sums[] = {(void(kRow), V(0))...};
  const T *a = p.a, *b = p.b;
  if (p.upcoming.rows) (Place<V, false>{kRow * p.upcoming.pitch, 0}.prefetch(p.upcoming.rows), ...);
#pragma GCC unroll 2
  for (const T* end = b + p.k * kWidth<T>; b != end; b += kWidth<T>, a += p.a_step) {
    V row = V::load(b);
    ((sums[kRow] = product_sum<V>(row, a[kRow * p.a_pitch], sums[kRow])), ...);
  }
  const Place<V, kRagged> at{0, p.n};
  if (p.add) ((sums[kRow] = sums[kRow] + at.load(p.c + kRow * p.c_pitch)), ...);
  (at.store(p.c + kRow * p.c_pitch, sums[kRow]), ...);
}

template <int kUsed, class T>
NL_INLINE void multiply_last_panel(const PanelProduct<T>& p, auto rows) {
  if constexpr (kUsed > 1) {
    if (p.n <= Vec<T, kUsed - 1>::size) return multiply_last_panel<kUsed - 1>(p, rows);
  }
  multiply_panel<Vec<T, kUsed>, true>(p, rows);
}

template <class T, int kRows = cpu::kPanelRows>
__attribute__((noinline)) void multiply_rows(const PanelProduct<T>& given) {
  if constexpr (kRows > 1) {
    if (given.m < kRows) return multiply_rows<T, kRows - 1>(given);
  }
  constexpr auto kAll = std::make_integer_sequence<int, kRows>();
  PanelProduct<T> p = given;
  for (; p.n >= kWidth<T>; p.n -= kWidth<T>, p.b += p.b_pitch, p.c += kWidth<T>) {
    multiply_panel<Vec<T, kRegisters>, false>(p, kAll);
    if (p.upcoming.rows) p.upcoming.rows += kWidth<T>;
  }
  if (p.n > 0) multiply_last_panel<kRegisters>(p, kAll);
}

template <class T>
void multiply(const PanelProduct<T>& all) {
  // Shorter sums make up for products that are rounded.
  const int64_t most = kFastFma ? all.most_terms : 8;
  if (all.k <= most) return multiply_rows(all);
  PanelProduct<T> p = all;
  for (int64_t first = 0; first < all.k; first += most, p.add = true) {
    p.k = all.k - first < most ? all.k - first : most;
    p.a = all.a + first * all.a_step, p.b = all.b + first * kWidth<T>;
    multiply_rows(p);
  }
}

template <class T>
void scale(T* to, const T* from, T factor, int64_t count) {
  for_each_place<Vec<T>>(count, [&](auto at) NL_LAMBDA { at.store(to, at.load(from) * factor); });
}

template <class T>
void add_scaled(T* to, const T* from, T factor, int64_t count) {
  for_each_place<Vec<T>>(count, [&](auto at) NL_LAMBDA {
    using V = typename decltype(at)::Vector;
    at.store(to, product_sum<V>(at.load(from), factor, at.load(to)));
  });
}

template <class T>
constexpr cpu::PanelKernels<T> kKernels = {kWidth<T>, pack,  pack_transposed,
                                           multiply,  scale, add_scaled};

}  // namespace

extern constinit const cpu::PanelKernels<float> panels_float32 = kKernels<float>;
extern constinit const cpu::PanelKernels<double> panels_float64 = kKernels<double>;

}  // namespace nonlin::NL_ISA
