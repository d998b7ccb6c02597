// With g the gradient before the activation, and p[b, k, m] = g[b, k] x1[b, m]:
//
//   dx1 = the sum over k of g (x2 weight^T),   dx2 = p weight,   dweight = p^T x2.
//
// The batch is taken in chunks, which bounds the scratch. A chunk's tiles are shared among a fixed
// grid of tasks. Each keeps partial sums of its own, and these are added in a fixed order.
#include "cpu/bilinear_layout.h"
#include "cpu/bilinear_tiles.h"
#include "cpu/elementwise.h"
#include "cpu/runtime/float_mode.h"

namespace nonlin::cpu {
namespace {

constexpr int64_t kMaxTasks = 16;
constexpr int64_t kChunkBytes = 16 << 20, kPartialWeightBytes = 16 << 20;

/// Where a gradient goes.
class Sink {
 public:
  Sink(const std::optional<Gradient>& gradient, int64_t size) {
    if (!gradient) return;
    require(gradient->view.size() == size, "a gradient does not fit its array");
    elements_.emplace(gradient->view);
    accumulates_ = gradient->accumulates;
  }

  explicit operator bool() const { return elements_.has_value(); }
  const Elements* operator->() const { return &*elements_; }
  bool accumulates() const { return accumulates_; }

  template <class T>
  void commit(int64_t first, int64_t count, const T* values, bool again = false) const {
    accumulates_ || again ? elements_->add(first, count, values)
                          : elements_->write(first, count, values);
  }

  /// Commits the sum of the first `count` buffers, which it adds into the first.
  template <class T>
  void commit_sum(int64_t first, int64_t size, const Scratch<T>& partials, int64_t count) const {
    parallel_for(size, part_count(size * count, 1 << 16), [&](int, int64_t begin, int64_t end) {
      T* total = partials[0];
      for (int64_t i = 1; i < count; ++i) {
        const T* partial = partials[i];
#pragma omp simd
        for (int64_t at = begin; at < end; ++at) total[at] += partial[at];
      }
      commit(first + begin, end - begin, total + begin);
    });
  }

 private:
  std::optional<Elements> elements_;
  bool accumulates_ = false;
};

template <class T>
class Backward {
 public:
  explicit Backward(const BilinearBackwardCall& call)
      : call_(call),
        tiles_(call.layer),
        k_(tiles_.k),
        m_(tiles_.m),
        n_(tiles_.n),
        dy_(call.dy),
        dx1_(call.dx1, tiles_.batch * m_),
        dx2_(call.dx2, tiles_.batch * n_),
        dweight_(call.dweight, k_ * m_ * n_),
        dbias_(call.dbias, k_),
        output_groups_(std::clamp<int64_t>(
            std::min(ceil_div(k_, tiles_.tile_outputs()),
                     elements_in(kChunkBytes) / (tiles_.tile_rows() * (m_ + n_) + 1)),
            1, kMaxTasks)),
        chunk_rows_(choose_chunk_rows()),
        row_groups_(std::max<int64_t>(
            1, std::min({ceil_div(chunk_rows_, tiles_.tile_rows()), kMaxTasks / output_groups_,
                         elements_in(kPartialWeightBytes) / (k_ * m_ * n_ + 1)}))),
        sums_weight_apart_(dweight_ && (row_groups_ > 1 || (is_half(dweight_->dtype()) &&
                                                            chunk_rows_ < tiles_.batch))),
        g_(2, chunk_rows_ * k_),
        dx1_partials_(dx1_ ? output_groups_ : 0, chunk_rows_ * m_),
        dx2_partials_(dx2_ ? output_groups_ : 0, chunk_rows_ * n_),
        dweight_partials_(sums_weight_apart_ ? row_groups_ : 0, k_ * m_ * n_),
        dweight_tiles_(needs_weight_tiles() ? tiles_.parts() : 0, tiles_.tile_outputs() * m_ * n_),
        dbias_sums_(dbias_ ? 1 : 0, k_) {
    require(call.dy.size() == tiles_.batch * k_ && (!call.y || call.y->size() == call.dy.size()),
            "dy and y do not fit the weight");
  }

  void run() const {
    check_room_for_blas(tiles_.parts());
    if (dbias_) std::fill_n(dbias_sums_[0], k_, 0);
    const Slice batch{0, tiles_.batch};
    // An empty batch is one empty chunk, which gives the weight a gradient of zeros.
    for (int64_t index = 0; index < std::max<int64_t>(batch.pieces(chunk_rows_), 1); ++index) {
      const Slice chunk = batch.piece(index, chunk_rows_);
      const T* g = gradient_before_activation(chunk);
      if (dbias_) add_to_dbias(g, chunk);
      if (!dx1_ && !dx2_ && !dweight_) continue;
      const int64_t tasks = output_groups_ * row_groups_;
      parallel_for(tasks, int(std::min<int64_t>(tiles_.parts(), tasks)),
                   [&](int part, int64_t begin, int64_t end) {
                     for (int64_t task = begin; task < end; ++task) {
                       run_task(part, chunk, g, task / row_groups_, task % row_groups_);
                     }
                   });
      if (dx1_) dx1_.commit_sum(chunk.first * m_, chunk.count * m_, dx1_partials_, output_groups_);
      if (dx2_) dx2_.commit_sum(chunk.first * n_, chunk.count * n_, dx2_partials_, output_groups_);
    }
    if (sums_weight_apart_) dweight_.commit_sum(0, k_ * m_ * n_, dweight_partials_, row_groups_);
    if (dbias_) {
      std::copy_n(dbias_sums_[0], k_, g_[0]);
      dbias_.commit(0, k_, g_[0]);
    }
  }

 private:
  static int64_t elements_in(int64_t bytes) { return bytes / sizeof(T); }

  int64_t choose_chunk_rows() const {
    const int64_t affordable = elements_in(kChunkBytes) / (output_groups_ * (m_ + n_) + 2 * k_ + 1);
    const int64_t whole_tiles = affordable / tiles_.tile_rows() * tiles_.tile_rows();
    return std::max<int64_t>(std::min(whole_tiles ? whole_tiles : affordable, tiles_.batch), 1);
  }

  bool needs_weight_tiles() const {
    const int64_t size = k_ * m_ * n_;
    return dweight_ && !sums_weight_apart_ && size > 0 && !dweight_->find<T>(0, size);
  }

  const T* gradient_before_activation(Slice chunk) const {
    const int64_t first = chunk.first * k_, count = chunk.count * k_;
    if (count == 0) return g_[0];
    const T* dy = dy_.read(first, count, g_[0]);
    if (!call_.activation) return dy;

    Kernel kernel = *call_.activation;
    const T* saved = g_[1];
    if (is_from_y(kernel.pass)) {
      require(call_.y.has_value(), "this pass needs y");
      saved = Elements(*call_.y).read(first, count, g_[1]);
      kernel.op = with_output_ends(kernel.op, call_.y->dtype);
    } else if (kernel.pass != Pass::forward) {
      tiles_.forward(chunk, [&](Slice rows, Slice outputs, const T* values) {
        for (int64_t row = 0; row < rows.count; ++row) {
          std::copy_n(values + row * outputs.count, outputs.count,
                      g_[1] + (rows.first - chunk.first + row) * k_ + outputs.first);
        }
      });
    }
    const Packed<T> operands[] = {{saved, count}, {dy, count}, {g_[0], count}};
    const ArrayView inputs[] = {operands[0].view(), operands[1].view()};
    require(operand_count(kernel.pass) <= 2, "expected a first derivative");
    run_elementwise(kernel, std::span(inputs).last(operand_count(kernel.pass)), operands[2].view());
    return g_[0];
  }

  void add_to_dbias(const T* g, Slice chunk) const {
    double* sums = dbias_sums_[0];
    for (int64_t row = 0; row < chunk.count; ++row, g += k_) {
#pragma omp simd
      for (int64_t i = 0; i < k_; ++i) sums[i] += g[i];
    }
  }

  /// A group's share of a slice, in whole tiles.
  static Slice share(Slice all, int64_t tile, int64_t group, int64_t groups) {
    const auto start = [&](int64_t i) {
      return std::min(all.pieces(tile) * i / groups * tile, all.count);
    };
    return {all.first + start(group), start(group + 1) - start(group)};
  }

  void run_task(int part, Slice chunk, const T* g, int64_t output_group, int64_t row_group) const {
    const Slice all_outputs = share({0, k_}, tiles_.tile_outputs(), output_group, output_groups_);
    const Slice all_rows = share(chunk, tiles_.tile_rows(), row_group, row_groups_);
    const auto dx1 = [&](Slice rows) {
      return dx1_partials_[output_group] + (rows.first - chunk.first) * m_;
    };
    const auto dx2 = [&](Slice rows) {
      return dx2_partials_[output_group] + (rows.first - chunk.first) * n_;
    };
    if (dx1_) std::fill_n(dx1(all_rows), all_rows.count * m_, 0);
    if (dx2_) std::fill_n(dx2(all_rows), all_rows.count * n_, 0);

    for (int64_t i = 0; i < all_outputs.pieces(tiles_.tile_outputs()) && !should_stop(); ++i) {
      const Slice outputs = all_outputs.piece(i, tiles_.tile_outputs());
      const int64_t columns = outputs.count * m_, first = outputs.first * m_ * n_;
      const Factor<T> weight = dx1_ || dx2_ ? tiles_.weight(part, outputs) : Factor<T>{};
      auto [dweight, holds_terms] = weight_gradient_at(part, chunk, row_group, first, columns * n_);

      for (int64_t j = 0; j < all_rows.pieces(tiles_.tile_rows()); ++j) {
        const Slice rows = all_rows.piece(j, tiles_.tile_rows());
        const T* x2 = dx1_ || dweight_ ? tiles_.x2(part, rows) : nullptr;
        const T* x1 = dx2_ || dweight_ ? tiles_.x1(part, rows) : nullptr;
        T* per_output = const_cast<T*>(g) + (rows.first - chunk.first) * k_ + outputs.first;
        const BilinearTile<T> tile{rows.count, outputs.count, m_, tiles_.products(part),
                                   x1,         per_output,    k_};
        if (dx1_) {
          tiles_.multiply_x2(tile, x2, weight);
          tiles_.kernels.add_to_dx1(tile, dx1(rows));
        }
        if (dx2_ || dweight_) tiles_.kernels.expand(tile);
        if (dx2_) multiply<T>(rows.count, n_, columns, {tile.products}, weight, dx2(rows), true);
        if (dweight_)
          multiply<T>(columns, n_, rows.count, {tile.products, true}, {x2}, dweight, holds_terms);
        holds_terms = true;
      }
      if (dweight_ && !holds_terms) std::fill_n(dweight, columns * n_, 0);
      if (needs_weight_tiles()) dweight_.commit(first, columns * n_, dweight, chunk.first > 0);
    }
  }

  /// Where a task sums a tile of dweight, and whether that already holds terms to keep.
  std::pair<T*, bool> weight_gradient_at(int part, Slice chunk, int64_t row_group, int64_t first,
                                         int64_t size) const {
    if (!dweight_ || size == 0) return {nullptr, true};
    if (sums_weight_apart_) return {dweight_partials_[row_group] + first, chunk.first > 0};
    if (needs_weight_tiles()) return {dweight_tiles_[part], false};
    return {dweight_->find<T>(first, size), chunk.first > 0 || dweight_.accumulates()};
  }

  const BilinearBackwardCall& call_;
  const BilinearTiles<T> tiles_;
  const int64_t k_, m_, n_;
  const Elements dy_;
  const Sink dx1_, dx2_, dweight_, dbias_;
  const int64_t output_groups_, chunk_rows_, row_groups_;
  /// Several tasks add to each weight, or a 16-bit one would be rounded after every chunk.
  const bool sums_weight_apart_;
  /// A chunk's g, and what the activation's derivative starts from.
  const Scratch<T> g_;
  const Scratch<T> dx1_partials_, dx2_partials_, dweight_partials_, dweight_tiles_;
  const Scratch<double> dbias_sums_;
};

}  // namespace

void CpuBackend::bilinear_backward(const BilinearBackwardCall& given) const {
  const DefaultFloatMode mode;
  const BilinearLayout layout(given.layer);
  BilinearBackwardCall call = given;
  call.layer = layout.layer;
  std::optional<Transposed<3>> dweight;
  if (layout.swaps_sides) {
    std::swap(call.dx1, call.dx2);
    if (call.dweight) {
      require(call.dweight->view.rank() == 3, "a gradient does not fit its array");
      call.dweight->view = dweight.emplace(given.dweight->view);
    }
  }
  call.compute == DType::float64 ? Backward<double>(call).run() : Backward<float>(call).run();
}

}  // namespace nonlin::cpu
