// No sum depends on the threads: the tiles for BLAS follow from the shapes alone, and a thin
// product gives the same bits wherever its columns are cut.
#include <limits>

#include "cpu/access/matrix.h"
#include "cpu/access/transposed.h"
#include "cpu/backend.h"
#include "cpu/kernels/products.h"
#include "cpu/products.h"
#include "cpu/runtime/interrupt.h"
#include "cpu/runtime/isa.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/threads.h"

namespace nonlin::cpu {
namespace {

constexpr double kMinWork = 1 << 20;
/// Each tile packs its factors anew, which a shorter side would not pay for.
constexpr int64_t kShortestSide = 64, kMaxTiles = 16;

/// All of a matrix: where it lies, or else in a copy.
template <class T>
class WholeFactor {
 public:
  explicit WholeFactor(const Matrix<T>& matrix)
      : copy_(matrix.is_plain() ? 0 : 1, matrix.rows * matrix.columns),
        whole_(matrix.read({0, matrix.rows}, {0, matrix.columns}, copy_[0])) {}

  Factor<T> from(int64_t row, int64_t column) const {
    if (whole_.transposed) std::swap(row, column);
    return {whole_.data + row * whole_.pitch + column, whole_.transposed, whole_.pitch};
  }

 private:
  const Scratch<T> copy_;
  const Factor<T> whole_;
};

/// For an `a` of few rows. It goes through `b` once, in panels, and converts no more than one at a
/// time. Calls write(columns, values, spare room of their size) with each part of the result.
template <class T, class Write>
void run_thin(const ArrayView& a_view, const Matrix<T>& b, Write write) {
  constexpr int64_t kPanelElements = 8192, kMinPerThread = 1 << 17;
  const WholeFactor<T> a(b.is_transposed ? Matrix<T>(a_view, false) : Matrix<T>(a_view));
  const int64_t m = a_view.shape[0];
  const bool is_lone_sum = m * b.columns == 1;
  // The terms of a block are summed apart, which keeps the error of a long sum small.
  const int64_t block_depth = is_lone_sum ? 1 << 17 : b.is_transposed ? 16384 : 512;
  int64_t width = std::min(b.columns, std::max<int64_t>(kPanelElements / m / kStep * kStep, 1024));
  int64_t depth = std::min(b.rows, block_depth);
  if (!b.is_plain() && b.is_transposed) {
    static_assert(kPanelElements / 4 % kDottedTerms == 0, "the bits would depend on the layout");
    depth = std::min<int64_t>(depth, kPanelElements / 4);
    width = std::min(width, kPanelElements / depth / 4 * 4);
  } else if (!b.is_plain()) {
    width = std::min(width, kPanelElements / kCombinedRows);
    depth = std::min(depth, kPanelElements / width / kCombinedRows * kCombinedRows);
  }

  const auto dot_vectors = selected_kernels().products.of<T>().dot_vectors;
  const int64_t steps = ceil_div(b.columns, kStep);
  const int parts = int(std::min<int64_t>(part_count(b.rows * b.columns, kMinPerThread), steps));
  const Scratch<T> panels(b.is_plain() ? 0 : parts, depth * width), sums(2 * parts, m * width);
  parallel_for(steps, parts, [&](int part, int64_t begin, int64_t end) {
    const Slice share{begin * kStep, std::min(end * kStep, b.columns) - begin * kStep};
    const Slice all_terms{0, b.rows};
    T *total = sums[2 * part], *partial = sums[2 * part + 1];
    for (int64_t piece = 0; piece < share.pieces(width) && !should_stop(); ++piece) {
      const Slice columns = share.piece(piece, width);
      for (int64_t i = 0; i < all_terms.pieces(block_depth) && !should_stop(); ++i) {
        const Slice block = all_terms.piece(i, block_depth);
        for (int64_t j = 0; j < block.pieces(depth); ++j) {
          const Slice terms = block.piece(j, depth);
          const Factor<T> left = a.from(0, terms.first),
                          right = b.read(terms, columns, panels[part]);
          T* const sum = i ? partial : total;
          if (is_lone_sum) {
            *sum = dot_vectors(left.data, right.data, terms.count, j ? *sum : 0);
          } else {
            multiply_thin(m, columns.count, terms.count, left, right, sum, j > 0, 0);
          }
        }
        if (i == 0) continue;
#pragma omp simd
        for (int64_t at = 0; at < m * columns.count; ++at) total[at] += partial[at];
      }
      write(columns, total, partial);
    }
  });
}

/// Returns whether a side of the result was short enough.
template <class T>
bool run_if_thin(const MatmulCall& call) {
  const int64_t m = call.a.shape[0], k = call.a.shape[1], n = call.b.shape[1];
  const Elements out(call.out);
  if (m <= n) {
    const Matrix<T> b(call.b);
    if (!is_thin(m, n, k, b.is_transposed)) return false;
    run_thin(call.a, b, [&](Slice columns, const T* values, T*) {
      for (int64_t row = 0; row < m; ++row) {
        out.write(row * n + columns.first, columns.count, values + row * columns.count);
      }
    });
  } else {
    const Matrix<T> a{Transposed<2>(call.a)};
    if (!is_thin(n, m, k, a.is_transposed) || has_short_sums(n, k)) return false;
    run_thin(Transposed<2>(call.b), a, [&](Slice rows, const T* values, T* spare) {
      for (int64_t row = 0; row < rows.count; ++row) {
        for (int64_t i = 0; i < n; ++i) spare[row * n + i] = values[i * rows.count + row];
      }
      out.write(rows.first * n, rows.count * n, spare);
    });
  }
  return true;
}

template <class T>
void run(const MatmulCall& call) {
  const int64_t m = call.a.shape[0], k = call.a.shape[1], n = call.b.shape[1];
  if (m * n == 0 || (!call.accumulates && run_if_thin<T>(call))) return;
  const WholeFactor<T> a{Matrix<T>(call.a)};
  const WholeFactor<T> b(k <= kCombinedRows ? Matrix<T>(call.b, false) : Matrix<T>(call.b));
  const Elements out(call.out);
  T* const found = out.find<T>(0, m * n);
  require(found || !call.accumulates, "a sum of products must be packed");
  const Scratch<T> unrounded(found ? 0 : 1, m * n);
  T* const c = found ? found : unrounded[0];
  // Short rows have few whole cache lines to stream.
  const bool is_mostly_stores = has_short_sums(n, k) && k <= kFewTerms;
  const bool streams = is_mostly_stores && n >= 1024 && found && !call.accumulates &&
                       should_stream(m * n, 1, kTypeOf<T>);

  int64_t rows = m, columns = n;
  const auto tiles = [&] { return ceil_div(m, rows) * ceil_div(n, columns); };
  while (tiles() < kMaxTiles && std::max(rows, columns) >= 2 * kShortestSide &&
         double(rows) * columns * k >= 2 * kMinWork) {
    const bool cuts_rows = rows >= (is_mostly_stores ? 2 * kShortestSide : columns);
    int64_t& side = cuts_rows ? rows : columns;
    side = round_up(ceil_div(side, 2), 16);
  }
  const int parts = part_count(tiles(), 1);
  check_room_for_blas(parts);
  parallel_for(tiles(), parts, [&](int, int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) {
      const int64_t across = ceil_div(n, columns);
      const int64_t row = tile / across * rows, column = tile % across * columns;
      const int64_t height = std::min(rows, m - row), width = std::min(columns, n - column);
      T* const corner = c + row * n + column;
      streams ? stream_product(height, width, k, a.from(row, 0), b.from(0, column), corner, n)
              : multiply(height, width, k, a.from(row, 0), b.from(0, column), corner,
                         call.accumulates, n);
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
