// The bilinear layer's weight is a matrix of K M rows and N columns. The batch is taken in chunks
// and the K outputs in tiles, which bounds the scratch memory, and each tile is one matrix product.
#pragma once

#include "core/counts.h"
#include "cuda/kernels/products/bilinear.h"
#include "cuda/libraries/cublas.h"
#include "cuda/operations.h"
#include "cuda/staged.h"

namespace nonlin::cuda {

/// Runs of an array's elements in C order, packed as T: where they placement, or else in one
/// buffer.
template <class T>
class Runs {
 public:
  Runs(const Queue& queue, const ArrayView& view, int64_t longest)
      : queue_(queue),
        view_(view),
        is_plain_(is_plain(view, kTypeOf<T>)),
        buffer_(queue, is_plain_ ? 0 : longest) {}

  /// Where to write the run from `first` on, before commit().
  T* place(int64_t first) const {
    return is_plain_ ? static_cast<T*>(view_.data) + first : buffer_.data();
  }

  T* read(int64_t first, int64_t count) {
    if (!is_plain_ && (first != held_.first || count != held_.count)) {
      copy_run(queue_, {view_, first}, {Layout(buffer_.data(), kTypeOf<T>, {count})}, count);
      held_ = {first, count};
    }
    return place(first);
  }

  /// Where to sum a gradient's run: it holds the array's own elements, or else zeros.
  T* start(int64_t first, int64_t count, bool accumulates) {
    if (accumulates) return read(first, count);
    queue_.fill_with_zeros(place(first), count * sizeof(T));
    return place(first);
  }

  void commit(int64_t first, int64_t count) const {
    if (is_plain_) return;
    copy_run(queue_, {Layout(buffer_.data(), kTypeOf<T>, {count})}, {view_, first}, count);
  }

 private:
  const Queue& queue_;
  const ArrayView view_;
  const bool is_plain_;
  const Scratch<T> buffer_;
  Slice held_{0, 0};
};

template <class T>
class BilinearChunks {
 public:
  BilinearChunks(const Queue& queue, const BilinearLayer& layer)
      : batch(layer.batch),
        k(checked(layer).weight.shape[0]),
        m(layer.weight.shape[1]),
        n(layer.weight.shape[2]),
        chunk_rows(choose_chunk_rows()),
        tile_outputs(
            even_piece(k, std::min(kProducts / (chunk_rows * m + 1), kWeights / (m * n + 1)))),
        cublas(queue),
        queue_(queue),
        x1_(queue, layer.x1, chunk_rows * m),
        x2_(queue, layer.x2, chunk_rows * n),
        weight_(queue, layer.weight, tile_outputs * m * n),
        products_(queue, chunk_rows * tile_outputs * m) {
    if (layer.bias) bias_.emplace(queue, *layer.bias, tile_outputs);
  }

  const int64_t batch, k, m, n, chunk_rows, tile_outputs;
  const Cublas cublas;

  template <class Visit>
  void for_each_chunk(Visit visit) const {
    const Slice all{0, batch};
    for (int64_t i = 0; i < all.pieces(chunk_rows); ++i) visit(all.piece(i, chunk_rows));
  }

  /// Calls visit(outputs, tile). `per_output` has K numbers for each of the rows.
  template <class Visit>
  void for_each_tile(Slice rows, T* per_output, Visit visit) {
    const Slice all{0, k};
    const T* x1 = x1_.read(rows.first * m, rows.count * m);
    for (int64_t i = 0; i < all.pieces(tile_outputs); ++i) {
      const Slice outputs = all.piece(i, tile_outputs);
      visit(outputs, BilinearTile<T>{rows.count, outputs.count, m, products_.data(), x1,
                                     per_output + outputs.first, k});
    }
  }

  Factor<T> x2(Slice rows) { return {x2_.read(rows.first * n, rows.count * n), n}; }
  Factor<T> weight(Slice outputs) {
    return {weight_.read(outputs.first * m * n, outputs.count * m * n), n};
  }

  /// The tile's products = x2 weight^T.
  void multiply_x2(Slice rows, Slice outputs) {
    cublas.multiply(rows.count, outputs.count * m, n, x2(rows), {weight(outputs).data, n, true},
                    products_.data(), false);
  }

  /// The layer's result for these rows, before any activation.
  void forward(Slice rows, T* values) {
    for_each_tile(rows, values, [&](Slice outputs, const BilinearTile<T>& tile) {
      multiply_x2(rows, outputs);
      tile.contract(queue_, bias_ ? bias_->read(outputs.first, outputs.count) : nullptr);
    });
  }

 private:
  /// In elements: for all that a chunk has for each row, a tile's products, and its weights.
  static constexpr int64_t kChunk = (16 << 20) / sizeof(T), kProducts = (20 << 20) / sizeof(T),
                           kWeights = (6 << 20) / sizeof(T);
  /// With fewer rows, a product is bound by reading the weight.
  static constexpr int64_t kEnoughRows = 2048;

  static const BilinearLayer& checked(const BilinearLayer& layer) {
    require(layer.weight.rank() == 3, "the weight must have three axes");
    const int64_t k = layer.weight.shape[0], m = layer.weight.shape[1], n = layer.weight.shape[2];
    require(m <= INT32_MAX && n <= INT32_MAX, "too many features");
    require(layer.x1.size() == layer.batch * m && layer.x2.size() == layer.batch * n &&
                (!layer.bias || layer.bias->size() == k),
            "the arrays do not fit the weight");
    return layer;
  }

  int64_t choose_chunk_rows() const {
    const int64_t affordable = kChunk / (2 * (m + n) + 4 * k + 1);
    return even_piece(batch, std::min(affordable, std::max(kEnoughRows, kProducts / (k * m + 1))));
  }

  const Queue& queue_;
  Runs<T> x1_, x2_, weight_;
  std::optional<Runs<T>> bias_;
  const Scratch<T> products_;
};

}  // namespace nonlin::cuda
