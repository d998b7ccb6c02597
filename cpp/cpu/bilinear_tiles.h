// The bilinear layer's weight is a matrix of K M rows and N columns. A tile is some rows of the
// batch and some of the K outputs, and takes one matrix product for each thing that it needs.
//
// The tiles follow from the shapes alone, so no sum depends on the threads.
#pragma once

#include <algorithm>
#include <limits>

#include "core/layers.h"
#include "cpu/access/elements.h"
#include "cpu/backend.h"
#include "cpu/products.h"
#include "cpu/runtime/interrupt.h"
#include "cpu/runtime/isa.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/threads.h"

namespace nonlin::cpu {

template <class T>
class BilinearTiles {
 public:
  explicit BilinearTiles(const BilinearLayer& layer)
      : batch(layer.batch),
        k(checked(layer).weight.shape[0]),
        m(layer.weight.shape[1]),
        n(layer.weight.shape[2]),
        kernels(selected_kernels().bilinear.of<T>()),
        x1_(layer.x1),
        x2_(layer.x2),
        weight_(layer.weight),
        weight_pitch_(pitch_of(layer.weight)),
        tile_(choose_tile()),
        parts_(choose_parts()),
        buffers_(parts_, products_at() + products_length()) {
    if (layer.bias) bias_.emplace(*layer.bias);
  }

  const int64_t batch, k, m, n;
  const BilinearKernels<T>& kernels;

  int64_t tile_rows() const { return tile_.rows; }
  int64_t tile_outputs() const { return tile_.outputs; }
  /// How many threads have buffers.
  int parts() const { return parts_; }

  /// Each of these is valid until the same part asks for it again.
  const T* x1(int part, Slice rows) const {
    return x1_.read(rows.first * m, rows.count * m, buffers_[part]);
  }
  const T* x2(int part, Slice rows) const {
    return x2_.read(rows.first * n, rows.count * n, buffers_[part] + x2_at());
  }
  Factor<T> weight(int part, Slice outputs) const {
    const int64_t first = outputs.first * m * n;
    if (weight_pitch_) return {weight_.find<T>(first, n), false, weight_pitch_};
    return {weight_.read(first, outputs.count * m * n, buffers_[part] + weight_at()), false, n};
  }
  T* products(int part) const { return buffers_[part] + products_at(); }

  /// products = x2 weight^T.
  void multiply_x2(const BilinearTile<T>& tile, const T* x2, Factor<T> weight) const {
    weight.transposed = true;
    multiply<T>(tile.rows, tile.outputs * m, n, {x2}, weight, tile.products, false);
  }

  /// Calls finish(rows, outputs, values) with each tile of the layer's result before any
  /// activation, packed.
  template <class Finish>
  void forward(Slice all_rows, Finish finish) const {
    const Slice all_outputs{0, k};
    const int64_t across = all_outputs.pieces(tile_outputs());
    parallel_for(
        all_rows.pieces(tile_rows()) * across, parts_, [&](int part, int64_t begin, int64_t end) {
          for (int64_t index = begin; index < end && !should_stop(); ++index) {
            const Slice rows = all_rows.piece(index / across, tile_rows());
            const Slice outputs = all_outputs.piece(index % across, tile_outputs());
            T* values = buffers_[part] + values_at();
            const T* bias =
                bias_ ? bias_->read(outputs.first, outputs.count, buffers_[part] + bias_at())
                      : nullptr;
            if (uses_panels()) {
              by_panels(part, rows, outputs, index == begin || outputs.first == 0, bias, values);
            } else {
              by_blas(part, rows, outputs, bias, values);
            }
            finish(rows, outputs, values);
          }
        });
  }

 private:
  static constexpr int64_t kMaxRows = 256, kMaxColumns = 512;
  /// Of one operand's tile, unless a single row or output is larger.
  static constexpr int64_t kMaxElements = 1 << 20;
  static constexpr int64_t kMinWork = 1 << 19, kMinTiles = 4;
  static constexpr int64_t kScratchBytes = 16 << 20;

  struct TileShape {
    int64_t rows, outputs;
  };

  static const BilinearLayer& checked(const BilinearLayer& layer) {
    require(has_blas(), "no BLAS has been loaded");
    const auto shape = layer.weight.shape;
    require(shape.size() == 3 && layer.x1.size() == layer.batch * shape[1] &&
                layer.x2.size() == layer.batch * shape[2] &&
                (!layer.bias || layer.bias->size() == shape[0]),
            "the arrays do not fit the weight");
    require(std::max(shape[1], shape[2]) <= std::numeric_limits<int>::max(), "too many features");
    return layer;
  }

  /// From one row of the weight to the next, if those can be used where they lie. Otherwise 0.
  int64_t pitch_of(const ArrayView& weight) const {
    const int64_t pitch = weight.strides[m > 1] / int64_t(sizeof(T));
    const bool is_even = k == 1 || m == 1 || weight.strides[0] == m * weight.strides[1];
    const bool fits = 1 < n && n <= pitch && pitch <= std::numeric_limits<int>::max();
    return is_even && fits && k * m > 0 && weight_.find<T>(0, n) ? pitch : 0;
  }

  /// Fewer rows would leave the registers idle.
  bool uses_panels() const {
    return kernels.multiply_panel && 2 * batch >= kernels.panel_rows && std::min(m, n) > 0 &&
           std::max(m, n) <= kernels.longest_panel;
  }

  void by_blas(int part, Slice rows, Slice outputs, const T* bias, T* values) const {
    const BilinearTile<T> tile{rows.count, outputs.count, m, products(part), x1(part, rows),
                               values,     outputs.count};
    multiply_x2(tile, x2(part, rows), weight(part, outputs));
    kernels.contract(tile);
    for (int64_t row = 0; bias && row < rows.count; ++row, values += outputs.count) {
      for (int64_t i = 0; i < outputs.count; ++i) values[i] += bias[i];
    }
  }

  static const TransposeKernels<T>& transposer() { return selected_kernels().transpose.of<T>(); }

  void to_panels(const T* x, int64_t rows, int64_t length, T* panels) const {
    const int64_t step = kernels.panel_rows;
    const auto to_columns = transposer().to_columns;
    for (; rows > 0; rows -= step, x += step * length, panels += step * length) {
      if (rows < step) std::fill_n(panels, step * length, 0);
      to_columns(x, std::min(rows, step), length, panels, step);
    }
  }

  /// The panels lie in the room for the products, from one tile to the next.
  void by_panels(int part, Slice rows, Slice outputs, bool has_new_rows, const T* bias,
                 T* values) const {
    T* x1_panels = products(part);
    T* x2_panels = x1_panels + round_up(rows.count, kStep) * m;
    T* columns = x2_panels + round_up(rows.count, kStep) * n;
    if (has_new_rows) {
      to_panels(x1(part, rows), rows.count, m, x1_panels);
      to_panels(x2(part, rows), rows.count, n, x2_panels);
    }
    const Factor<T> matrix = weight(part, outputs);
    const auto to_rows = transposer().to_rows;
    for (int64_t row = 0; row < rows.count; row += kernels.panel_rows) {
      const int64_t count = std::min(rows.count - row, kernels.panel_rows);
      kernels.multiply_panel({count, outputs.count, m, n, x1_panels + row * m, x2_panels + row * n,
                              matrix.data, matrix.pitch, bias, columns});
      to_rows(values + row * outputs.count, count, outputs.count, columns, kernels.panel_rows);
    }
  }

  double work(int64_t rows, int64_t outputs) const {
    return double(rows) * outputs * (m + 1) * (n + 1);
  }

  TileShape choose_tile() const {
    const int64_t wide = std::max<int64_t>({m, n, 1}), tall = std::max<int64_t>(m, 1);
    TileShape tile{even_piece(batch, std::min(kMaxRows, kMaxElements / wide)),
                   even_piece(k, std::min(kMaxColumns / tall,
                                          kMaxElements / (tall * std::max<int64_t>(n, 1))))};
    while (ceil_div(batch, tile.rows) * ceil_div(k, tile.outputs) < kMinTiles &&
           work(tile.rows, tile.outputs) >= 2 * kMinWork && tile.rows * tile.outputs > 1) {
      const bool by_outputs = tile.outputs > 1 && (tile.outputs * m >= tile.rows || tile.rows == 1);
      int64_t& longer = by_outputs ? tile.outputs : tile.rows;
      longer = ceil_div(longer, 2);
    }
    if (uses_panels()) tile.rows = std::min(batch, round_up(tile.rows, kCacheLine / sizeof(T)));
    return tile;
  }

  int choose_parts() const {
    const int64_t tiles = ceil_div(batch, tile_rows()) * ceil_div(k, tile_outputs());
    const int64_t least = int64_t(kMinWork / work(tile_rows(), tile_outputs())) + 1;
    // A backward has another buffer of the weight tile's size.
    const int64_t elements = products_at() + products_length() + tile_outputs() * m * n;
    const int64_t affordable =
        std::clamp<int64_t>(kScratchBytes / sizeof(T) / elements, 1, kMaxBlasCallers);
    return int(std::min<int64_t>(part_count(tiles, least), affordable));
  }

  // Where each thing starts in a part's buffer. An array that is plain as a whole needs no room.
  static int64_t room(const Elements& array, int64_t size, int64_t tile_size) {
    return size == 0 || array.find<T>(0, size) ? 0 : round_up(tile_size, kStep);
  }
  int64_t x2_at() const { return room(x1_, batch * m, tile_rows() * m); }
  int64_t weight_at() const { return x2_at() + room(x2_, batch * n, tile_rows() * n); }
  int64_t bias_at() const {
    return weight_at() + (weight_pitch_ ? 0 : room(weight_, k * m * n, tile_outputs() * m * n));
  }
  int64_t values_at() const { return bias_at() + round_up(tile_outputs(), kStep); }
  int64_t products_at() const {
    return values_at() + round_up(tile_rows() * tile_outputs(), kStep);
  }
  int64_t products_length() const {
    return std::max(
        tile_rows() * tile_outputs() * m,
        uses_panels() ? round_up(tile_rows(), kStep) * (m + n) + kStep * tile_outputs() : 0);
  }

  const Elements x1_, x2_, weight_;
  std::optional<Elements> bias_;
  const int64_t weight_pitch_;
  const TileShape tile_;
  const int parts_;
  const Scratch<T> buffers_;
};

/// A packed vector, for the elementwise kernels.
template <class T>
struct Packed {
  const T* data;
  int64_t count;
  int64_t stride = sizeof(T);

  ArrayView view() const { return {const_cast<T*>(data), kTypeOf<T>, {&count, 1}, {&stride, 1}}; }
};

}  // namespace nonlin::cpu
