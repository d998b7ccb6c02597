// Matrix products, by a BLAS that runs on the calling thread alone.
#pragma once

#include <cstdint>
#include <string>

namespace nonlin::cpu {

/// The signature of cblas_sgemm and cblas_dgemm.
template <class T>
using Gemm = void (*)(int order, int transpose_a, int transpose_b, int m, int n, int k, T alpha,
                      const T* a, int a_stride, const T* b, int b_stride, T beta, T* c,
                      int c_stride);

/// One of these two comes before the first product. OpenBLAS is not linked, so that importing does
/// not load it. Throws std::runtime_error if that fails.
void load_openblas(const std::string& path);
void use_blas(Gemm<float> single, Gemm<double> twice);
bool has_blas();

/// OpenBLAS ends the process if it cannot map a buffer. Under a limit on memory, this throws
/// OutOfMemory instead, unless there is room for the buffers of so many callers at once.
void check_room_for_blas(int callers);

/// OpenBLAS has buffers for only so many callers at once.
inline constexpr int kMaxBlasCallers = 64;

/// A row-major matrix, which the product may take transposed.
template <class T>
struct Factor {
  const T* data;
  bool transposed = false;
  /// From one stored row to the next, or 0 if they are packed.
  int64_t pitch = 0;
};

/// c = a b, or c += a b, for a c of m rows and n columns. Throws for a length or a pitch of 2^31 or
/// more.
template <class T>
void multiply_by_blas(int64_t m, int64_t n, int64_t k, Factor<T> a, Factor<T> b, T* c, bool add,
                      int64_t c_pitch = 0);

}  // namespace nonlin::cpu
