// All the maths here is cuDNN's. Our own kernels only pack arrays and convert their types.
#include <cmath>
#include <numeric>
#include <string_view>

#include "cuda/backend.h"
#include "cuda/libraries/cudnn.h"
#include "cuda/operations.h"
#include "cuda/staged.h"
#include "ops/list.h"
#include "ops/rows/list.h"

namespace nonlin::cuda {
namespace {

/// cuDNN does not say how many it takes. This many fit along any axis of a kernel's grid.
constexpr int64_t kMostLrnImages = 65535;

[[noreturn]] void refuse(const std::string& reason) {
  throw BackendError("cuDNN " + reason + "; use the \"cuda\" backend");
}

/// A call's arrays as cuDNN takes them: of one type, and packed with their axes in this order.
class Packed {
 public:
  Packed(const Queue& queue, const std::vector<int>& order, const ArrayView& saved,
         const OptionalView& dy, const ArrayView& out, DType as)
      : dtype(as),
        saved_layout_(saved, out.shape, order),
        dy_layout_(dy.value_or(saved), out.shape, order),
        out_layout_(out, out.shape, order),
        saved_(queue, saved_layout_, dtype) {
    if (dy) dy_.emplace(queue, dy_layout_, dtype);
    // Most of cuDNN's calls do not promise to work in place.
    const bool is_apart = out.data != this->saved() && out.data != this->dy();
    out_.emplace(queue, out_layout_, dtype, is_apart && is_plain(out_layout_, dtype));
  }

  const DType dtype;
  const void* saved(int64_t first = 0) const { return at(saved_, first); }
  const void* dy(int64_t first = 0) const { return dy_ ? at(*dy_, first) : nullptr; }
  void* out(int64_t first = 0) const { return at(*out_, first); }
  void commit() const { out_->commit(); }

 private:
  char* at(const Staged& array, int64_t index) const {
    return array.data<char>() + index * item_size(dtype);
  }

  const Layout saved_layout_, dy_layout_, out_layout_;
  const Input saved_;
  std::optional<Input> dy_;
  std::optional<Output> out_;
};

/// Whether there is anything to do.
bool has_elements(const ArrayView& out) {
  if (out.size() > INT32_MAX) {
    refuse("takes fewer than 2^31 elements, and this array has " + std::to_string(out.size()));
  }
  return out.size() > 0;
}

std::vector<int> given_order(const ArrayView& view) {
  std::vector<int> order(view.rank());
  std::iota(order.begin(), order.end(), 0);
  return order;
}

/// The shape, for axes in this order of which those from `begin` to `end` make the channels. There
/// is none if another axis lies among those.
std::optional<CudnnShape> shape_around(const ArrayView& view, const std::vector<int>& order,
                                       int begin, int end) {
  CudnnShape shape{1, 1, 1};
  for (int axis : order) {
    const int64_t length = view.shape[axis];
    if (axis < begin || axis >= end) {
      (shape.channels > 1 ? shape.inner : shape.outer) *= length;
    } else if (shape.inner > 1) {
      return {};
    } else {
      shape.channels *= length;
    }
  }
  return shape;
}

CudnnActivation activation_of(const ElementwiseOp& op) {
  require(op.index >= 0 && op.index < kOpCount, "there is no such kernel");
  const std::string name = kOpNames[op.index];
  if (name == "sigmoid") return {CUDNN_ACTIVATION_SIGMOID, 0};
  if (name == "tanh") return {CUDNN_ACTIVATION_TANH, 0};
  if (name == "relu") return {CUDNN_ACTIVATION_RELU, 0};
  if (name == "relu6") return {CUDNN_ACTIVATION_CLIPPED_RELU, op.params[0]};
  if (name == "elu") return {CUDNN_ACTIVATION_ELU, op.params[0]};
  if (name == "swish") return {CUDNN_ACTIVATION_SWISH, op.params[0]};
  if (name == "silu") return {CUDNN_ACTIVATION_SWISH, 1};
  refuse("has no " + name + ", but only sigmoid, tanh, relu, relu6, elu and swish");
}

/// cuDNN does not say whether a clipped ReLU's gradient is 0 at the ceiling itself, where every
/// clipped y lies. With the ceiling one step lower, it is 0 there either way.
double lowered(double ceiling, DType dtype) {
  if (!std::isfinite(ceiling)) return INFINITY;
  return dtype == DType::float64 ? std::nextafter(ceiling, 0) : std::nextafterf(float(ceiling), 0);
}

/// A parameter has been rounded to the compute type, which may have taken it just below the limit.
double at_least(const char* name, double value, double limit) {
  if (float(value) < float(limit)) {
    refuse(std::string("needs LRN's ") + name + " to be at least " + std::to_string(limit));
  }
  return std::max(value, limit);
}

CudnnLrn lrn_of(const LrnCall& call) {
  if (call.window_rank != 1) refuse("has LRN only across channels");
  if (std::max(call.before, call.after) >= CUDNN_LRN_MAX_N ||
      call.before + call.after >= CUDNN_LRN_MAX_N) {
    refuse("needs LRN's size to be at most " + std::to_string(CUDNN_LRN_MAX_N));
  }
  const unsigned size = unsigned(call.before + call.after + 1);
  if (call.before != (size - 1) / 2) refuse("needs LRN's pad_before to be (size - 1) // 2");
  if (call.dy && size % 2 == 0) refuse("does not document LRN's backward for an even size");
  // cuDNN divides alpha by the size itself.
  return {size, call.gain * size, at_least("beta", call.beta, CUDNN_LRN_MIN_BETA),
          at_least("k", call.k, CUDNN_LRN_MIN_K)};
}

class CudnnBackend final : public Backend {
 public:
  CudnnBackend(int device, cudaStream_t stream, std::shared_ptr<Allocator> allocator)
      : device_(device), stream_(stream), allocator_(std::move(allocator)) {}

  void elementwise(std::span<const Link> links) const override {
    const ArrayView& out = checked_output(links);
    const auto& [op, pass, rounds] = links.back().kernel;
    const CudnnActivation activation = activation_of(op);
    if (is_second(pass)) refuse("has no second derivatives");
    if (links.size() > 1) refuse("fuses no ops");
    const OptionalView &saved = links[0].operands[0], &dy = links[0].operands[1];
    // cuDNN computes from y in any case, so the checked pass has no use for its x.
    require((pass < Pass::binary || pass == Pass::first_checked) && saved &&
                bool(dy) == (pass != Pass::forward),
            "wrong number of inputs for this pass");
    require(!is_from_y(pass) || (activation.mode != CUDNN_ACTIVATION_ELU &&
                                 activation.mode != CUDNN_ACTIVATION_SWISH),
            "this kernel has no such pass");
    if (dy && activation.mode == CUDNN_ACTIVATION_ELU && activation.parameter <= 0) {
      refuse("does not document ELU's backward for an alpha that is not positive");
    }
    if (!has_elements(out)) return;

    const Queue queue(device_, stream_, allocator_.get());
    const CudnnShape shape{1, 1, out.size()};
    const Packed arrays(queue, memory_order(out), *saved, dy, out, common_type(out, *saved, dy));
    CudnnActivation derived = activation;
    if (activation.mode == CUDNN_ACTIVATION_CLIPPED_RELU) {
      const double top =
          is_from_y(pass) ? with_output_ends(op, saved->dtype).params.y_high : activation.parameter;
      derived.parameter = lowered(top, arrays.dtype);
    }
    if (is_from_y(pass)) {
      // Where y is enough, it is on the same side of each kink as x, and can stand in for it.
      Cudnn(queue, arrays.dtype, shape)
          .backward(derived, arrays.saved(), arrays.dy(), arrays.saved(), arrays.out());
    } else {
      run_from_x(queue, activation, derived, arrays, shape);
    }
    arrays.commit();
    if (op.params.flush_below != 0) {
      const Link flush{{{op_index("identity"), op.params}, Pass::forward}, {out}, out};
      cuda::elementwise(queue, {&flush, 1});
    }
  }

  void rows(const RowCall& call) const override {
    const std::string name = kRowOpNames[call.op];
    if (name.ends_with("cross_entropy")) refuse("has no cross-entropy");
    if (name.starts_with("scaled")) refuse("has no softmax with a scale or a mask");
    if (!name.starts_with("softmax") && !name.starts_with("log_softmax")) refuse("has no " + name);
    if (call.params[0]) refuse("has no safe softmax");
    const int rank = call.x.rank();
    require(call.out && bool(call.other) == name.ends_with("backward"), "an array is missing");
    call.check();
    if (!has_elements(*call.out)) return;

    std::vector<int> order = memory_order(*call.out);
    if (!shape_around(*call.out, order, rank - call.row_rank, rank)) order = given_order(*call.out);
    const Queue queue(device_, stream_, allocator_.get());
    const DType dtype = common_type(*call.out, call.x, call.other);
    const Cudnn cudnn(queue, dtype,
                      shape_around(*call.out, order, rank - call.row_rank, rank).value());
    const Packed arrays(queue, order, call.x, call.other, *call.out, dtype);
    const auto algorithm = name.starts_with("log") ? CUDNN_SOFTMAX_LOG : CUDNN_SOFTMAX_ACCURATE;
    if (call.other) {
      cudnn.backward(algorithm, arrays.saved(), arrays.dy(), arrays.out());
    } else {
      cudnn.forward(algorithm, arrays.saved(), arrays.out());
    }
    arrays.commit();
  }

  void lrn(const LrnCall& call) const override {
    const CudnnLrn lrn = lrn_of(call);
    const int axis = call.window_axis;
    require(axis >= 0 && axis < call.out.rank(), "the window does not fit the array");
    require_same_shape(call.out, call.x, call.dy);
    if (!has_elements(call.out)) return;

    const std::vector<int> order = given_order(call.out);
    const Queue queue(device_, stream_, allocator_.get());
    const DType dtype = common_type(call.out, call.x, call.dy);
    // cuDNN has no LRN for bfloat16.
    const Packed arrays(queue, order, call.x, call.dy, call.out,
                        dtype == DType::bfloat16 ? DType::float32 : dtype);
    const auto [images, channels, inner] = shape_around(call.out, order, axis, axis + 1).value();
    for (int64_t first = 0; first < images; first += kMostLrnImages) {
      const CudnnShape part{std::min(images - first, kMostLrnImages), channels, inner};
      run_from_x(queue, lrn, lrn, arrays, part, first * channels * inner);
    }
    arrays.commit();
  }

 private:
  void lacks(const std::string& what) const override { refuse("has no " + what); }

  /// The forward, or with a dy the backward, which wants y as well. It covers the elements of
  /// this shape from `first` on.
  template <class Function>
  static void run_from_x(const Queue& queue, Function function, Function derived,
                         const Packed& arrays, CudnnShape shape, int64_t first = 0) {
    const Cudnn cudnn(queue, arrays.dtype, shape);
    if (!arrays.dy()) return cudnn.forward(function, arrays.saved(first), arrays.out(first));
    const Scratch<char> y(queue,
                          shape.outer * shape.channels * shape.inner * item_size(arrays.dtype));
    cudnn.forward(function, arrays.saved(first), y.data());
    cudnn.backward(derived, y.data(), arrays.dy(first), arrays.saved(first), arrays.out(first));
  }

  const int device_;
  const cudaStream_t stream_;
  const std::shared_ptr<Allocator> allocator_;
};

}  // namespace

std::unique_ptr<Backend> make_cudnn_backend(int device, cudaStream_t stream,
                                            std::shared_ptr<Allocator> allocator) {
  return std::make_unique<CudnnBackend>(device, stream, std::move(allocator));
}

}  // namespace nonlin::cuda
