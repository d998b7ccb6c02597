// A plain loop stands in for the BLAS, which the Python tests run and a cross build does not have.
#pragma once

#include "cpu/runtime/blas.h"

namespace nonlin::test {

template <class T>
void plain_gemm(int, int transpose_a, int transpose_b, int m, int n, int k, T, const T* a,
                int a_stride, const T* b, int b_stride, T beta, T* c, int c_stride) {
  constexpr int kTransposed = 112;
  for (int i = 0; i < m; ++i) {
    for (int j = 0; j < n; ++j) {
      double sum = beta == 0 ? 0 : c[i * c_stride + j];
      for (int l = 0; l < k; ++l) {
        sum += double(transpose_a == kTransposed ? a[l * a_stride + i] : a[i * a_stride + l]) *
               (transpose_b == kTransposed ? b[j * b_stride + l] : b[l * b_stride + j]);
      }
      c[i * c_stride + j] = T(sum);
    }
  }
}

inline void use_plain_blas() { cpu::use_blas(plain_gemm<float>, plain_gemm<double>); }

}  // namespace nonlin::test
