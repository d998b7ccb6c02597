// Matrix products on one thread: by our own kernels if a side is short, and otherwise by BLAS.
#pragma once

#include "cpu/runtime/blas.h"

namespace nonlin::cpu {

/// Whether a product with m rows, n columns and sums of k terms is faster without BLAS.
bool is_thin(int64_t m, int64_t n, int64_t k, bool b_is_transposed);

/// Whether that holds for any number of rows, if b is not transposed.
bool has_short_sums(int64_t n, int64_t k);

/// As multiply(), where either holds. An element's bits then do not depend on n. If b is
/// transposed, a must not be.
template <class T>
void multiply_thin(int64_t m, int64_t n, int64_t k, Factor<T> a, Factor<T> b, T* c, bool add,
                   int64_t c_pitch);

/// c = a b past the caches, with the bits of multiply_thin(). Only where has_short_sums().
template <class T>
void stream_product(int64_t m, int64_t n, int64_t k, Factor<T> a, Factor<T> b, T* c,
                    int64_t c_pitch);

/// c = a b, or c += a b, for a c of m rows and n columns. All lengths are below 2^31.
template <class T>
void multiply(int64_t m, int64_t n, int64_t k, Factor<T> a, Factor<T> b, T* c, bool add,
              int64_t c_pitch = 0);

}  // namespace nonlin::cpu
