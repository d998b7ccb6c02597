// Matrix products with a short side. BLAS would first pack the large factor, which then takes
// longer than the arithmetic. These read it once, where it lies.
#pragma once

#include <cstdint>

namespace nonlin::cpu {

/// c = a b, or c += a b, for a c of m rows and n columns. No length is 0.
template <class T>
struct ThinProduct {
  int64_t m, n, k;
  /// Element (i, j) is at i * a_pitch + j * a_step.
  const T* a;
  int64_t a_pitch, a_step;
  /// The pitches lead from one stored row to the next.
  const T* b;
  int64_t b_pitch;
  T* c;
  int64_t c_pitch;
  bool add;
};

/// combine_rows() adds up so many terms at a time, and then adds their sum to c.
inline constexpr int kCombinedRows = 8;

/// With no more terms the time is the stores', which are fastest one row after another.
inline constexpr int kFewTerms = 2;

/// dot_vectors() adds up so many terms at a time, and then adds their sum to the total.
inline constexpr int kDottedTerms = 2048;

/// A row below this length leaves much of a register empty.
inline constexpr int kShortRow = 16;

/// An element's bits do not depend on m or n. All are null where BLAS is left to do the work.
template <class T>
struct ProductKernels {
  /// For a b that is stored as (k, n).
  void (*combine_rows)(const ThinProduct<T>&);
  /// The same past the caches, for at most kCombinedRows terms and no `add`. A fence must follow.
  void (*stream_rows)(const ThinProduct<T>&);
  /// For a b that is stored as (n, k), and an a_step of 1.
  void (*dot_rows)(const ThinProduct<T>&);
  /// For a lone sum, which has no others to overlap with. Its bits are not those of dot_rows().
  T (*dot_vectors)(const T* a, const T* b, int64_t count, T total);
};

}  // namespace nonlin::cpu
