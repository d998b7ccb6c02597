#include "cpu/products.h"

#include "cpu/runtime/interrupt.h"
#include "cpu/runtime/isa.h"
#include "cpu/runtime/threads.h"

namespace nonlin::cpu {
namespace {

constexpr int64_t kMostThinRows = 31;
/// BLAS packs a small result's factors, which takes longer than their sums from this length on.
constexpr int64_t kLongSum = 256;

bool has_thin_kernels() { return selected_kernels().products.float32.dot_rows; }

template <class T>
ThinProduct<T> described(int64_t m, int64_t n, int64_t k, Factor<T> a, Factor<T> b, T* c, bool add,
                         int64_t c_pitch) {
  const int64_t a_pitch = a.pitch ? a.pitch : a.transposed ? m : k;
  const int64_t b_pitch = b.pitch ? b.pitch : b.transposed ? k : n;
  return {m,
          n,
          k,
          a.data,
          a.transposed ? 1 : a_pitch,
          a.transposed ? a_pitch : 1,
          b.data,
          b_pitch,
          c,
          c_pitch ? c_pitch : n,
          add};
}

}  // namespace

bool is_thin(int64_t m, int64_t n, int64_t k, bool b_is_transposed) {
  return has_thin_kernels() && 0 < m && m <= kMostThinRows && k > 0 &&
         (b_is_transposed ? k >= kShortRow : n >= kShortRow || (m < kShortRow && k >= kLongSum));
}

bool has_short_sums(int64_t n, int64_t k) {
  return has_thin_kernels() && 0 < k && k <= kCombinedRows && n >= kShortRow / 2;
}

template <class T>
void multiply_thin(int64_t m, int64_t n, int64_t k, Factor<T> a, Factor<T> b, T* c, bool add,
                   int64_t c_pitch) {
  if (should_stop()) return;
  const ProductKernels<T>& kernels = selected_kernels().products.of<T>();
  (b.transposed ? kernels.dot_rows
                : kernels.combine_rows)(described(m, n, k, a, b, c, add, c_pitch));
}

template <class T>
void stream_product(int64_t m, int64_t n, int64_t k, Factor<T> a, Factor<T> b, T* c,
                    int64_t c_pitch) {
  if (should_stop()) return;
  selected_kernels().products.of<T>().stream_rows(described(m, n, k, a, b, c, false, c_pitch));
  finish_streaming();
}

template <class T>
void multiply(int64_t m, int64_t n, int64_t k, Factor<T> a, Factor<T> b, T* c, bool add,
              int64_t c_pitch) {
  const bool is_ours = (m > 0 && !b.transposed && has_short_sums(n, k)) ||
                       (!(a.transposed && b.transposed) && is_thin(m, n, k, b.transposed));
  (is_ours ? multiply_thin<T> : multiply_by_blas<T>)(m, n, k, a, b, c, add, c_pitch);
}

template void multiply_thin(int64_t, int64_t, int64_t, Factor<float>, Factor<float>, float*, bool,
                            int64_t);
template void multiply_thin(int64_t, int64_t, int64_t, Factor<double>, Factor<double>, double*,
                            bool, int64_t);
template void stream_product(int64_t, int64_t, int64_t, Factor<float>, Factor<float>, float*,
                             int64_t);
template void stream_product(int64_t, int64_t, int64_t, Factor<double>, Factor<double>, double*,
                             int64_t);
template void multiply(int64_t, int64_t, int64_t, Factor<float>, Factor<float>, float*, bool,
                       int64_t);
template void multiply(int64_t, int64_t, int64_t, Factor<double>, Factor<double>, double*, bool,
                       int64_t);

}  // namespace nonlin::cpu
