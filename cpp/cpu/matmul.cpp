// The result is cut into tiles that follow from the shapes alone, so no sum depends on the threads.
#include <limits>

#include "cpu/access/elements.h"
#include "cpu/backend.h"
#include "cpu/runtime/blas.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/threads.h"

namespace nonlin::cpu {
namespace {

constexpr double kMinWork = 1 << 20;
/// Each tile packs its factors anew, which a shorter side would not pay for.
constexpr int64_t kShortestSide = 64, kMaxTiles = 16;

/// A matrix as BLAS can take it: where it lies, in either order, or else in a copy.
template <class T>
class Matrix {
 public:
  explicit Matrix(const ArrayView& view) : copy_(0, 0) {
    const int64_t shape[] = {view.shape[1], view.shape[0]};
    const int64_t strides[] = {view.strides[1], view.strides[0]};
    const Elements rows(view), columns({view.data, view.dtype, shape, strides, view.byte_swapped});
    const T* data = rows.find<T>(0, view.size());
    const bool transposed = !data && (data = columns.find<T>(0, view.size()));
    if (!data) {
      copy_ = Scratch<T>(1, view.size());
      data = rows.read(0, view.size(), copy_[0]);
    }
    whole_ = {data, transposed, std::max<int64_t>(view.shape[!transposed], 1)};
  }

  Factor<T> from(int64_t row, int64_t column) const {
    if (whole_.transposed) std::swap(row, column);
    return {whole_.data + row * whole_.pitch + column, whole_.transposed, whole_.pitch};
  }

 private:
  Scratch<T> copy_;
  Factor<T> whole_;
};

template <class T>
void run(const MatmulCall& call) {
  const int64_t m = call.a.shape[0], k = call.a.shape[1], n = call.b.shape[1];
  if (m * n == 0) return;
  const Matrix<T> a(call.a), b(call.b);
  const Elements out(call.out);
  T* const found = out.find<T>(0, m * n);
  const Scratch<T> unrounded(found ? 0 : 1, m * n);
  T* const c = found ? found : unrounded[0];

  int64_t rows = m, columns = n;
  const auto tiles = [&] { return ceil_div(m, rows) * ceil_div(n, columns); };
  while (tiles() < kMaxTiles && std::max(rows, columns) >= 2 * kShortestSide &&
         double(rows) * columns * k >= 2 * kMinWork) {
    int64_t& longer = rows >= columns ? rows : columns;
    longer = round_up(ceil_div(longer, 2), 16);
  }
  const int parts = part_count(tiles(), 1);
  check_room_for_blas(parts);
  parallel_for(tiles(), parts, [&](int, int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t across = ceil_div(n, columns);
      const int64_t row = tile / across * rows, column = tile % across * columns;
      const int64_t height = std::min(rows, m - row), width = std::min(columns, n - column);
      multiply(height, width, k, a.from(row, 0), b.from(0, column), c + row * n + column, false, n);
      for (int64_t i = row; i < row + height && !found; ++i) {
        out.write(i * n + column, width, c + i * n + column);
      }
    }
  });
}

}  // namespace

void CpuBackend::matmul(const MatmulCall& call) const {
  require(has_blas(), "no BLAS has been loaded");
  require(call.a.rank() == 2 && call.b.rank() == 2 && call.a.shape[1] == call.b.shape[0] &&
              call.out.size() == call.a.shape[0] * call.b.shape[1],
          "the matrices do not fit each other");
  require(std::max({call.a.shape[0], call.a.shape[1], call.b.shape[1]}) <=
              std::numeric_limits<int>::max(),
          "a matrix is too long");
  call.out.dtype == DType::float64 ? run<double>(call) : run<float>(call);
}

}  // namespace nonlin::cpu
