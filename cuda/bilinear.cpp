// With g the gradient before the activation, and p[b, k, m] = g[b, k] x1[b, m], the backward is:
//
//   dx1 = the sum over k of g (x2 weight^T),   dx2 = p weight,   dweight = p^T x2.
#include "cuda/bilinear_chunks.h"
#include "ops/rows/list.h"

namespace nonlin::cuda {
namespace {

template <class T>
void forward(const Queue& queue, const BilinearCall& call) {
  BilinearChunks<T> layer(queue, call.layer);
  require(call.out.size() == layer.batch * layer.k, "the result does not fit the weight");
  require(!call.activation || call.activation->pass == Pass::forward, "expected a forward pass");
  const Runs<T> out(queue, call.out, layer.chunk_rows * layer.k);
  layer.for_each_chunk([&](Slice rows) {
    const int64_t first = rows.first * layer.k, count = rows.count * layer.k;
    layer.forward(rows, out.place(first));
    if (call.activation) {
      const Layout values(out.place(first), kTypeOf<T>, {count});
      const ArrayView view = values;
      elementwise_with_ends(queue, {link_of(*call.activation, {&view, 1}, view)});
    }
    out.commit(first, count);
  });
}

template <class T>
class Backward {
 public:
  Backward(const Queue& queue, const BilinearBackwardCall& call)
      : queue_(queue),
        call_(call),
        layer_(queue, call.layer),
        k_(layer_.k),
        m_(layer_.m),
        n_(layer_.n),
        slab_outputs_(choose_slab_outputs()),
        dy_(queue, call.dy, layer_.chunk_rows * k_),
        g_(queue, call.activation ? layer_.chunk_rows * k_ : 0),
        bias_sums_(queue, call.dbias ? 2 * k_ : 0) {
    const int64_t batch = layer_.batch, rows = layer_.chunk_rows;
    require(call.dy.size() == batch * k_, "dy does not fit the weight");
    if (call.activation && is_from_y(call.activation->pass)) {
      require(call.y && call.y->size() == call.dy.size(), "this pass needs y, in the shape of dy");
      y_.emplace(queue, *call.y, rows * k_);
    }
    require(!call.activation || !is_second(call.activation->pass), "expected a first derivative");
    open(dx1_, call.dx1, batch * m_, rows * m_);
    open(dx2_, call.dx2, batch * n_, rows * n_);
    open(dweight_, call.dweight, k_ * m_ * n_, slab_outputs_ * m_ * n_);
    require(!call.dbias || call.dbias->view.size() == k_, "dbias does not fit the weight");
    // It is written last, so a misaligned one has to be refused now.
    if (call.dbias) merged_axes(call.dbias->view);
  }

  void run() {
    queue_.fill_with_zeros(bias_sums_.data(), call_.dbias ? k_ * sizeof(double) : 0);
    const Slice all{0, k_};
    for (int64_t i = 0; i < std::max<int64_t>(all.pieces(slab_outputs_), 1); ++i) {
      const Slice slab = all.piece(i, slab_outputs_);
      const int64_t first = slab.first * m_ * n_, count = slab.count * m_ * n_;
      T* dweight = dweight_ ? dweight_->start(first, count, call_.dweight->accumulates) : nullptr;
      layer_.for_each_chunk([&](Slice rows) { run_chunk(rows, slab, dweight); });
      if (dweight_) dweight_->commit(first, count);
    }
    if (call_.dbias) {
      copy_run(queue_, {bias_sums(0)}, {call_.dbias->view}, k_, call_.dbias->accumulates);
    }
  }

 private:
  void open(std::optional<Runs<T>>& runs, const std::optional<Gradient>& gradient, int64_t size,
            int64_t longest) {
    if (!gradient) return;
    require(gradient->view.size() == size, "a gradient does not fit its array");
    runs.emplace(queue_, gradient->view, longest);
  }

  /// A 16-bit dweight is summed in float32 and rounded once. A large one is done in two slabs, with
  /// the batch taken twice, so that the sums need no more memory than the weight has.
  int64_t choose_slab_outputs() const {
    const bool is_halved = call_.dweight && is_half(call_.dweight->view.dtype);
    const int64_t outputs = round_up(is_halved ? ceil_div(k_, 2) : k_, layer_.tile_outputs);
    return std::max<int64_t>(std::min(outputs, k_), 1);
  }

  /// The first K are the total so far, and the next K are a chunk's.
  Layout bias_sums(int which) const {
    return Layout(bias_sums_.data() + which * k_, DType::float64, {k_});
  }

  T* gradient_before_activation(Slice rows) {
    const int64_t first = rows.first * k_, count = rows.count * k_;
    T* dy = dy_.read(first, count);
    if (!call_.activation) return dy;

    Kernel kernel = *call_.activation;
    if (y_) {
      kernel.op = with_output_ends(kernel.op, call_.y->dtype);
    } else if (kernel.pass != Pass::forward) {
      layer_.forward(rows, g_.data());
    }
    const Layout saved(y_ ? y_->read(first, count) : g_.data(), kTypeOf<T>, {count}),
        incoming(dy, kTypeOf<T>, {count}), g(g_.data(), kTypeOf<T>, {count});
    const ArrayView inputs[] = {saved, incoming};
    elementwise_with_ends(queue_,
                          {link_of(kernel, std::span(inputs).last(operand_count(kernel.pass)), g)});
    return g_.data();
  }

  void add_to_dbias(const T* g, Slice rows) const {
    const int64_t shape[] = {k_, rows.count}, strides[] = {sizeof(T), k_ * int64_t(sizeof(T))};
    const ArrayView columns{const_cast<T*>(g), kTypeOf<T>, shape, strides};
    cuda::rows(queue_, {.op = row_op_index("sum"),
                        .params = {{1}, 0, 0},
                        .row_rank = 1,
                        .x = columns,
                        .values = bias_sums(1)});
    copy_run(queue_, {bias_sums(1)}, {bias_sums(0)}, k_, true);
  }

  /// All but dweight is done with the first slab.
  void run_chunk(Slice rows, Slice slab, T* dweight) {
    const bool does_x1 = dx1_ && slab.first == 0, does_x2 = dx2_ && slab.first == 0;
    T* g = gradient_before_activation(rows);
    if (call_.dbias && slab.first == 0) add_to_dbias(g, rows);
    T *dx1 = nullptr, *dx2 = nullptr;
    if (does_x1) dx1 = dx1_->start(rows.first * m_, rows.count * m_, call_.dx1->accumulates);
    if (does_x2) dx2 = dx2_->start(rows.first * n_, rows.count * n_, call_.dx2->accumulates);

    layer_.for_each_tile(rows, g, [&](Slice outputs, const BilinearTile<T>& tile) {
      const int64_t columns = outputs.count * m_, in_slab = outputs.first - slab.first;
      const bool does_weight = dweight && in_slab >= 0 && in_slab < slab.count;
      if (does_x1) {
        layer_.multiply_x2(rows, outputs);
        tile.add_to_dx1(queue_, dx1);
      }
      if (does_x2 || does_weight) tile.expand(queue_);
      if (does_x2) {
        layer_.cublas.multiply(rows.count, n_, columns, {tile.products, columns},
                               layer_.weight(outputs), dx2, true);
      }
      if (does_weight) {
        layer_.cublas.multiply(columns, n_, rows.count, {tile.products, columns, true},
                               layer_.x2(rows), dweight + in_slab * m_ * n_, true);
      }
    });
    if (does_x1) dx1_->commit(rows.first * m_, rows.count * m_);
    if (does_x2) dx2_->commit(rows.first * n_, rows.count * n_);
  }

  const Queue& queue_;
  const BilinearBackwardCall& call_;
  BilinearChunks<T> layer_;
  const int64_t k_, m_, n_, slab_outputs_;
  Runs<T> dy_;
  const Scratch<T> g_;
  const Scratch<double> bias_sums_;
  std::optional<Runs<T>> y_, dx1_, dx2_, dweight_;
};

}  // namespace

void bilinear(const Queue& queue, const BilinearCall& call) {
  call.out.dtype == DType::float64 ? forward<double>(queue, call) : forward<float>(queue, call);
}

void bilinear_backward(const Queue& queue, const BilinearBackwardCall& call) {
  if (call.compute == DType::float64) {
    Backward<double>(queue, call).run();
  } else {
    Backward<float>(queue, call).run();
  }
}

}  // namespace nonlin::cuda
