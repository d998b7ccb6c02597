#include "cpu/kernels/products.h"

#include "cpu/sizes.h"
#include "simd/lanes.h"

namespace nonlin::NL_ISA {
namespace {

using cpu::kCombinedRows;
using cpu::ThinProduct;

/// AVX-512 has twice as many registers as AVX2.
template <class T>
constexpr int kRegisterSets = sizeof(Register<T>) / 32;

[[maybe_unused]] NL_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

/// Holds a piece of each row of b in registers, while the rows of c pass by.
template <class T, int... kRow>
NL_INLINE void combine(ThinProduct<T> p, std::integer_sequence<int, kRow...>) {
  for_each_place<Vec<T, 2 * kRegisterSets<T> - 1>>(p.n, [&](auto at) NL_LAMBDA {
    using V = typename decltype(at)::Vector;
    V rows[] = {at.load(p.b + kRow * p.b_pitch)...};
    const T* a = p.a;
    T* c = p.c;
    for (int64_t i = 0; i < p.m; ++i, a += p.a_pitch, c += p.c_pitch) {
      V sum = 0;
      ((sum = fma(rows[kRow], a[kRow * p.a_step], sum)), ...);
      at.store(c, p.add ? at.load(c) + sum : sum);
    }
  });
}

/// The same sums with half as many registers, which hold a piece of each row of c instead.
template <class T, int... kRow>
NL_INLINE void accumulate(ThinProduct<T> p, std::integer_sequence<int, kRow...>) {
  const int64_t terms = least(p.k, kCombinedRows);
  for_each_place<Vec<T, sizeof...(kRow) <= 2 ? 4 : 2>>(p.n, [&](auto at) NL_LAMBDA {
    using V = typename decltype(at)::Vector;
    V sums[] = {(void(kRow), V(0))...};
    const T *a = p.a, *b = p.b;
    for (int64_t i = 0; i < terms; ++i, a += p.a_step, b += p.b_pitch) {
      V row = at.load(b);
      ((sums[kRow] = fma(row, a[kRow * p.a_pitch], sums[kRow])), ...);
    }
    const auto store = [&](T* c, V sum) NL_LAMBDA {
      // The hardware gets less far ahead of stores than of loads.
      if (sizeof...(kRow) == 1 && !p.add) at.prefetch(c + 2048 / sizeof(T));
      at.store(c, p.add ? at.load(c) + sum : sum);
    };
    (store(p.c + kRow * p.c_pitch, sums[kRow]), ...);
  });
}

/// With more rows of c at once, those of a power of two in length would evict each other.
template <class T>
[[maybe_unused]] constexpr int kRowsOfC = 4 * kRegisterSets<T>;

template <class T, int kRows = kRowsOfC<T>>
void combine_few(const ThinProduct<T>& p) {
  constexpr bool kHoldsB = kRegisterSets<T> > 1;
  if constexpr (kRows > 1) {
    if ((kHoldsB ? p.k : p.m) < kRows) return combine_few<T, kRows - 1>(p);
  }
  constexpr auto kAll = std::make_integer_sequence<int, kRows>();
  if constexpr (kHoldsB) {
    static_assert(kRowsOfC<T> == kCombinedRows);
    combine(p, kAll);
  } else {
    accumulate(p, kAll);
  }
}

/// The same sums again, for rows so short that they stay in registers through all the terms.
template <class T, int... kRow>
NL_INLINE void combine_short(ThinProduct<T> p, std::integer_sequence<int, kRow...>) {
  using R = Register<T>;
  for_each_place<R>(p.n, [&](auto at) NL_LAMBDA {
    for (int64_t row = 0; row < p.m; row += sizeof...(kRow)) {
      // Past the last row, that one is computed again.
      const int64_t rows[] = {least(row + kRow, p.m - 1)...};
      R totals[] = {(p.add ? at.load(p.c + rows[kRow] * p.c_pitch) : R(-0.0))...};
      const T *a = p.a, *b = p.b;
      for (int64_t first = 0; first < p.k; first += kCombinedRows) {
        R sums[] = {(void(kRow), R(0))...};
        for (int64_t i = least(p.k - first, kCombinedRows); i > 0; --i) {
          R terms = at.load(b);
          ((sums[kRow] = fma(terms, a[rows[kRow] * p.a_pitch], sums[kRow])), ...);
          a += p.a_step, b += p.b_pitch;
        }
        ((totals[kRow] = totals[kRow] + sums[kRow]), ...);
      }
      (at.store(p.c + rows[kRow] * p.c_pitch, totals[kRow]), ...);
    }
  });
}

template <class T>
void combine_rows(const ThinProduct<T>& all) {
  if (all.n < cpu::kShortRow) return combine_short(all, std::make_integer_sequence<int, 4>());
  const int64_t rows = all.k <= cpu::kFewTerms ? 1 : kRowsOfC<T>;
  for (int64_t first = 0; first < all.k; first += kCombinedRows) {
    for (int64_t row = 0; row < all.m; row += rows) {
      combine_few<T>({least(all.m - row, rows), all.n, all.k - first,
                      all.a + row * all.a_pitch + first * all.a_step, all.a_pitch, all.a_step,
                      all.b + first * all.b_pitch, all.b_pitch, all.c + row * all.c_pitch,
                      all.c_pitch, all.add || first > 0});
    }
  }
}

template <class T>
void stream_rows(const ThinProduct<T>& given) {
  const ThinProduct<T> p = given;
  for (int64_t row = 0; row < p.m; ++row) {
    const T* a = p.a + row * p.a_pitch;
    T* c = p.c + row * p.c_pitch;
    // Only whole cache lines are streamed, since one that is written both ways is very slow.
    const int64_t head = least(-uintptr_t(c) % cpu::kCacheLine / sizeof(T), p.n);
    combine_few<T>({1, head, p.k, a, 0, p.a_step, p.b, p.b_pitch, c, 0, false});
    for_each_place<Vec<T>>(p.n - head, [&](auto at) NL_LAMBDA {
      typename decltype(at)::Vector sum = 0;
      for (int64_t i = 0; i < p.k; ++i)
        sum = fma(at.load(p.b + i * p.b_pitch + head), a[i * p.a_step], sum);
      at.is_ragged ? at.store(c + head, sum) : sum.stream(c + head + at.offset);
    });
  }
}

/// Each register takes one row of b, so that their reductions overlap. There may be fewer rows.
/// Their results go `c_step` apart.
template <class V, class T, int... kRow>
NL_INLINE void dot(ThinProduct<T> p, int64_t c_step, std::integer_sequence<int, kRow...>) {
  using R = Register<T>;
  V sums[] = {(void(kRow), V(0))...};
  // A long row is its own next one. Far past the end, a fetch would cost a walk of the page tables.
  const int64_t ahead = p.b_pitch > 2 * p.k ? p.k : V::registers * p.b_pitch;
  const T* starts[V::registers];
#pragma GCC unroll 4
  for (int j = 0; j < V::registers; ++j) starts[j] = p.b + least(j, p.n - 1) * p.b_pitch;
  for_each_place<R>(p.k, [&](auto at) NL_LAMBDA {
    V rows = V::generate([&](int j) NL_LAMBDA {
      // With registers of half a cache line, the fetches would take the place of loads.
      if (kRegisterSets<T> > 1) at.prefetch(starts[j] + ahead);
      return at.load(starts[j]);
    });
#ifdef __AVX2__
    // Or GCC would load them again for each row of a.
#pragma GCC unroll 4
    for (auto& held : rows.r) asm("" : "+v"(held));
#endif
    const auto times = [&](R a, V sum) NL_LAMBDA {
      return fma(rows, V::generate([&](int) NL_LAMBDA { return a; }), sum);
    };
    ((sums[kRow] = times(at.load(p.a + kRow * p.a_pitch), sums[kRow])), ...);
  });
  const auto store = [&](T* c, V sum) NL_LAMBDA {
    auto all = Vec<T>::generate([&](int j) NL_LAMBDA { return R::of(sum.r[j % V::registers]); });
    R totals = across_lanes_of_each(all, kAdd);
    if (c_step == 1) return store_first(c, p.n, p.add ? load_first<R>(c, p.n, 0) + totals : totals);
#pragma GCC unroll 4
    for (int j = 0; j < V::registers; ++j, c += c_step) {
      *c = p.add ? *c + totals.r[0][j] : totals.r[0][j];
    }
  };
  (store(p.c + kRow * p.c_pitch, sums[kRow]), ...);
}

template <class T>
[[maybe_unused]] constexpr int kDottedRows = 2 * kRegisterSets<T>;

template <class T, int kRows = kDottedRows<T>>
NL_INLINE void dot_few(ThinProduct<T> p, int64_t c_step) {
  if constexpr (kRows > 1) {
    if (p.m < kRows) return dot_few<T, kRows - 1>(p, c_step);
  }
  constexpr auto kAll = std::make_integer_sequence<int, kRows>();
  p.n == 1 ? dot<Register<T>>(p, 1, kAll) : dot<Vec<T>>(p, c_step, kAll);
}

/// Keeps the rows of b in the first-level cache, and each lane's sum short.
template <class T>
[[maybe_unused]] constexpr int64_t kPiece = 4096 / sizeof(T);

template <class T>
T dot_vectors(const T* a, const T* b, int64_t count, T total) {
  using V = Vec<T>;
  for (int64_t first = 0; first < count; first += cpu::kDottedTerms) {
    V sums = 0;
    const int64_t end = least(first + cpu::kDottedTerms, count);
    int64_t at = first;
    for (; at + V::size <= end; at += V::size) sums = fma(V::load(a + at), V::load(b + at), sums);
    const Place<V, true> rest{at, end - at};
    if (at < end) sums = fma(rest.load(a), rest.load(b), sums);
    total += across_lanes(across_registers(sums, kAdd), kAdd).r[0][0];
  }
  return total;
}

/// For so many columns of c, from `column` on and `step` apart.
template <class T>
NL_INLINE void dot_columns(ThinProduct<T> all, int64_t column, int64_t count, int64_t step) {
  for (int64_t first = 0; first < all.k; first += kPiece<T>) {
    for (int64_t row = 0; row < all.m; row += kDottedRows<T>) {
      dot_few<T>(
          {all.m - row, count, least(all.k - first, kPiece<T>), all.a + row * all.a_pitch + first,
           all.a_pitch, 1, all.b + column * all.b_pitch + first, step * all.b_pitch,
           all.c + row * all.c_pitch + column, all.c_pitch, all.add || first > 0},
          step);
    }
  }
}

template <class T>
void dot_rows(const ThinProduct<T>& all) {
  constexpr int kTogether = Vec<T>::registers;
  // Where dot() does not fetch ahead, each register goes through its own part of b from end to end,
  // which the hardware can follow. Short rows would not pay for the scattered results.
  const int64_t part = kRegisterSets<T> == 1 && all.k * sizeof(T) >= 512 ? all.n / kTogether : 0;
  for (int64_t column = 0; column < part; ++column) dot_columns(all, column, kTogether, part);
  for (int64_t column = kTogether * part; column < all.n; column += kTogether) {
    dot_columns(all, column, least(all.n - column, kTogether), 1);
  }
}

template <class T>
constexpr cpu::ProductKernels<T> kernels() {
  if constexpr (kRegisterSets<T> > 0) {
    return {combine_rows<T>, stream_rows<T>, dot_rows<T>, dot_vectors<T>};
  } else {
    return {};
  }
}

}  // namespace

extern constinit const cpu::ProductKernels<float> products_float32 = kernels<float>();
extern constinit const cpu::ProductKernels<double> products_float64 = kernels<double>();

}  // namespace nonlin::NL_ISA
